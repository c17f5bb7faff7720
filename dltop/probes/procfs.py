"""The cheap files of /proc, on the standard library alone: the hook and the keeper read them too."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import NamedTuple

TICKS_PER_S = os.sysconf("SC_CLK_TCK")
PAGE = os.sysconf("SC_PAGE_SIZE")
WORKER_NAME = "pt_data_worker"
PF_EXITING, FIRST_PID_NAMESPACE = 4, 0xEFFFFFFC  # constants of the kernel


def read(path: str, size: int = 4096) -> bytes:
    """The start of a file, or nothing if it is gone or forbidden."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, size)
        finally:
            os.close(descriptor)
    except OSError:
        return b""


def counters(path: str) -> dict[str, int]:
    """A file of "name value" lines."""
    rows = (line.split() for line in read(path, 1 << 16).decode(errors="replace").splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}


class Stat(NamedTuple):
    pid: int
    name: str
    state: str
    parent: int
    cpu_s: float
    threads: int
    started_s: float  # since boot; with the PID, it identifies a process
    wait_status: int
    reaped_cpu_s: float  # of the children that it has waited for
    rss: int | None = None
    exiting: bool = False

    @property
    def age_s(self) -> float:
        return time.clock_gettime(time.CLOCK_BOOTTIME) - self.started_s

    @property
    def started_ticks(self) -> int:
        return round(self.started_s * TICKS_PER_S)

    @property
    def ended(self) -> bool:
        return self.state in "ZX" and self.threads <= 1


def stat(pid: int, thread: int | None = None) -> Stat | None:
    head, _, tail = read(f"{_folder(pid, thread)}/stat").rpartition(b")")
    fields = tail.split()
    if len(fields) < 20:
        return None
    return Stat(
        pid,
        head.partition(b"(")[2].decode(errors="replace"),
        fields[0].decode(),
        int(fields[1]),
        (int(fields[11]) + int(fields[12])) / TICKS_PER_S,
        int(fields[17]),
        int(fields[19]) / TICKS_PER_S,
        int(fields[49]) if len(fields) > 49 else 0,
        (int(fields[13]) + int(fields[14])) / TICKS_PER_S,
        int(fields[21]) * PAGE if len(fields) > 21 else None,
        bool(int(fields[6]) & PF_EXITING),
    )


def still_runs(earlier: Stat) -> bool:
    now = stat(earlier.pid)
    return now is not None and now.started_s == earlier.started_s and not now.ended


def lineage(pid: int) -> list[Stat]:
    """The process and its ancestors, as far as they are visible."""
    found: list[Stat] = []
    while process := stat(found[-1].parent if found else pid):
        found.append(process)
    return found


def pid_space() -> str:
    """What PIDs here are unique in. A namespace's number is used again, but not with the same first process."""
    first = stat(1)
    return f"{link('/proc/self/ns/pid')} {first.started_s if first else 0}"


def sees_every_process() -> bool:
    return link("/proc/self/ns/pid") == f"pid:[{FIRST_PID_NAMESPACE}]"


def process_table() -> dict[int, Stat]:
    """Without the kernel's threads, of which a large server has thousands."""
    names = set(filter(str.isdecimal, os.listdir("/proc"))) - kernel_threads()
    return {entry.pid: entry for entry in map(stat, sorted(map(int, names))) if entry}


def kernel_threads() -> set[str]:
    with suppress(OSError):
        if read("/proc/2/comm") == b"kthreadd\n":  # in a container, 2 is an ordinary process
            with open("/proc/2/task/2/children") as children:
                return set(children.read().split())
    return set()


def thread_ids(pid: int) -> list[int]:
    with suppress(OSError):
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    return []


def children(pid: int, thread: int | None = None) -> list[int]:
    """Those that one thread has started; by default, the first."""
    listed = read(f"/proc/{pid}/task/{thread or pid}/children")
    return [int(child) for child in listed.rpartition(b" ")[0].split()]  # a long list may be cut inside a number


def schedule(pid: int, thread: int) -> tuple[float, float] | None:
    """Seconds that a thread has run, and has waited for a core."""
    fields = read(f"/proc/{pid}/task/{thread}/schedstat").split()
    return (int(fields[0]) / 1e9, int(fields[1]) / 1e9) if fields and fields[0] != b"0" else None


def resident(pid: int) -> tuple[int, int] | None:
    return resident_in(read(f"/proc/{pid}/statm"))


def resident_in(statm: bytes) -> tuple[int, int] | None:
    """Resident bytes, and those of them that no file backs."""
    pages = list(map(int, statm.split()))
    return (pages[1] * PAGE, (pages[1] - pages[2]) * PAGE) if pages and pages[1] else None


def anonymous_bytes(pid: int) -> int | None:
    return (resident(pid) or (None, None))[1]


class Transferred(NamedTuple):
    read: int  # bytes, by system calls
    written: int
    from_storage: int
    calls: int


def transferred(pid: int, thread: int | None = None) -> Transferred | None:
    counts = [int(field) for field in read(f"{_folder(pid, thread)}/io").split()[1::2]]
    return Transferred(counts[0], counts[1], counts[4], counts[2] + counts[3]) if len(counts) > 4 else None


def _folder(pid: int, thread: int | None) -> str:
    return f"/proc/{pid}" if thread is None else f"/proc/{pid}/task/{thread}"


def _status(pid: int, name: bytes) -> list[int]:
    for line in read(f"/proc/{pid}/status", 1 << 14).splitlines():
        if line.startswith(name):
            return [int(field) for field in line.split()[1:]]
    return []


def own_view_of(pid: int) -> int:
    """The id that a process or thread has in its own PID namespace."""
    return (_status(pid, b"NSpid:") or [pid])[-1]


def owner(pid: int) -> int | None:
    return next(iter(_status(pid, b"Uid:")), None)


def process_of(thread: int) -> int:
    return next(iter(_status(thread, b"Tgid:")), thread)


def link(path: str) -> str:
    with suppress(OSError):
        return os.readlink(path)
    return ""


def descriptors(pid: int) -> list[str] | None:
    """The path in /proc of each open descriptor."""
    with suppress(OSError):
        return [f"/proc/{pid}/fd/{name}" for name in os.listdir(f"/proc/{pid}/fd")]
    return None


def close_descriptors(keep: tuple[int, ...] = ()) -> None:
    """For a process of dltop's own. A pipe that it had inherited would stay open after the job has closed it."""
    for number in set(map(int, os.listdir("/proc/self/fd"))).difference(keep):
        with suppress(OSError):
            os.close(number)
