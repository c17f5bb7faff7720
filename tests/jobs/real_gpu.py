"""Jobs for a real CUDA device: `real_gpu.py NAME`. With GPU_REHEARSAL=1 they run on the CPU and the stand-in."""

import json
import os
import statistics
import sys
import tempfile
import threading
import time
import timeit
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

REHEARSAL = bool(os.environ.get("GPU_REHEARSAL"))
DEVICE = "cpu" if REHEARSAL else "cuda"
# The profiler's categories for what keeps the device busy.
BUSY = ("cpu_op",) if REHEARSAL else ("kernel", "gpu_memcpy", "gpu_memset")


def sleeper():
    """Gives a function that queues a kernel which lasts so many seconds."""
    for _ in range(2):  # the first launch also loads the kernel
        began = time.monotonic()
        torch.cuda._sleep(10**8)
        torch.cuda.synchronize()
    cycles_per_s = 10**8 / (time.monotonic() - began)
    return lambda seconds: torch.cuda._sleep(int(seconds * cycles_per_s))


def images(batches=60, fetch_s=0.03):
    batch = torch.rand(8, 3, 32, 32), torch.arange(8)
    return DataLoader(range(batches), collate_fn=lambda indices: time.sleep(fetch_s) or batch)


def network():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(128, 8))


def trainer(wrap=lambda model: model):
    """Gives the step of a small convolutional network, warmed up."""
    model = wrap(network().to(DEVICE))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(batch):
        pixels, labels = (tensor.to(DEVICE) for tensor in batch)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(pixels), labels).backward()
        optimizer.step()

    for _ in range(3):
        step((torch.rand(8, 3, 32, 32), torch.arange(8)))
    return step


def exposed():
    launch = sleeper()
    for _ in images():
        launch(0.03)
        torch.cuda.synchronize()
    print(torch.cuda.get_device_properties(0).name)


def hidden():
    launch = sleeper()
    for _ in images():
        torch.cuda.synchronize()
        launch(0.06)


def idle_share(events):
    """The share of the time in which the loop waited and the device had nothing to do, by the profiler's trace."""

    def spans(wanted):
        return sorted((event["ts"], event["ts"] + event["dur"]) for event in events if "dur" in event and wanted(event))

    waits = spans(lambda event: event.get("cat") == "user_annotation" and "DataLoaderIter.__next__" in event["name"])
    busy = spans(lambda event: event.get("cat") in BUSY)
    assert waits and busy, "the profiler saw nothing run on the device"
    idle = 0
    for began, ended in waits[1:]:  # the first is start-up
        idle_from = began
        for start, stop in busy:
            if start < ended and stop > idle_from:
                idle += max(0, start - idle_from)
                idle_from = stop
        idle += max(0, ended - idle_from)
    return idle / (waits[-1][1] - waits[0][1])


@contextmanager
def profiled():
    with torch.profiler.profile() as profile:
        yield
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(f"{folder}/trace.json")
        with open(f"{folder}/trace.json") as trace:
            print(idle_share(json.load(trace)["traceEvents"]))


def plain(wrap=lambda model: model):
    """Each step leaves a kernel queued that covers about half of the next wait."""
    launch, step = sleeper(), trainer(wrap)
    with profiled():
        for batch in images(100, fetch_s=0.06):
            step(batch)
            launch(0 if REHEARSAL else 0.03)  # the profiler cannot see the stand-in's kernels


def fsdp2():
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    plain(fully_shard)


def compiled():
    plain(lambda model: torch.compile(model, mode="reduce-overhead"))


def lightning_ddp():
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def training_step(self, batch):
            launch(0 if REHEARSAL else 0.03)
            return nn.functional.cross_entropy(self.network(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    launch, quiet = sleeper(), {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    fitter = lightning.Trainer(accelerator=DEVICE, devices=1, strategy="ddp", max_epochs=1, **quiet)
    with profiled():
        fitter.fit(Classifier(), images(200, fetch_s=0.06))


def side_stream():
    launch, side = sleeper(), torch.cuda.Stream()
    for _ in images(300):
        side.synchronize()
        with torch.cuda.stream(side):
            launch(0.05)


def asserting():
    """An index that is out of range trips an assertion on the device, while the loop waits."""
    launch, rows = sleeper(), torch.zeros(4, device=DEVICE)
    good, bad = (torch.tensor([index], device=DEVICE) for index in (0, 9))
    for number, _ in enumerate(images(20)):
        if number <= 10:
            launch(0.01)
            rows[bad if number == 10 else good]
    torch.cuda.synchronize()


def pinned():
    loader = DataLoader(range(30), num_workers=2, pin_memory=True, collate_fn=large_batch)
    assert all(batch.is_pinned() for batch in loader)


def large_batch(indices):
    return torch.ones(1 << 20)


def captured():
    batches, total, graph = iter(images()), torch.zeros(1, device=DEVICE), torch.cuda.CUDAGraph()
    for _ in range(5):
        next(batches)
    with torch.cuda.graph(graph):
        next(batches)
        total += 1
    graph.replay(), graph.replay()
    assert total.item() == 2 and len(list(batches)) == 54


def without_cuda():
    list(images(9, fetch_s=0))
    assert not torch.cuda.is_initialized()


def hanging():
    launch, step = sleeper(), trainer()
    for number, batch in enumerate(images(1000, fetch_s=0)):
        step(batch)
        if number == 200:
            print("HANGING", flush=True)
        launch(600 if number == 200 else 0.02)  # far longer than the test, but it frees a shared device in the end
        torch.cuda.synchronize()


def one_rank(store):
    dist.init_process_group("gloo" if REHEARSAL else "nccl", f"file://{store}", rank=0, world_size=1)
    launch, step = sleeper(), trainer(nn.parallel.DistributedDataParallel)
    print("READY", flush=True)
    for batch in images(400, fetch_s=0):
        step(batch)
        launch(0.02)
        torch.cuda.synchronize()
    dist.all_reduce(torch.ones(1, device=DEVICE))
    torch.cuda.synchronize()
    print("STILL", flush=True)
    sys.stdin.readline()


def two_ranks(folder):
    """Under torchrun. Rank 1 gets each fault once the folder has a file of that name."""
    rank = int(os.environ["RANK"])
    os.environ["NCCL_HOSTID"] = f"host{rank}"  # NCCL refuses two ranks of one host on one GPU
    dist.init_process_group("gloo" if REHEARSAL else "nccl")
    step = trainer(nn.parallel.DistributedDataParallel)
    print("READY", flush=True)
    for batch in images(10**6, fetch_s=0):
        if rank and os.path.exists(f"{folder}/straggle"):
            extra_work()
        if rank and os.path.exists(f"{folder}/stall"):
            threading.Event().wait()
        step(batch)
        torch.cuda.synchronize()


def extra_work():
    until = time.monotonic() + 0.03
    while time.monotonic() < until:
        pass


def bursts():
    """Busy for a fifth of each second, which is how often NVML is read."""
    launch = sleeper()
    print("READY", flush=True)
    for _ in images(60, fetch_s=0.8):
        launch(0.2)
        torch.cuda.synchronize()


def out_of_memory():
    lengths = [100] * 40 + [10**6]
    for batch in DataLoader(lengths, collate_fn=lambda given: torch.ones(given[0], 1)):
        column = batch.to(DEVICE)
        column @ column.T
        time.sleep(0.02)


def timed():
    """Prints the seconds that a `next()` takes which has nothing to fetch."""
    torch.zeros(1, device=DEVICE)
    batches = iter(DataLoader(range(10**6), collate_fn=len))
    print(statistics.median(timeit.repeat(lambda: next(batches), number=2000, repeat=9)) / 2000)


if __name__ == "__main__":
    torch.set_num_threads(1)
    if REHEARSAL:
        import fake_cuda

        fake_cuda.install()
    globals()[sys.argv[1]](*sys.argv[2:])
