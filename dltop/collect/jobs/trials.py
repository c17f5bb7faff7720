"""How each of several runs has ended, from their headers alone, so that hundreds are quick to go through."""

from __future__ import annotations

import os
import time

from dltop.collect.jobs import runs as headers
from dltop.collect.jobs.left_behind import Job, is_running
from dltop.collect.jobs.runs import Run
from dltop.record import folder
from dltop.snapshot import units
from dltop.snapshot.schema import Trial

WORTH_TELLING_S = 5.0
LOOK_EVERY_S = 5.0


def _failed(run: Run) -> bool:
    """A hook that has turned itself off cannot note a clean exit."""
    return not run.ended_well and not run.interrupted and not run.about.fault and not is_running(run)


def _failure(run: Run) -> str:
    words, ending = run.words, run.ending
    if ending and ending.exception:
        return f"{ending.exception}: {(ending.message or '').partition(chr(10))[0]}"
    if exit_code := (ending and ending.exit_code) or max(0, words.exit_status):
        return units.exit_cause(exit_code)
    still_s = (max(words.heartbeat, words.alive_at) - words.batch_at) / 1e9 if words.batch_at > 0 else 0
    return "ended abruptly" + f", after {units.seconds(still_s)} with no batch" * (still_s >= WORTH_TELLING_S)


def trial(job: Job) -> Trial:
    failed = sorted(filter(_failed, job), key=lambda run: (run.ending is None, run.last_wall))
    shown = failed[0] if failed else min(job, key=lambda run: run.about.rank)
    about, started_at = shown.about, min(run.started_wall - run.about.age_s for run in job)
    waits = (min(1.0, run.totals.input_ns / run.totals.span_ns) for run in job if run.totals and run.totals.span_ns > 0)
    remark = "stopped by Ctrl-C" if shown.interrupted else "how it ended is not known" * bool(about.fault)
    return Trial(
        state="crashed" if failed else "running" if any(map(is_running, job)) else "finished",
        summary=_failure(shown) if failed else remark,
        pid=shown.pid,
        host=about.host,
        command=os.path.basename(about.argv[0]) if about.argv else "python",
        ranks=len(job),
        started_at=started_at,
        seconds=max(run.last_wall for run in job) - started_at,
        file=shown.path,
        slurm_job=about.slurm_jobs[-1] if about.slurm_jobs else None,
        input=max(waits, default=None),
    )


class FailedTrials:
    """The runs of single processes under a sweep's parent that end in an exception."""

    def __init__(self, parent: int, since: float) -> None:
        self._parent, self._since = parent, since
        self._told: set[str] = set()
        self._looked_at = time.monotonic()

    def new(self, at_once: bool) -> list[str]:
        """Their files, each once."""
        if not at_once and time.monotonic() - self._looked_at < LOOK_EVERY_S:
            return []
        self._looked_at = time.monotonic()
        recent = [run for run in headers.in_folders(folder.folders()) if run.last_wall >= self._since]
        found = [
            run.path
            for run in headers.without_bystanders(recent, self._parent)
            if run.is_from_here and self._parent in run.about.ancestors and run.about.world_size == 1
            if run.words.ended and run.ending and run.ending.exception and run.path not in self._told
        ]
        self._told.update(found)
        return found[::-1]
