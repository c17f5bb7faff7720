"""Readings that take the job's memory-map lock. They can block, so run them in the background."""

from __future__ import annotations

import os
import re
import resource
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from dltop.probes import procfs

_SMAPS = "smaps_rollup" if os.path.exists("/proc/self/smaps_rollup") else "smaps"  # the first came with Linux 4.14
_SIZE = re.compile(rb"^(\w+): +(\d+) kB$", re.MULTILINE)
_TORCH_SEGMENT = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) .* /dev/shm/torch_", re.MULTILINE)


class Private(NamedTuple):
    uss: int
    pss: int
    swap: int
    inherited: int  # written pages that it still shares, mostly with the parent that forked it


def private_memory(pid: int) -> Private | None:
    """psutil leaves out Shared_Dirty, without which a mapped file's pages look like copies."""
    sizes: Counter[bytes] = Counter()
    for name, kibibytes in _SIZE.findall(_whole(pid, _SMAPS)):
        sizes[name] += int(kibibytes) << 10
    uss = sizes[b"Private_Clean"] + sizes[b"Private_Dirty"] + sizes[b"Private_Hugetlb"]
    return Private(uss, sizes[b"Pss"], sizes[b"Swap"], sizes[b"Shared_Dirty"]) if sizes[b"Rss"] else None


def command_line(pid: int) -> list[str]:
    import psutil  # a job with the hook needs none of it, and loading it would delay the first frame

    with suppress(psutil.Error, OSError):
        return psutil.Process(pid).cmdline()
    return []


def environment(pid: int) -> dict[str, str]:
    import psutil

    with suppress(psutil.Error, OSError):
        return psutil.Process(pid).environ()
    return {}


def _whole(pid: int, name: str) -> bytes:
    with suppress(OSError), open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read()
    return b""


def is_python(pid: int) -> bool:
    executable = os.path.basename(procfs.link(f"/proc/{pid}/exe"))
    return executable.startswith("python") or b"/libpython3" in _whole(pid, "maps")


def is_fork_server(stat: procfs.Stat) -> bool:
    # The server's children keep its command line, so the server is the first to have it.
    command = _whole(stat.pid, "cmdline")
    return b"multiprocessing.forkserver" in command and command != _whole(stat.parent, "cmdline")


def has_torch(pid: int) -> bool:
    return b"/libtorch" in _whole(pid, "maps")


class Holdings(NamedTuple):
    descriptors: int
    descriptor_limit: int | None
    segments: int  # tensors' shared-memory segments that the process has mapped
    segment_bytes: int
    uses_gpu: bool


def holdings(pid: int) -> Holdings | None:
    descriptors, maps = procfs.descriptors(pid), _whole(pid, "maps")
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
