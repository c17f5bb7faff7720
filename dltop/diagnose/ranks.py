"""Rules that compare the ranks of one job."""

from __future__ import annotations

import signal
from collections.abc import Sequence
from statistics import median

from dltop.diagnose import hangs
from dltop.diagnose.finding import found
from dltop.model import units
from dltop.model.snapshot import Failure, Finding, Rank

MISMATCH_AFTER_S = 10.0
# A straggler waits at least this many times as much as the middle one of the others.
STRAGGLER_FACTOR = 2.0
# With ranks out of sight, one of them may simply be busy, so a wait in a collective gets this long.
UNSEEN_PEERS_S = 120.0
COUNTS_SHOWN = 8
TERMINATED = Failure("died", 0, exit_code=-signal.SIGTERM)


def _waits_for_peers(rank: Rank) -> bool:
    if rank.status == "finished":
        return True
    limit_s = max(MISMATCH_AFTER_S, hangs.HISTORY_FACTOR * hangs.longest_step_s(rank))
    if not rank.running or rank.main.phase != "outside" or (rank.main.for_s or 0) < limit_s:
        return False
    # Under NCCL a rank waits by spinning, in whatever call next needs the GPU.
    return rank.main.in_collective or hangs.is_idle(rank) or bool(rank.gpu and rank.gpu.utilization_percent)


def rank_mismatch(ranks: Sequence[Rank]) -> Finding | None:
    if len(ranks) < 2 or not all(map(_waits_for_peers, ranks)):
        return None
    for_s = min((rank.main.for_s or 0 for rank in ranks if rank.running), default=0)
    # With no stack in a collective, busy GPUs may just as well be evaluating.
    if not any(rank.running and rank.main.in_collective for rank in ranks) and for_s < UNSEEN_PEERS_S:
        return None
    for short in ranks:
        loader = short.chief_loader
        latest = loader.epoch_counts[-1] if loader and loader.epoch_counts else None
        for own in reversed(loader.epoch_counts) if loader else ():
            counts = {
                rank.rank: count
                for rank in ranks
                for other in rank.loaders
                for count in other.epoch_counts
                if loader and other.name == loader.name and count.epoch == own.epoch
            }
            # An epoch that some rank has left behind, with all the others, was got through.
            current = own == latest or not all(count.ended for count in counts.values())
            if own.ended and current and any(count.batches > own.batches for count in counts.values()):
                shown = sorted(counts.items(), key=lambda item: item[1].batches)[:COUNTS_SHOWN]
                listing = ", ".join(f"rank {r}: {c.batches}{'' if c.ended else ' so far'}" for r, c in shown)
                summary = (
                    "the ranks drew different numbers of batches in epoch "
                    f"{own.epoch} ({listing}) and wait for each other"
                )
                fix = "Give every rank the same number of batches, or wrap the loop in `model.join()`."
                return found("rank-mismatch", short, loader, summary, fix, frame=short.main.frame, for_s=for_s)
    return None


def rank_straggler(ranks: Sequence[Rank], findings: Sequence[Finding]) -> Finding | None:
    starved = {(f.host, f.pid): f for f in findings if f.state == "slow"}
    measured = [rank for rank in ranks if rank.running and rank.wait_fraction is not None]
    worst = max((r for r in measured if (r.host, r.pid) in starved), key=lambda r: r.wait_fraction or 0, default=None)
    others = [rank.wait_fraction or 0 for rank in measured if rank is not worst]
    if worst is None or not others or (worst.wait_fraction or 0) < STRAGGLER_FACTOR * median(others):
        return None
    cause = starved[worst.host, worst.pid]
    summary = (
        f"rank {worst.rank} waits for input {units.percent(worst.wait_fraction)} of the time, against "
        f"{units.percent(median(others))} for the others, and holds them up"
    )
    return cause._replace(code="rank-straggler", summary=summary, fix=f"Its cause is {cause.code}. {cause.fix}")


def without_bystanders(ranks: Sequence[Rank], findings: list[Finding]) -> list[Finding]:
    """Drop the findings of ranks that only wait for, or were taken down by, another."""
    by_process = {(rank.host, rank.pid): rank for rank in ranks}

    def rank_of(finding: Finding) -> Rank:
        return by_process[finding.host, finding.pid or 0]

    def waits_in_collective(finding: Finding) -> bool:
        rank = rank_of(finding)
        return (
            finding.code == "main-stalled"
            and rank.world_size > 1
            and rank.main.in_collective
            and rank.main.state != "stopped"
        )

    bystanders = [finding for finding in findings if waits_in_collective(finding)]
    kept = [finding for finding in findings if not waits_in_collective(finding)]
    if any(rank.status != "died" for rank in ranks):
        # A helper process that iterates too is ended by its parent without ceremony.
        helpers = [rank for rank in ranks if rank.world_size == 1 and rank.ending in (None, TERMINATED)]
        kept = [f for f in kept if f.code != "job-died" or rank_of(f) not in helpers]
    deaths = [f for f in kept if f.code == "job-died" and rank_of(f).world_size > 1]
    if deaths:
        # The launcher ends every rank once one fails, so the first to go is the cause.
        own_cause = any(f.state == "crashed" and f.code != "job-died" for f in kept)
        first = min(deaths, key=lambda f: (rank_of(f).started_at or 0) + (rank_of(f).uptime_s or 0))
        raised = [
            f
            for f in deaths
            if (ending := rank_of(f).ending) and ending.exception and not _is_peer_error(ending.message)
        ]
        blamed = None if own_cause else raised[0] if raised else first
        kept = [finding for finding in kept if finding not in deaths or finding is blamed]
    running = [rank for rank in ranks if rank.running]
    if bystanders and len(bystanders) == len(running) and not any(f.state in ("hung", "crashed") for f in kept):
        first, unseen = bystanders[0], running[0].world_size - len(running)
        if unseen <= 0:
            summary, fix = (
                "every rank is waiting in a collective",
                "Dump all stacks: the ranks are in different calls.",
            )
            kept.append(first._replace(summary=summary, fix=fix))
        elif (first.for_s or 0) >= UNSEEN_PEERS_S:
            summary = f"every rank seen here is waiting in a collective for {units.plural(unseen, 'other')}"
            kept.append(first._replace(summary=summary, fix="The cause is elsewhere: watch all hosts with --host."))
    return kept


def _is_peer_error(message: str | None) -> bool:
    return any(words in (message or "") for words in ("by peer", "gloo", "NCCL"))
