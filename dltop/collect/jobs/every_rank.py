"""Finds all ranks of a job on this host, even those that have neither the hook nor any workers just now."""

from __future__ import annotations

import os

from dltop.collect.jobs import discovery
from dltop.probes import process, procfs, sockets
from dltop.record.ranks import seat_from

GROUP_THREADS = (b"pt_gloo", b"pt_nccl", b"gloo_")  # torch's names for the threads of a process group


def of(pid: int) -> list[int]:
    root, members = discovery.attach(pid)
    tree = discovery.Tree()
    family = [stat for stat in tree.family(root.pid) if stat.name != procfs.WORKER_NAME and not stat.ended]
    joined = [stat.pid for stat in family if _has_joined(stat.pid)]
    if root.pid in joined:  # its parent and siblings may be ranks that no variable marks, or be other jobs
        near = [x.pid for x in tree.table.values() if root.parent in (x.pid, x.parent) and _has_joined(x.pid)]
        joined += _connected(root.pid, near)
    guesses = [member.stat.pid for member in members] + [stat.pid for stat in tree.likely_trainers(family)]
    marked = [each for each in guesses if seat_from(process.environment(each)).world_size > 1]
    sure = [member.stat.pid for member in members if member.is_sure or member.seat.world_size > 1]
    return sorted({*sure, *joined, *marked}) or guesses[:1]


def in_slurm_job(job: str) -> list[int]:
    """For when nothing of the job's shows a loader: the ranks under each of its topmost processes with torch."""
    table = procfs.process_table()
    mine = (pid for pid in table if procfs.owner(pid) == os.geteuid())
    found = [pid for pid in mine if process.environment(pid).get("SLURM_JOB_ID") == job and process.has_torch(pid)]
    return sorted({rank for pid in found if table[pid].parent not in found for rank in of(pid)})


def _has_joined(pid: int) -> bool:
    names = (procfs.read(f"/proc/{pid}/task/{thread}/comm") for thread in procfs.thread_ids(pid))
    return any(name.startswith(GROUP_THREADS) for name in names)


def _connected(pid: int, others: list[int]) -> list[int]:
    """Those that it has a connection with, or that those have."""
    ports = {each: {(c.own_port, c.port) for c in sockets.connections(each)} for each in (pid, *others)}
    found = [pid]
    for each in found:
        ends = {(far, near) for near, far in ports[each]}
        found += [other for other in others if other not in found and ends & ports[other]]
    return found
