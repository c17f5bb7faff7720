"""Jobs on the fake CUDA device: `fake_gpu.py NAME`."""

import sys
import time

import fake_cuda
import torch
from catalogue import Samples, train
from fake_cuda import driver, launch, synchronize
from torch.utils.data import DataLoader


def slow_loader(batches, workers=0):
    return DataLoader(Samples(lambda index: time.sleep(0.03), batches), num_workers=workers)


def exposed(batches="40", workers="0"):
    train(slow_loader(int(batches), int(workers)), lambda batch: (launch(0.03), synchronize()), epochs=1)


def hidden():
    train(slow_loader(40), lambda batch: (synchronize(), launch(0.2 if batch < 1 else 0.08)), epochs=1)


def slow_to_start():
    samples = Samples(lambda index: time.sleep(0 if index else 1.5), 20)
    train(DataLoader(samples), lambda batch: (launch(0.02), synchronize()), epochs=1)


def capturing():
    def step(batch):
        driver.capturing = 5 <= batch < 10

    train(slow_loader(20), step, epochs=1)


def no_context():
    driver.contexts.clear()
    train(slow_loader(5), epochs=1)


def runs_ahead(side=""):
    """The GPU sets the pace. The loop waits for input, but only while work is queued."""
    with torch.cuda.stream(torch.cuda.Stream() if side else torch.cuda.current_stream()):
        train(slow_loader(10**6), lambda batch: (launch(0.05), batch % 10 or synchronize()))


def failing(workers, then):
    """A kernel fails while the loop waits, so the hook's call is the first that can meet the error."""

    def step(batch):
        if batch <= 6:
            launch(0.001, fails=batch == 6)
        elif batch == 12 and then == "syncs":
            synchronize()

    loader = slow_loader(15, int(workers))
    train(loader, lambda batch: (step(batch), time.sleep(0.002)), epochs=1)


def hanging():
    print("READY", flush=True)
    launch(1e9)
    synchronize()


def pinning(workers):
    fake_cuda.install_pinning(0.02)
    train(
        DataLoader(
            Samples(length=20),
            num_workers=int(workers),
            pin_memory=True,
            multiprocessing_context="fork" if int(workers) else None,
        ),
        epochs=1,
    )


def unpinned():
    train(
        DataLoader(Samples(), num_workers=1, collate_fn=lambda s: torch.zeros(2 << 20)),
        lambda batch: (launch(0.5), synchronize()),
    )


if sys.argv[1] != "pinning":
    fake_cuda.install()
globals()[sys.argv[1]](*sys.argv[2:])
print("EVENTS", driver.events, "VIOLATIONS", len(driver.violations))
