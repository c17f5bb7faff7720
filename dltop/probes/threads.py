"""Whether a process waits for storage, and how many of its threads compete for the CPU."""

from __future__ import annotations

from operator import sub

from dltop.probes import procfs

ACTIVE_THREAD_SHARE, SHARE_OF_BUSIEST_THREAD = 0.05, 0.1
# A FUSE mount's waits are interruptible, so they do not show as state D.
FUSE_CHANNELS = ("request_wait_answer", "fuse_")

Schedules = dict[int, tuple[float, float]]


def in_disk_wait(pid: int) -> bool:
    state = status.state if (status := procfs.stat(pid, pid)) else ""
    channel = procfs.read(f"/proc/{pid}/wchan").decode(errors="replace") if state == "S" else ""
    return state == "D" or any(name in channel for name in FUSE_CHANNELS)


def schedules(pid: int) -> Schedules:
    return {thread: procfs.schedule(pid, thread) or (0.0, 0.0) for thread in procfs.thread_ids(pid)}


def active(before: Schedules, after: Schedules, span_s: float) -> int:
    """Under a quota even a thread with nothing to do queues for long, so it must also have run a fair part."""
    uses = [tuple(map(sub, times, before.get(thread, (0.0, 0.0)))) for thread, times in after.items()]
    least_s = max(ran for ran, _ in uses) * SHARE_OF_BUSIEST_THREAD
    return sum(ran >= least_s and ran + queued >= span_s * ACTIVE_THREAD_SHARE for ran, queued in uses)
