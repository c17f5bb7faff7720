"""A job that does as it is told on stdin: `fine`, `slow`, `heavy` (in its step), `hang`, `stand`, `raise` or `end`."""

import multiprocessing
import sys
import threading
import time

from torch.utils.data import DataLoader, Dataset

MODES = ("fine", "slow", "heavy", "hang", "stand", "raise", "end")
mode = multiprocessing.RawValue("i", MODES.index(sys.argv[1]) if sys.argv[1:] else 0)


def is_told(name):
    return MODES[mode.value] == name


def read_from_cold_storage():
    time.sleep(0.05)


def wait_for_ever():
    while is_told("hang"):
        time.sleep(0.2)


def evaluate_everything():
    time.sleep(0.15)


class Clips(Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        path = f"/data/clips/{index}.mp4"
        if is_told("slow"):
            read_from_cold_storage()
        wait_for_ever()
        time.sleep(0.002)
        return len(path)


def listen():
    for line in open(0, buffering=1, closefd=False):  # noqa: SIM115  sys.stdin would be locked at exit
        mode.value = MODES.index(line.strip())


for step, _ in enumerate(DataLoader(Clips(), 8, num_workers=2, multiprocessing_context="fork")):
    if not step:
        threading.Thread(target=listen, daemon=True).start()  # after the fork, which must not find stdin locked
        print("READY", flush=True)
    time.sleep(0.04)
    if is_told("heavy"):
        evaluate_everything()
    while is_told("stand"):
        time.sleep(0.2)
    if is_told("raise"):
        raise ValueError("the loss is NaN; $(touch hacked)")
    if is_told("end"):
        break
