"""The CPU that TraceML adds to the same empty loader, in the training process. Run by `traceml run`."""

import time

import torch
import traceml_ai as traceml
from torch.utils.data import DataLoader

BATCHES = 3000
model = torch.nn.Linear(1, 1)


def per_batch(traced):
    began = time.process_time()
    for _ in DataLoader(range(BATCHES), collate_fn=len):
        if traced:
            with traceml.trace_step(model):
                pass
    return (time.process_time() - began) / BATCHES


bare = min(per_batch(False) for _ in range(3))
traceml.init()
print("ADDED", min(per_batch(True) for _ in range(3)) - bare, flush=True)
