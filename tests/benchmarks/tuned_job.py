"""Runs one kind of job under one setting, and prints its PID and its own measure of its speed."""

import itertools
import os
import random
import sys
import time

import torch
from torch.utils.data import DataLoader, Dataset

kind, (workers, prefetch, in_order, persistent) = sys.argv[1].removesuffix("-crowded"), map(int, sys.argv[2:])
SECONDS = 20 if kind == "heavy-tail" else 7
STEP_S = {"waiting": 0.012, "cpu": 0.004, "heavy-tail": 0.01, "start-up": 0.02, "step": 0.04}[kind]


class Samples(Dataset):
    def __len__(self):
        return 96 if kind == "start-up" else 10**6

    def __getitem__(self, index):
        if kind == "cpu":
            # A fixed CPU time, not fixed work: a shared machine's speed drifts between one run and the next.
            done = time.thread_time() + 0.01
            while time.thread_time() < done:
                sum(range(500))
        elif kind == "heavy-tail":
            time.sleep(min(0.5, 0.002 * random.Random(index).paretovariate(1.2)))
        else:
            time.sleep({"waiting": 0.025, "start-up": 0.004, "step": 0.015}[kind])
        return torch.zeros(3, 32, 32)


def start_worker(worker):
    time.sleep(0.6 if kind == "start-up" else 0)


torch.set_num_threads(1)
options = {"prefetch_factor": prefetch, "in_order": bool(in_order), "persistent_workers": bool(persistent)}
loader = DataLoader(Samples(), 4, num_workers=workers, worker_init_fn=start_worker, **options if workers else {})
# Timing begins once the queue has turned over and ends on a whole round or epoch.
period = len(loader) if kind == "start-up" else max(1, workers)
skipped = period * (1 if kind == "start-up" else 2 * prefetch)
for count, _ in enumerate(itertools.chain.from_iterable(itertools.repeat(loader))):
    if count == skipped:
        began = time.monotonic()
    elif count > skipped and count % period == 0 and time.monotonic() - began > SECONDS:
        break
    time.sleep(STEP_S)
print(os.getpid(), (count - skipped) / (time.monotonic() - began))
