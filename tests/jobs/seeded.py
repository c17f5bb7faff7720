"""Prints everything that a script can see of its loaders, for comparison with and without the hook."""

import gc
import hashlib
import inspect
import multiprocessing
import pickle
import random
import signal
import sys
import threading
import traceback
import weakref

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, get_worker_info, random_split


class Noisy(Dataset):
    def __len__(self):
        return 26

    def __getitem__(self, index):
        info = get_worker_info()
        assert info is None or type(info.dataset) in (Noisy, Subset, Batched, Keyed)
        return repr(index), random.random(), np.random.rand(), torch.rand(2)


class Batched(Noisy):
    def __getitems__(self, indices):
        assert type(indices) is list
        return [self[index] for index in indices]


class Keyed(Noisy):
    pass


class Stream(IterableDataset):
    def __iter__(self):
        return (torch.rand(1) + number for number in range(11))


class Broken(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return {5: None}.get(index, index) + 0


def digest(loader, epochs=2, stop_after=None):
    seen = hashlib.sha256()
    for _ in range(epochs):
        for number, batch in enumerate(loader):
            seen.update(repr(batch).encode())
            if number == stop_after:
                break
    return seen.hexdigest()[:16], random.random(), np.random.rand(), torch.rand(1).item()


def loaders(workers, **more):
    options = {"num_workers": workers, **more}
    yield DataLoader(Noisy(), 4, shuffle=True, **options)
    yield DataLoader(Noisy(), None, **options)
    yield DataLoader(Batched(), 4, **options)
    yield DataLoader(Keyed(), 2, sampler=["a", ("b", 1), 2**70, 1.5, 3, "c"], **options)
    yield DataLoader(Keyed(), 3, sampler=[1, "mixed", 2**70, np.int64(4), torch.tensor(5)], **options)
    yield DataLoader(Keyed(), batch_sampler=[np.array([1, 2]), (3, 4), torch.tensor([5]), range(2)], **options)
    yield DataLoader(random_split(Subset(Noisy(), torch.arange(5, 25)), [12, 8])[0], 5, **options)
    yield DataLoader(Stream(), 4, drop_last=True, **options)
    yield DataLoader(Stream(), None, **options)


def failure(workers):
    iterator = iter(DataLoader(Broken(), 2, num_workers=workers))
    next(iterator), next(iterator)
    try:
        next(iterator)
    except TypeError as error:
        # Python 3.10 cannot take a frame out of a traceback.
        frames = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
        told = (frames, str(error)) if sys.version_info >= (3, 11) else str(error).splitlines()[-1]
    return told, next(iterator)


def lifetimes(workers):
    gc.disable()
    dataset = Noisy()
    loader = DataLoader(dataset, 2, num_workers=workers)
    iterator = iter(loader)
    batch = next(iterator)
    facts = [type(iterator).__name__, len(iterator), sorted(vars(loader)), len(pickle.dumps(loader))]
    references = [weakref.ref(thing) for thing in (dataset, loader, iterator, batch[3])]
    del dataset, loader, iterator, batch
    gc.enable()
    return facts, [reference() is None for reference in references], len(multiprocessing.active_children())


def main(part):
    random.seed(1), np.random.seed(2), torch.manual_seed(3)
    if part == "brief":
        for workers in (0, 2):
            print(digest(DataLoader(Noisy(), 4, shuffle=True, num_workers=workers)))
    elif part in ("spawn", "forkserver"):
        print(digest(DataLoader(Noisy(), 4, shuffle=True, num_workers=2, multiprocessing_context=part), 1))
        print(digest(DataLoader(Stream(), 4, num_workers=1, multiprocessing_context=part, persistent_workers=True)))
    else:
        fork = {"multiprocessing_context": "fork"}
        for loader in (*loaders(0), *loaders(2, **fork), *loaders(2, persistent_workers=True, **fork)):
            print(digest(loader))
        print(digest(DataLoader(Noisy(), 2, shuffle=True, num_workers=2, **fork), 3, stop_after=2))
        if "in_order" in inspect.signature(DataLoader).parameters:
            unordered = DataLoader(Noisy(), 4, num_workers=2, in_order=False, **fork)
            print(sorted(name for batch in unordered for name in batch[0]))
        del loader
        multiprocessing.set_start_method("fork", force=True)
        for workers in (0, 2):
            print(lifetimes(workers), failure(workers))
        print(sorted({thread.name for thread in threading.enumerate()} - {"QueueFeederThread"}))
        print(signal.pthread_sigmask(signal.SIG_BLOCK, ()), gc.isenabled())


if __name__ == "__main__":
    main(sys.argv[1])
