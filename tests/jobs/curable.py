"""Slow jobs that can follow dltop's advice: `python curable.py NAME [cured] [SETTING=VALUE...]`.

Each takes DataLoader settings in place of its own and, if its fault is in its code, `cured` for a version without it.
"""

import ast
import gc
import itertools
import multiprocessing
import os
import sys
import threading
import time

import fake_cuda
import torch
from catalogue import Samples, burn, train
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

CORES = len(os.sched_getaffinity(0))


def sleep(seconds):
    return lambda _: time.sleep(seconds)


def make(dataset, settings, **own):
    return DataLoader(dataset, **{"batch_size": 4, "collate_fn": list, **own, **settings})


def no_workers(**settings):
    train(make(Samples(sleep(0.025)), settings), sleep(0.03))


def slow_store(**settings):
    train(make(Samples(sleep(0.05)), settings, num_workers=2), sleep(0.04))


def compiles_first(**settings):
    """Its first step takes as long as fifty others."""
    steps = itertools.chain([2.0], itertools.repeat(0.04))
    train(make(Samples(sleep(0.05)), settings, num_workers=2), lambda _: time.sleep(next(steps)))


def throttled_store(**settings):
    """From inside, it looks just like `slow_store`. But its store serves 40 samples a second, whoever asks."""
    free_at = multiprocessing.Value("d", 0.0)

    def download(index):
        with free_at.get_lock():
            turn = free_at.value = max(free_at.value, time.monotonic()) + 0.025
        time.sleep(max(0.0, turn - time.monotonic()))

    train(make(Samples(download), settings, num_workers=2), sleep(0.04))


def augment(index):
    burn(0.015)  # a fixed CPU time, not fixed work: a shared machine's speed drifts between one run and the next


def one_busy_worker(**settings):
    train(make(Samples(augment), settings, num_workers=1), sleep(0.035))


def all_cores_busy(cured=False, **settings):
    train(make(Samples(lambda _: burn(0.005) if cured else augment(_)), settings, num_workers=CORES + 1), sleep(0.002))


class Sharded(IterableDataset):
    def __init__(self, count, strict):
        self.shards, self.strict = [f"part-{number}.tar" for number in range(count)], strict

    def __iter__(self):
        worker = get_worker_info()
        mine = self.shards[worker.id :: worker.num_workers]
        if self.strict and not mine:
            raise ValueError("fewer shards than workers")  # as WebDataset does
        for index in itertools.count(worker.id, worker.num_workers) if mine else ():
            time.sleep(0.04)
            yield index


def few_shards(**settings):
    train(make(Sharded(4, strict=True), settings, num_workers=2), sleep(0.015))


def one_shard(cured=False, **settings):
    train(make(Sharded(4 if cured else 1, strict=False), settings, num_workers=4), sleep(0.03))


def first_batch(loader):
    return next(iter(loader))


def new_iterator(cured=False, **settings):
    loader = make(Samples(sleep(0.01), 10**4), settings, num_workers=2, shuffle=True)
    train(loader if cured else map(first_batch, itertools.repeat(loader)), sleep(0.03))


def new_loader(**settings):
    loaders = (make(Samples(sleep(0.01), 10**4), settings, num_workers=2) for _ in itertools.count())
    train(map(first_batch, loaders), sleep(0.03))


def one_batch_epochs(**settings):
    train(make(Samples(sleep(0.001), 4), settings, num_workers=1, worker_init_fn=sleep(0.2)), sleep(0.03))


def six_loaders(**settings):
    train(zip(*(make(Samples(sleep(0.012)), settings) for _ in range(6)), strict=True), sleep(0.06))


def slow_start(**settings):
    train(make(Samples(sleep(0.002), 80), settings, num_workers=2, worker_init_fn=sleep(0.8)), sleep(0.04))


def rare_slow_sample(**settings):
    samples = Samples(lambda index: time.sleep(0.5 if index % 100 == 77 else 0.002))
    train(make(samples, settings, num_workers=2), sleep(0.03))


def slow_sampler(cured=False, **settings):
    order = itertools.count() if cured else (time.sleep(0.01) or index for index in itertools.count())
    train(make(Samples(), settings, sampler=order, num_workers=2), sleep(0.03))


def many_tensors(cured=False, **settings):
    def collate(samples):
        return torch.zeros(120, 3) if cured else [torch.zeros(3) for _ in range(120)]

    train(make(Samples(), settings, num_workers=2, collate_fn=collate), sleep(0.02))


def thread_pools(cured=False, **settings):
    def adjust(index):
        image = torch.ones(3, 128, 128)
        for _ in range(20):
            image.mul_(0.99).add_(0.01)

    threads = 1 if cured else 8 * CORES
    loader = make(Samples(adjust), settings, num_workers=2, worker_init_fn=lambda _: torch.set_num_threads(threads))
    train(loader, sleep(0.002))


def collecting(cured=False, **settings):
    index = [[number] for number in range(1_500_000)]
    if cured:
        gc.freeze()
        gc.set_threshold(100_000)

    def step(batch):
        time.sleep(0.03)
        index[len(index) - 1 - batch[0] % 16 // 4] = [[token] for token in range(40_000)]

    train(make(Samples(), settings, num_workers=1), step)


def checksum():
    for _ in itertools.count():
        pass


def rival_thread(cured=False, **settings):
    (multiprocessing.Process if cured else threading.Thread)(target=checksum, daemon=True).start()
    train(make(Samples(), settings, num_workers=1), lambda batch: [time.sleep(0.002) for _ in range(20)])


def save_checkpoint():
    time.sleep(1.5)


def frequent_saves(cured=False, **settings):
    def step(batch):
        time.sleep(0.05)
        if not cured and batch[0] % 80 == 76:
            save_checkpoint()

    train(make(Samples(), settings, num_workers=1), step)


def skipping(**settings):
    train(make(Samples(sleep(0.01)), settings, num_workers=2), lambda batch: None)


def tiny_batches(**settings):
    train(make(Samples(), settings, num_workers=2, collate_fn=lambda _: torch.zeros(256)), sleep(0.003))


def pinning(**settings):
    """Its worker computes in Python, so the pin thread waits for that worker's GIL."""
    fake_cuda.install_pinning(0)
    options = {"num_workers": 1, "pin_memory": True, "multiprocessing_context": "fork"}
    samples = Samples(lambda _: burn(0.012))
    train(make(samples, settings, collate_fn=lambda _: [torch.zeros(8) for _ in range(4)], **options), sleep(0.01))


def on_gpu(loader, kernel_s, waits_first):
    def step(batch):
        if waits_first:  # as a blocking copy of the batch does
            fake_cuda.synchronize()
        fake_cuda.launch(kernel_s)
        if not waits_first:  # as `loss.item()` does
            fake_cuda.synchronize()

    fake_cuda.install()
    train(loader, step)


def gpu_hides_all(**settings):
    on_gpu(make(Samples(sleep(0.012)), settings), 0.06, waits_first=True)


def gpu_hides_half(**settings):
    on_gpu(make(Samples(sleep(0.025)), settings), 0.05, waits_first=True)


def gpu_spins(**settings):
    on_gpu(make(Samples(lambda _: burn(0.008)), settings), 0.03, waits_first=False)


def main(name, *words):
    torch.set_num_threads(1)
    pairs = (word.partition("=") for word in words)
    globals()[name](**{key: ast.literal_eval(value or "True") for key, _, value in pairs})


if __name__ == "__main__":
    main(*sys.argv[1:])
