"""Things for `dltop bench` to load."""

import os
import time

from catalogue import Samples, read_pipe
from torch.utils.data import DataLoader, get_worker_info


def resize(index):
    time.sleep(0.004)


def breaks_with_more_workers(index):
    workers = getattr(get_worker_info(), "num_workers", 0)
    if workers == 2 and index % 50 == 0:
        read_pipe(index)
    if workers == 3:
        os.abort()
    time.sleep(0.001)


dataset = Samples(resize, 10_000)
instant = Samples(length=10_000)
fragile = Samples(breaks_with_more_workers, 400)
number = 3


def make_loader():
    return DataLoader(instant, batch_size=5, collate_fn=list)
