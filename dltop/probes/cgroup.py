"""The CPU and memory limits that a process's cgroups, v1 or v2, and their ancestors impose."""

from __future__ import annotations

import os
from typing import NamedTuple

from dltop.probes import procfs

NO_LIMIT_ABOVE = 1 << 60  # v1 spells "no limit" as a huge number


class CpuLimit(NamedTuple):
    cores: float
    periods: int
    throttled_periods: int


class MemoryLimit(NamedTuple):
    limit: int
    used: int  # without the page cache, which the kernel drops before it kills


def _number(path: str) -> int | None:
    text = procfs.read(path).strip()
    return int(text) if text.isdigit() else None


def _folders(controller: str, memberships: str, mounts: str) -> list[str]:
    """The process's cgroup for the controller, then each ancestor that is visible from here."""
    groups = dict(line.split(":", 2)[1:] for line in memberships.splitlines() if line.count(":") >= 2)
    v1 = next((path for names, path in groups.items() if controller in names.split(",")), None)
    path = groups.get("") if v1 is None else v1
    for line in mounts.splitlines() if path else ():
        before, _, after = line.partition(" - ")
        (root, mount), kind = before.split()[3:5], after.split()
        wanted = kind[0] == "cgroup2" if v1 is None else kind[0] == "cgroup" and controller in kind[-1].split(",")
        parts = os.path.relpath(path or "/", root).split("/")
        if wanted and ".." not in parts and ".." not in (path or "").split("/"):
            parts = [part for part in parts if part != "."]
            return [os.path.join(mount, *parts[:depth]) for depth in range(len(parts), -1, -1)]
    return []


class Cgroups:
    def __init__(self, memberships: str, mounts: str) -> None:
        self._cpu = _folders("cpu", memberships, mounts)
        self._memory = _folders("memory", memberships, mounts)

    @classmethod
    def of(cls, pid: int) -> Cgroups:
        with open("/proc/self/mountinfo", errors="replace") as mounts:
            return cls(os.fsdecode(procfs.read(f"/proc/{pid}/cgroup")), mounts.read())

    def cpu(self) -> CpuLimit | None:
        quotas = [(cores, folder) for folder in self._cpu if (cores := _quota(folder))]
        if not quotas:
            return None
        cores, folder = min(quotas)
        counts = procfs.counters(f"{folder}/cpu.stat")
        return CpuLimit(cores, counts.get("nr_periods", 0), counts.get("nr_throttled", 0))

    def memory(self) -> MemoryLimit | None:
        limits = filter(None, map(_memory_limit, self._memory))
        return min(limits, key=lambda found: found.limit - found.used, default=None)

    def oom_kills(self) -> int | None:
        for folder in self._memory:
            for name in ("memory.events", "memory.oom_control"):
                if (kills := procfs.counters(f"{folder}/{name}").get("oom_kill")) is not None:
                    return kills
        return None


def _quota(folder: str) -> float | None:
    fields = procfs.read(f"{folder}/cpu.max").split()
    if len(fields) == 2:
        return int(fields[0]) / int(fields[1]) if fields[0].isdigit() else None
    quota = _number(f"{folder}/cpu.cfs_quota_us")
    period = quota and _number(f"{folder}/cpu.cfs_period_us")
    return quota / period if quota and period else None


def _memory_limit(folder: str) -> MemoryLimit | None:
    for limit_file, usage_file, prefix in (
        ("memory.max", "memory.current", ""),
        ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ):
        limit = _number(f"{folder}/{limit_file}")
        if limit and limit < NO_LIMIT_ABOVE and (usage := _number(f"{folder}/{usage_file}")) is not None:
            counts = procfs.counters(f"{folder}/memory.stat")
            cache = counts.get(f"{prefix}active_file", 0) + counts.get(f"{prefix}inactive_file", 0)
            return MemoryLimit(limit, max(0, usage - cache))
    return None
