"""What it takes to compare a run file's monotonic times with a reader's own."""

from __future__ import annotations

from contextlib import suppress


def boot_id() -> str:
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()
    return ""


def namespace_offset_ns() -> int:
    """How far this process's time namespace shifts the monotonic clock."""
    with suppress(OSError, ValueError), open("/proc/self/timens_offsets") as file:
        _, seconds, nanoseconds = file.readline().split()
        return int(seconds) * 10**9 + int(nanoseconds)
    return 0
