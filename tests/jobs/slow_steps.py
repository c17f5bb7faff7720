"""Jobs that are slow for a reason outside the loader, and sound ones that look like them."""

import ctypes
import gc
import hashlib
import itertools
import os
import sys
import threading
import time

import torch
import torch.distributed as dist
from timed_parts import Blur, Compose, Samples, Sharpen, spin
from torch.utils.data import DataLoader


def train(step, loader=None):
    print("READY", flush=True)
    for number, _ in enumerate(DataLoader(range(1_000_000)) if loader is None else loader):
        step(number)


def launch_kernels(number):
    for _ in range(20):
        time.sleep(0.002)


def beside(work):
    def upload():
        while True:
            work()

    threading.Thread(target=upload, name="uploader", daemon=True).start()
    train(launch_kernels)


def busy_python_thread():
    beside(lambda: spin(1))


def busy_native_thread():
    data = bytes(50_000_000)
    beside(lambda: hashlib.sha256(data))


def draw_history(seconds):
    time.sleep(seconds)


def step_grows():
    train(lambda number: (launch_kernels(number), draw_history(0.2 * (number > 220))))


def resumes_then_compiles():
    """It skips batches at first, and later has one very long step."""
    began = time.monotonic()

    def step(number):
        if time.monotonic() - began > 4:
            launch_kernels(number)
            if next(steps) == 250:
                spin(4)

    steps = itertools.count()
    train(step, DataLoader(Samples(lambda: None)))


def compiles_once(at_step):
    """The compiler makes so many objects that half its time goes on collecting them."""

    def compile_graph():
        until = time.monotonic() + 14
        while (began := time.monotonic()) < until:
            gc.collect()
            spin(time.monotonic() - began)

    train(lambda number: compile_graph() if number == int(at_step) else launch_kernels(number))


def costly_transform():
    transform = Compose(Sharpen(), Blur())
    train(lambda number: time.sleep(0.005), DataLoader(Samples(lambda: transform(0)), 4, num_workers=1))


def nested(depth, work):
    return nested(depth - 1, work) if depth else work()


def deep_stacks():
    """As under a framework. The worker and the training thread are both at work nearly all the time."""
    transform = Compose(Sharpen(), Blur())
    loader = DataLoader(Samples(lambda: nested(10, lambda: transform(0))), 3, num_workers=1)
    train(lambda number: nested(50, lambda: launch_kernels(number)), loader)


def calls_that_keep_the_gil():
    usleep = ctypes.PyDLL(None).usleep
    train(lambda number: None, DataLoader(Samples(lambda: usleep(6000)), 8, num_workers=1))


def cold_read():
    time.sleep(0.25)


def ranks(lockstep):
    """Each of four ranks stalls once in 24 steps, and each at another step."""
    rank, count = int(os.environ["RANK"]), itertools.count()
    dist.init_process_group("gloo")
    loader = DataLoader(Samples(lambda: next(count) % 24 == 6 * rank and cold_read()))
    train(lambda number: (time.sleep(0.05), lockstep and dist.all_reduce(torch.zeros(1))), loader)


def ranks_in_lockstep():
    ranks(True)


def ranks_apart():
    ranks(False)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.multiprocessing.set_start_method("fork", force=True)
    globals()[sys.argv[1]](*sys.argv[2:])
