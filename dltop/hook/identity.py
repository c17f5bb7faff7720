"""Who this process is: its command, its host, and its place among the ranks."""

from __future__ import annotations

import os
import sys
from contextlib import suppress

import dltop
from dltop.record import clock
from dltop.record.documents import About
from dltop.record.ranks import place_from

ANCESTORS_KEPT = 3


def _ancestors() -> tuple[int, ...]:
    chain = [os.getppid()]
    with suppress(OSError, ValueError):
        while len(chain) < ANCESTORS_KEPT and chain[-1] > 1:
            with open(f"/proc/{chain[-1]}/stat", "rb") as status:
                chain.append(int(status.read().rpartition(b")")[2].split()[1]))
    return tuple(chain)


def describe_process() -> About:
    torch = sys.modules.get("torch")
    return About(
        argv=tuple(str(word)[:120] for word in sys.argv[:1]),  # arguments can hold secrets
        host=os.uname().nodename,
        boot=clock.boot_id(),
        clock_offset_ns=clock.namespace_offset_ns(),
        ancestors=_ancestors(),
        cores=len(os.sched_getaffinity(0)),
        kernel=os.uname().release,
        python=sys.version.split()[0],
        torch=str(torch.__version__) if torch and hasattr(torch, "__version__") else None,
        dltop=dltop.__version__,
    )


def with_rank(about: About) -> About:
    """Launchers set their variables late, so this is asked again for each iterator."""
    place = place_from(os.environ)
    rank, world_size = place.rank, place.world_size
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        rank, world_size = distributed.get_rank(), distributed.get_world_size()
    job = place.job or f"{about.host} parent {about.ancestors[0]}"
    return about._replace(
        rank=rank, world_size=world_size, local_world_size=place.local_world_size, job=job if world_size > 1 else ""
    )
