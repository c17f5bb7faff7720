"""What /proc reads out of a process's own memory.

Reading a process's maps, command line or environment takes a lock of its memory, and can block. Do that in the
background.
"""

from __future__ import annotations

import os
import re
import shutil
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from dltop.probes import procfs
from dltop.record import names

_SMAPS = "smaps_rollup" if os.path.exists("/proc/self/smaps_rollup") else "smaps"  # the first came with Linux 4.14
_SIZE = re.compile(rb"^(\w+): +(\d+) kB$", re.MULTILINE)
_TORCH_SEGMENT = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) .* /dev/shm/torch_", re.MULTILINE)
_TORCH_EXTENSION = re.compile(rb" (/.*/torch)/_C\.[^/\n]*so( \(deleted\))?$", re.MULTILINE)
_RELEASE = re.compile(rb"""^__version__ = ['"](\d+\.\d+)""", re.MULTILINE)


class Private(NamedTuple):
    uss: int
    pss: int
    swap: int
    inherited: int  # written pages that it still shares, mostly with the parent that forked it


def private_memory(pid: int) -> Private | None:
    sizes: Counter[bytes] = Counter()
    for name, kibibytes in _SIZE.findall(_whole(pid, _SMAPS)):
        sizes[name] += int(kibibytes) << 10
    uss = sizes[b"Private_Clean"] + sizes[b"Private_Dirty"] + sizes[b"Private_Hugetlb"]
    return Private(uss, sizes[b"Pss"], sizes[b"Swap"], sizes[b"Shared_Dirty"]) if sizes[b"Rss"] else None


def command_line(pid: int) -> list[str]:
    """A process that has set its own title has it all in one word."""
    words = os.fsdecode(_whole(pid, "cmdline")).rstrip("\0").split("\0")
    return words if len(words) > 1 else words[0].split()


def input_of(stat: procfs.Stat) -> str | None:
    """The path or URL in a process's command line, and nothing else of it. A fork only has its parent's."""
    words = command_line(stat.pid)
    return None if words == command_line(stat.parent) else names.file_in_command(words)


def environment(pid: int) -> dict[str, str]:
    return dict(entry.partition("=")[::2] for entry in os.fsdecode(_whole(pid, "environ")).split("\0") if entry)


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


def serves_multiprocessing(pid: int) -> bool:
    command = _whole(pid, "cmdline")
    return b"multiprocessing.resource_tracker" in command or b"multiprocessing.forkserver" in command


def has_torch(pid: int) -> bool:
    return b"/libtorch" in _whole(pid, "maps")


def torch_release(pid: int) -> str | None:
    """Such as "2.6", or None before torch is imported. It is empty if the files have been replaced since."""
    if not (extension := _TORCH_EXTENSION.search(_whole(pid, "maps"))):
        return None
    release = _RELEASE.search(_whole(pid, f"root{os.fsdecode(extension[1])}/version.py"))
    return release[1].decode() if release and not extension[2] else ""


class Holdings(NamedTuple):
    segments: int  # tensors' shared-memory segments that the process has mapped
    segment_bytes: int
    uses_gpu: bool


def holdings(pid: int) -> Holdings | None:
    maps = _whole(pid, "maps")
    sizes = [int(end, 16) - int(start, 16) for start, end in _TORCH_SEGMENT.findall(maps)]
    return Holdings(len(sizes), sum(sizes), b"/dev/nvidia-uvm" in maps) if maps else None


def shared_memory_mount(pid: int) -> tuple[int, int] | None:
    """Used and total bytes of the /dev/shm that the process sees."""
    with suppress(OSError):
        space = shutil.disk_usage(f"/proc/{pid}/root/dev/shm")
        return (space.used, space.total) if space.total else None
    return None
