"""The CPU that TraceML adds to each batch of the same empty loader. Run by `traceml run`.

TraceML records only inside `trace_step`, so both turns take a one-weight training step. Its aggregator, which it
reaches over loopback, counts too, and is given time to take in what was sent.
"""

import time

import psutil
import torch
import traceml_ai as traceml
from torch.utils.data import DataLoader

BATCHES, DRAIN_S = 2000, 6
torch.set_num_threads(1)
model, features = torch.nn.Linear(1, 1), torch.ones(1)
optimizer = torch.optim.SGD(model.parameters(), 0.0)
launcher = next(parent for parent in reversed(psutil.Process().parents()) if "run" in parent.cmdline()[:3])


def cpu_s():
    return time.process_time(), sum(sum(p.cpu_times()[:2]) for p in (launcher, *launcher.children(recursive=True)))


def step():
    model(features).backward()
    optimizer.step()


def per_batch(traced):
    before = cpu_s()
    for _ in DataLoader(range(BATCHES), collate_fn=len):
        if traced:
            with traceml.trace_step(model):
                step()
        else:
            step()
    time.sleep(DRAIN_S)
    return [(after - earlier) / BATCHES for earlier, after in zip(before, cpu_s(), strict=True)]


per_batch(False)
bare = per_batch(False)
traceml.init()
print("ADDED", *(traced - plain for plain, traced in zip(bare, per_batch(True), strict=True)), flush=True)
