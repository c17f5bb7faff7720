"""Readings that take the job's memory-map lock. They can block, so run them in the background."""

from __future__ import annotations

import os
import re
import resource
from contextlib import suppress
from typing import NamedTuple

import psutil

from dltop.probes import procfs

_TORCH_SEGMENT = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) .* /dev/shm/torch_", re.MULTILINE)


class Private(NamedTuple):
    uss: int
    pss: int
    swap: int


def private_memory(pid: int) -> Private | None:
    with suppress(psutil.Error, OSError):
        memory = psutil.Process(pid).memory_full_info()
        return Private(memory.uss, memory.pss, memory.swap) if memory.rss else None
    return None


def command_line(pid: int) -> list[str]:
    with suppress(psutil.Error, OSError):
        return psutil.Process(pid).cmdline()
    return []


def environment(pid: int) -> dict[str, str]:
    with suppress(psutil.Error, OSError):
        return psutil.Process(pid).environ()
    return {}


def _maps(pid: int) -> bytes:
    with suppress(OSError), open(f"/proc/{pid}/maps", "rb") as maps:
        return maps.read()
    return b""


def is_python(pid: int) -> bool:
    executable = os.path.basename(procfs.link(f"/proc/{pid}/exe"))
    return executable.startswith("python") or b"/libpython3" in _maps(pid)


def has_torch(pid: int) -> bool:
    return b"/libtorch" in _maps(pid)


class Holdings(NamedTuple):
    descriptors: int
    descriptor_limit: int | None
    segments: int  # tensors' shared-memory segments that the process has mapped
    segment_bytes: int
    uses_gpu: bool


def holdings(pid: int) -> Holdings | None:
    descriptors, maps = procfs.descriptors(pid), _maps(pid)
    if descriptors is None or not maps:
        return None
    limit = None
    with suppress(OSError):
        soft = resource.prlimit(pid, resource.RLIMIT_NOFILE)[0]
        limit = soft if soft > 0 else None
    sizes = [int(end, 16) - int(start, 16) for start, end in _TORCH_SEGMENT.findall(maps)]
    return Holdings(len(descriptors), limit, len(sizes), sum(sizes), b"/dev/nvidia-uvm" in maps)


def shared_memory_mount(pid: int) -> tuple[int, int] | None:
    """Used and total bytes of the /dev/shm that the process sees."""
    with suppress(OSError):
        space = os.statvfs(f"/proc/{pid}/root/dev/shm")
        if space.f_blocks:
            return (space.f_blocks - space.f_bfree) * space.f_frsize, space.f_blocks * space.f_frsize
    return None
