"""Jobs that end because of one batch: `odd_batches.py NAME WORKERS`."""

import contextlib
import os
import sys
import tempfile
import threading
import time

import torch
from torch.utils.data import DataLoader, Subset

CULPRIT, WORKERS = 21, int(sys.argv[2])


class Clips:
    def __init__(self, frames, open_file=lambda index: None):
        self.frames, self.open_file = frames, open_file

    def __len__(self):
        return 64

    def __getitem__(self, index):
        self.open_file(index)
        return {
            "state": torch.zeros(3),
            "frames": torch.zeros(self.frames(index), 7),
            "path": f"/data/clip-{index}.mp4",
        }


def drain(dataset, step=lambda batch: None, **settings):
    for batch in DataLoader(dataset, 4, num_workers=WORKERS, **settings):
        step(batch)


def one_short():
    drain(Subset(Clips(lambda index: 19 if index == CULPRIT else 24), range(10, 50)))


def all_differ():
    drain(Clips(lambda index: 10 + index))


def too_large():
    def step(batch):
        time.sleep(0.05)
        if batch.shape[1] > 100:
            raise MemoryError("out of memory")

    def pad(clips):
        return torch.nn.utils.rnn.pad_sequence([clip["frames"] for clip in clips], batch_first=True)

    drain(Clips(lambda index: 900 if index == CULPRIT else 24), step, collate_fn=pad)


def no_batch():
    next(iter(DataLoader(range(5), 8, num_workers=WORKERS, drop_last=True)))


def bad_file(grows=False, fails=lambda index: index == CULPRIT):
    def parse(index):
        path = file.name
        if fails(index):
            raise ValueError(f"cut short at {os.path.getsize(path)} bytes")

    def write():
        with contextlib.suppress(ValueError):
            while file.write(b"x"):
                time.sleep(0.02)

    with tempfile.NamedTemporaryFile(suffix=".npy", buffering=0) as file:
        os.utime(file.name, (0, time.time() - 3600 * (not grows)))
        if grows:
            threading.Thread(target=write, daemon=True).start()
        drain(Clips(lambda index: 24, parse))


def growing_file():
    bad_file(grows=True)


def bad_call():
    bad_file(fails=lambda index: True)


globals()[sys.argv[1]]()
