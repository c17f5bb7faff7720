"""Stands in for the CUDA device at torch's boundary: one stream, on which kernels take real time."""

import os
import time
from types import SimpleNamespace

import torch

UUID = "11111111-2222-3333-4444-555555555555"
OWNER = os.getpid()
device = SimpleNamespace(busy_until=0.0, capturing=False, has_context=True, stream=0, events=0, violations=[])


def launch(seconds):
    device.busy_until = max(device.busy_until, time.monotonic()) + seconds


def synchronize():
    time.sleep(max(0, device.busy_until - time.monotonic()))


def _touch(call):
    if device.capturing or not device.has_context or os.getpid() != OWNER:
        device.violations.append(call)


class Event:
    def __init__(self, enable_timing):
        assert enable_timing
        device.events += 1

    def record(self, stream):
        _touch("record")
        self.at = max(device.busy_until, time.monotonic())

    def query(self):
        _touch("query")
        return time.monotonic() >= self.at

    def elapsed_time(self, later):
        if not (self.query() and later.query()):
            raise RuntimeError("both events must be completed")
        return (later.at - self.at) * 1000


def install():
    cuda = torch.cuda
    cuda.is_initialized = lambda: os.getpid() == OWNER
    cuda.current_device = lambda: 0
    cuda.is_current_stream_capturing = lambda: device.capturing
    cuda.current_stream = lambda number=None: SimpleNamespace(cuda_stream=device.stream)
    cuda.get_device_properties = lambda number: SimpleNamespace(name="Fake H100", uuid=UUID)
    cuda.Event = Event
    torch._C._cuda_hasPrimaryContext = lambda number: device.has_context


def install_pinning(seconds):
    accelerator = torch.accelerator
    accelerator.is_available = lambda: True
    accelerator.current_accelerator = lambda *args, **kwargs: torch.device("cuda")
    accelerator.current_device_index = lambda: 0
    accelerator.set_device_index = lambda number: None

    def pin_memory(tensor, *args):
        time.sleep(seconds)
        pinned = tensor.clone()
        pinned.is_pinned = lambda: True
        return pinned

    torch.Tensor.pin_memory = pin_memory


def install_copying(pinned_s, pageable_s):
    def to(tensor, target, non_blocking):
        launch(pinned_s if tensor.is_pinned() else pageable_s)
        return tensor

    torch.cuda.is_available = lambda: True
    torch.cuda.synchronize = lambda target: synchronize()
    torch.Tensor.to, torch.Tensor.is_pinned = to, lambda tensor: False
