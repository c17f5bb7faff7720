"""Loops with no DataLoader: `own_loops.py NAME [STUCK_AT]`."""

import itertools
import multiprocessing
import queue
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from catalogue import burn

STUCK_AT = int(sys.argv[2]) if sys.argv[2:] else -1
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)


def read_rows(number, seconds=0.08):
    time.sleep(600 if number == STUCK_AT else seconds)
    return [[1.0] * 8]


def wait_for_device(seconds):
    time.sleep(seconds)


def penalty(output):
    doubled = output * 2
    burn(0.02)
    return doubled.sum()


def train(draw, device_s=0.02, loss_of=torch.sum, after=lambda: None):
    print("READY", flush=True)
    for number in itertools.count():
        batch = torch.tensor(draw(number))
        loss_of(model(batch)).backward()
        wait_for_device(device_s)
        optimizer.step()
        after()


def inline():
    train(read_rows)


def sound():
    """Its time goes to the device, to a loss of its own and to logging. None of that is input."""
    train(lambda number: [[1.0] * 8], 0.03, penalty, lambda: time.sleep(0.03))


def prefetching():
    """The next batch is read between the forward and the backward pass."""
    print("READY", flush=True)
    rows = read_rows(0)
    for number in itertools.count():
        loss = model(torch.tensor(rows)).sum()
        rows = read_rows(number)
        loss.backward()
        wait_for_device(0.02)
        optimizer.step()


def heartbeat():
    while True:
        time.sleep(1)


def thread():
    ready = queue.Queue(2)
    threading.Thread(target=heartbeat, name="tracker", daemon=True).start()
    threading.Thread(target=lambda: [ready.put(read_rows(n)) for n in itertools.count()], name="reader").start()
    train(lambda number: ready.get())


def futures():
    with ThreadPoolExecutor(1, "reader") as pool:
        train(lambda number: pool.submit(read_rows, number).result())


def serve(pipe, may_stick):
    while True:
        pipe.send(read_rows(pipe.recv() if may_stick else pipe.recv() * 0))


def processes():
    context = multiprocessing.get_context("fork")
    pipes, ends = zip(context.Pipe(), context.Pipe(), strict=True)
    for number, end in enumerate(ends):
        context.Process(target=serve, args=(end, number == 1), daemon=True).start()

    def draw(number):
        for pipe in pipes:
            pipe.send(number)
        return [pipe.recv()[0] for pipe in pipes]

    train(draw)


def nodes():
    from torchdata.nodes import IterableWrapper, Loader, ParallelMapper, Prefetcher

    batches = iter(Loader(Prefetcher(ParallelMapper(IterableWrapper(itertools.count()), read_rows, 1), 2)))
    train(lambda number: next(batches))


if __name__ == "__main__":
    torch.set_num_threads(1)
    globals()[sys.argv[1]]()
