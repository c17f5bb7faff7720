"""One loop for each way to lay work out on the fake devices, each with a loader of its name: `… NAME...`.

The trainers' patterns follow their source. Each leaves its GPU idle for as long as it waits.
"""

import sys
import time

import fake_cuda
import torch
from fake_cuda import current_stream, driver, launch, synchronize

import dltop

BATCHES, FETCH_S = 16, 0.02


def loader(name, batches=BATCHES):
    return dltop.watch(torch.utils.data.DataLoader(range(batches), collate_fn=lambda _: time.sleep(FETCH_S)), name=name)


def on_a_side_stream(side, seconds):
    side.wait_stream(current_stream())
    with torch.cuda.stream(side):
        launch(seconds)
    current_stream().wait_stream(side)


def lightning_ddp(name):
    """It sets DDP up on a stream of its own. NCCL's reduces the gradients."""
    nccl = torch.cuda.Stream()
    on_a_side_stream(torch.cuda.Stream(), 0.001)
    for _ in loader(name):
        launch(0.015)
        on_a_side_stream(nccl, 0.005)
        synchronize()


def fsdp2(name):
    gather, scatter = torch.cuda.Stream(), torch.cuda.Stream()
    for _ in loader(name):
        on_a_side_stream(gather, 0.004)
        launch(0.012)
        on_a_side_stream(scatter, 0.004)
        synchronize()


def reduce_overhead(name):
    """It warms up and captures on a side stream, and replays on the current one."""
    side = torch.cuda.Stream()
    for number, _ in enumerate(loader(name)):
        on_a_side_stream(side, 0.02) if number < 2 else launch(0.02, allocates=False)
        synchronize()


def timm_prefetcher(name):
    side = torch.cuda.Stream()
    for _ in loader(name):
        with torch.cuda.stream(side):
            launch(0.002)
        launch(0.02)
        current_stream().wait_stream(side)
        synchronize()


def both_devices(name):
    launch(0, device=0), launch(0, device=1)
    for _ in loader(name):
        launch(0.001, device=0)
        launch(2 * FETCH_S, device=1)


def second_device_starved(name):
    launch(0, device=1)
    for _ in loader(name):
        launch(0.001, device=1)
        synchronize(1)


def second_device_covered(name):
    """The current device is 0, but the model is on 1, where queued work covers every wait."""
    launch(10 * FETCH_S, device=1)
    for _ in loader(name, batches=10):
        synchronize(1)
        launch(10 * FETCH_S, device=1)


def second_device_alone(name):
    driver.contexts.clear()
    second_device_starved(name)


fake_cuda.install()
for name in sys.argv[1:]:
    globals()[name](name)
    fake_cuda.reset()
print("VIOLATIONS", driver.violations)
