"""Who this process is: its command, its host, and its place among the ranks."""

from __future__ import annotations

import os
import sys
import time
from contextlib import suppress

import dltop
from dltop.record import clock, folder
from dltop.record.documents import About
from dltop.record.ranks import place_from

ANCESTORS_KEPT = 6
PARENT, STARTED = 4, 22


def _status_field(pid: object, number: int) -> int:
    """A field of /proc/PID/stat, numbered as in proc(5)."""
    with open(f"/proc/{pid}/stat", "rb") as status:
        return int(status.read().rpartition(b")")[2].split()[number - 3])


def _ancestors() -> tuple[int, ...]:
    chain = [os.getppid()]
    with suppress(OSError, ValueError):
        while len(chain) < ANCESTORS_KEPT and chain[-1] > 1:
            chain.append(_status_field(chain[-1], PARENT))
    return tuple(chain)


def _starts(pids: tuple[int, ...]) -> tuple[int, ...]:
    starts = []
    with suppress(OSError, ValueError):
        for pid in pids:
            starts.append(_status_field(pid, STARTED))
    return tuple(starts)


def _slurm_jobs() -> tuple[str, ...]:
    job, array, task = (os.environ.get(f"SLURM_{name}_ID", "")[:20] for name in ("JOB", "ARRAY_JOB", "ARRAY_TASK"))
    return tuple(filter(None, (job, array and task and f"{array}_{task}")))


def _age_s() -> float:
    with suppress(OSError, ValueError):
        return time.clock_gettime(time.CLOCK_BOOTTIME) - _status_field("self", STARTED) / os.sysconf("SC_CLK_TCK")
    return 0.0


def describe_process() -> About:
    torch, ancestors = sys.modules.get("torch"), _ancestors()
    return About(
        argv=tuple(str(word)[:120] for word in sys.argv[:1]),  # arguments can hold secrets
        host=os.uname().nodename,
        boot=clock.boot_id(),
        clock_offset_ns=clock.namespace_offset_ns(),
        age_s=_age_s(),
        ancestors=ancestors,
        ancestor_starts=_starts(ancestors),
        slurm_jobs=_slurm_jobs(),
        elastic="TORCHELASTIC_RUN_ID" in os.environ,
        folder=folder.chosen_folder(),
        cores=len(os.sched_getaffinity(0)),
        kernel=os.uname().release,
        python=sys.version.split()[0],
        torch=str(torch.__version__) if torch and hasattr(torch, "__version__") else None,
        dltop=dltop.__version__,
    )


def with_rank(about: About, joining: tuple[int, int] | None = None) -> About:
    """Launchers set their variables late, so this is asked again for each iterator."""
    place = place_from(os.environ)
    rank, world_size = joining or (place.rank, place.world_size)
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        rank, world_size = distributed.get_rank(), distributed.get_world_size()
    job = place.job or f"{about.host} parent {about.ancestors[0]}"
    return about._replace(
        rank=rank, world_size=world_size, local_world_size=place.local_world_size, job=job if world_size > 1 else ""
    )
