"""`rounds.py METHOD` trains in rounds that are all alike, and prints a digest of each, until a line comes on stdin.

A round has all that a request for the hook could land in: imports, forks, ends of epochs, and the collector.
With `serve` after METHOD, it forks such a job for each line instead, which spares each the import of torch.
"""

import gc
import hashlib
import importlib
import os
import random
import select
import signal
import sys
import warnings

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, Dataset, IterableDataset

# Names that a script may well have bound, and that code which is run among them must not rely on.
open = exec = compile = None


class Noisy(Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        return torch.rand(3) + index + random.random() + np.random.rand()


class Stream(IterableDataset):
    def __iter__(self):
        return (torch.rand(3) + number for number in range(9 + 8 * torch.utils.data.get_worker_info().id))


class Garbage:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        sum(range(2000))


def chores():
    for name in ("colorsys", "sched", "filecmp"):
        sys.modules.pop(name, None)
        importlib.import_module(name)
    sum(len(name) for name in sys.modules)
    for _ in range(50):
        Garbage()
    gc.collect(0)
    if (child := os.fork()) == 0:
        os._exit(sum(range(20_000)) % 2)
    return os.waitpid(child, 0)[1]


def one_round(method):
    random.seed(1), np.random.seed(2), torch.manual_seed(3)
    model = torch.nn.Linear(3, 1)
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=1e-5), hashlib.sha256()
    pooled = {"num_workers": 2 if method == "fork" else 1, "multiprocessing_context": method}
    loaders = [DataLoader(Noisy(), 4, shuffle=True, persistent_workers=True, **pooled)] * 3
    loaders += [DataLoader(Noisy(), 4, shuffle=True), *[DataLoader(Stream(), 4, **pooled)] * (method == "fork")]
    for loader in loaders:
        for batch in loader:
            model(batch).sum().backward()
            optimizer.step()
            seen.update(batch.numpy().tobytes())
        seen.update(bytes([chores()]))
    masks = signal.pthread_sigmask(signal.SIG_BLOCK, ()), signal.getsignal(signal.SIGINT)
    rest = random.random(), np.random.rand(), torch.rand(1), model.bias, sorted(globals()), masks, gc.isenabled()
    seen.update(repr(rest).encode())
    return seen.hexdigest()[:16]


def train(method):
    os.write(1, f"READY {os.getpid()}\n".encode())
    while True:
        is_last = select.select([0], [], [], 0)[0]
        os.write(1, f"ROUND {one_round(method)}\n".encode())
        if is_last:
            return os.read(0, 1)


def serve(method):
    torch.optim.SGD([torch.zeros(1)], lr=1).step()  # this imports much
    gc.freeze()
    while os.read(0, 1):
        if os.fork() == 0:
            train(method)
            return
        os.write(1, f"ENDED {os.wait()[1]}\n".encode())


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "This (DataLoader will create|process .* is multi-threaded)")
    torch.set_num_threads(1)
    register_optimizer_step_post_hook(lambda *_: sum(range(2000)))
    (serve if sys.argv[2:] else train)(sys.argv[1])
