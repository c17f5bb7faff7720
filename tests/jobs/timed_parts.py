"""Jobs that time their own parts, and print each part's share as JSON when they end."""

import gc
import json
import multiprocessing
import queue
import socket
import sys
import threading
import time
from contextlib import contextmanager

import torch
from torch.utils.data import DataLoader, Dataset

import dltop

PARTS = ("read", "Sharpen", "Blur", "tokenise", "collate", "input", "step", "pause", "gc")
spent = multiprocessing.RawArray("d", len(PARTS))


@contextmanager
def timed(part):
    began = time.perf_counter()
    yield
    spent[PARTS.index(part)] += time.perf_counter() - began


def spin(seconds):
    """Pure Python, which keeps the GIL."""
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass


class Transform:
    """Its subclasses inherit `__call__`, as those of torchvision's v2 and of albumentations do."""

    def __call__(self, value):
        with timed(type(self).__name__):
            time.sleep(self.seconds)
        return value


class Sharpen(Transform):
    seconds = 0.002


class Blur(Transform):
    seconds = 0.011


class Compose:
    def __init__(self, *transforms):
        self.transforms = transforms

    def __call__(self, value):
        for transform in self.transforms:
            value = transform(value)
        return value


def read():
    with timed("read"):
        time.sleep(0.005)


def tokenise(seconds):
    with timed("tokenise"):
        spin(seconds)


def collate(samples):
    with timed("collate"):
        time.sleep(0.008)
    return samples


class Samples(Dataset):
    def __init__(self, work=lambda: None):
        self.work = work

    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        self.work()
        return index


def fetching(work, workers, seconds):
    loader, until = (
        DataLoader(Samples(work), 4, num_workers=int(workers), collate_fn=collate),
        time.time() + float(seconds),
    )
    for _ in loader:
        if time.time() > until:
            break


def transforms(workers, seconds):
    transform = Compose(Sharpen(), Blur())
    fetching(lambda: transform(read()), workers, seconds)


def python_then_read(workers, seconds, python_s):
    fetching(lambda: (tokenise(float(python_s)), read()), workers, seconds)


def save_checkpoint():
    with timed("pause"):
        time.sleep(0.8)


def loop(source, seconds, after=lambda step: None):
    batches = iter(source)
    next(batches)
    print("READY", flush=True)
    until = time.time() + float(seconds)
    for step in range(1_000_000):
        if time.time() > until:
            return
        with timed("input"):
            next(batches)
        with timed("step"):
            time.sleep(0.04)
        after(step)


def slow_loader(seconds=0.005):
    return DataLoader(Samples(lambda: time.sleep(seconds)), 4)


def checkpoints(seconds):
    loop(slow_loader(), seconds, lambda step: step % 40 == 39 and save_checkpoint())


def short_validation(seconds):
    weight, held_out = torch.ones(1, requires_grad=True), DataLoader(range(3))
    optimizer = torch.optim.SGD([weight])

    def validate(step):
        optimizer.step()
        if step % 10 == 0:
            with timed("pause"), torch.no_grad():
                for _ in held_out:
                    time.sleep(0.15)

    loop(DataLoader(range(1_000_000)), seconds, validate)


def six_loaders(seconds):
    loop(zip(*(slow_loader() for _ in range(6)), strict=True), seconds)


def watched_around_a_loader(seconds):
    loop(dltop.watch(batch for batch in slow_loader(0.01)), seconds)


def prefetching_thread(seconds):
    ready = queue.Queue(2)
    threading.Thread(target=lambda: list(map(ready.put, slow_loader(0.03))), daemon=True).start()
    loop(iter(ready.get, None), seconds)


def collections(seconds):
    index = [[number] for number in range(2_000_000)]

    def collect(step):
        if step % 10 == 0:
            with timed("gc"):
                gc.collect()

    loop(DataLoader(range(len(index))), seconds, collect)


def remote_logger(seconds):
    ours, theirs = socket.socketpair()

    def answer():
        while theirs.recv(1):
            time.sleep(0.04)
            theirs.send(b".")

    def log_metrics(step):
        with timed("pause"):
            ours.send(b".")
            ours.recv(1)

    threading.Thread(target=answer, daemon=True).start()
    loop(DataLoader(range(1_000_000)), seconds, log_metrics)


def long_native_calls(seconds):
    """Every tenth step waits long in native code, as one does that reads a loss from the GPU."""
    weights = torch.rand(1500, 1500)

    def read_loss(step):
        if step % 10 == 0:
            with timed("step"):
                torch.linalg.matrix_power(weights, 16)

    loop(DataLoader(range(1_000_000)), seconds, read_loss)


if __name__ == "__main__":
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)
    globals()[sys.argv[1]](*sys.argv[2:])
    print(json.dumps({part: seconds / sum(spent) for part, seconds in zip(PARTS, spent, strict=True) if seconds}))
