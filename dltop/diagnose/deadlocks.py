"""Rules for ranks that have stopped moving. A rank that only waits for the others is never the one named."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

from dltop.diagnose import progress, stuck
from dltop.diagnose.evidence import Evidence
from dltop.snapshot import units
from dltop.snapshot.schema import STOPPED, Finding, Frame, Rank
from dltop.stacks import frames

# With ranks out of sight, one of them may simply be busy. In start-up, it may simply be late.
UNSEEN_PEERS_S, UNSEEN_AT_START_S = 120.0, 60.0
SIDES_SHOWN = 3
WHOLE_JOB = "0"  # torch's name for the default process group
# Ranks are read at different moments, so only a collective that has not changed for this long is compared.
SETTLED_S = 5.0
Kind = Literal["mismatch", "spinning", "stalled"]


class Call(NamedTuple):
    """The collective that a rank waits in."""

    operation: str
    frame: Frame | None
    number: tuple[str | None, int] | None = None  # its group, and its place in that

    @property
    def text(self) -> str:
        return self.operation + (f" from {self.frame.function}" if self.frame else "")


def call_of(rank: Rank) -> Call | None:
    """Under NCCL the stack has often moved on to a later sync, so torch's own record comes first."""
    recorded, main = rank.last_collective, rank.main
    if recorded and recorded.for_s is not None and recorded.for_s < SETTLED_S and rank.running:
        return None
    on_stack = frames.collective_in(main.calls) if main.in_collective else None
    if recorded and recorded.pending:
        operation = recorded.operation or on_stack or "a collective"
        return Call(operation, recorded.frame or main.frame, (recorded.group, recorded.sequence))
    return Call(on_stack or "a collective", main.frame) if main.in_collective else None


def collective_mismatch(ranks: Sequence[Rank], findings: Sequence[Finding]) -> Evidence | None:
    return _of_kind("mismatch", ranks, findings)


def rank_spinning(ranks: Sequence[Rank], findings: Sequence[Finding]) -> Evidence | None:
    return _of_kind("spinning", ranks, findings)


def rank_stalled(ranks: Sequence[Rank], findings: Sequence[Finding]) -> Evidence | None:
    return _of_kind("stalled", ranks, findings)


def _of_kind(kind: Kind, ranks: Sequence[Rank], findings: Sequence[Finding]) -> Evidence | None:
    explained = any(finding.state in STOPPED for finding in findings)
    found = None if explained else _judge(ranks)
    return found[1] if found and found[0] == kind else None


def _kind(rank: Rank) -> Kind:
    return "spinning" if progress.spins(rank.main) else "stalled"


def _judge(ranks: Sequence[Rank]) -> tuple[Kind, Evidence] | None:
    running = [rank for rank in ranks if rank.running]
    waiting = {rank: call for rank in running if (call := call_of(rank))}
    absent = [rank for rank in running if not (waiting and call_of(rank))]
    unseen = max((rank.world_size for rank in ranks), default=0) - sum(rank.status != "lost" for rank in ranks)
    confirmed = bool(waiting) and unseen <= 0
    if not running or not all(stuck.is_stuck(rank, confirmed) for rank in running):
        # One rank that works vouches for those that may be waiting for it, by spinning or by polling.
        blocked = (rank for rank in absent if rank.main.blocked_on and not rank.main.blocked_on.timed)
        alone = next((r for r in blocked if stuck.is_stuck(r) and not progress.spins(r.main)), None)
        if alone is None:
            return None
        # It may wait for a lock that the other holds, so only the time in which none has moved makes it hung.
        excused_s = progress.still_s(alone) - min(map(progress.still_s, running))
        return "stalled", _awaited(alone, waiting)._replace(excused_s=excused_s)
    for_s = min(map(progress.still_s, running))
    if absent:
        return _absent(absent, waiting, unseen, for_s)
    if finished := [rank for rank in ranks if rank.status == "finished"]:
        summary = f"{names(finished)} ended while {wait_text(waiting)}"
        fix = "Have every rank make the same collective calls before it ends."
        return _kind(running[0]), Evidence(
            summary, fix, frame=running[0].main.frame, for_s=for_s, rank=finished[0], proof=True
        )
    if evidence := different_calls(waiting):
        return "mismatch", evidence._replace(for_s=for_s)
    call = waiting[running[0]]
    if unseen > 0:
        limit_s = UNSEEN_AT_START_S if call.operation == "init_process_group" else UNSEEN_PEERS_S
        summary = f"every rank seen here waits in {call.text}, and {units.plural(unseen, 'other')} cannot be seen"
        fix = "Watch the other hosts too, with --host. Check that all ranks have started and can reach MASTER_ADDR."
    else:
        limit_s = 0 if any(map(progress.gpu_is_waiting, running)) else progress.BURNING_S
        summary = f"every rank waits in {call.text}, and none is missing"
        fix = "If this lasts, compare their tensors' shapes, then try NCCL_DEBUG=INFO."
    evidence = Evidence(summary, fix, frame=call.frame, for_s=for_s, more=stuck.what_is_usual(running[0]))
    return (_kind(running[0]), evidence) if for_s >= limit_s else None


def _absent(absent: list[Rank], waiting: dict[Rank, Call], unseen: int, for_s: float) -> tuple[Kind, Evidence] | None:
    """The odd one out among the ranks that are not known to be in a collective."""
    lines = Counter(rank.main.frame for rank in absent)
    odd = min(absent, key=lambda r: (not stuck.handled_error(r), progress.spins(r.main), lines[r.main.frame]))
    if unseen > 0 and progress.spins(odd.main) and for_s < UNSEEN_PEERS_S:
        return None  # that is how a rank waits for one on another host
    evidence = _awaited(odd, waiting)
    if not waiting and len(absent) > 1 and lines[odd.main.frame] == len(absent) and not stuck.handled_error(odd):
        return _kind(odd), evidence._replace(summary=f"on every rank, {evidence.summary}", rank=None)
    return _kind(odd), evidence


def _awaited(rank: Rank, waiting: dict[Rank, Call]) -> Evidence:
    evidence = stuck.describe(rank)
    return evidence._replace(summary=f"{evidence.summary}; {wait_text(waiting)}") if waiting else evidence


def different_calls(waiting: dict[Rank, Call]) -> Evidence | None:
    numbered = all(each.number for each in waiting.values())

    def side_of(call: Call) -> object:
        return call.operation, call.number if numbered else None

    # A backward pass says only that DDP may be reducing, so it is not told from a recorded all-reduce.
    calls = {
        rank: call._replace(operation="all_reduce") if call.operation == "backward" else call
        for rank, call in waiting.items()
    }
    sides: dict[object, list[Rank]] = {}
    for rank, call in calls.items():
        sides.setdefault(side_of(call), []).append(rank)
    if len(sides) < 2:
        return None

    def oddness(side: list[Rank]) -> tuple[bool, int, int]:
        recorded = side[0].last_collective
        return not any(map(stuck.handled_error, side)), len(side), (recorded and recorded.repeats) or 0

    ordered = sorted(sides.values(), key=oddness)
    odd = next(filter(stuck.handled_error, ordered[0]), ordered[0][0])
    handling = stuck.while_handling(odd)
    parts = [f"{names(side)} in {waiting[side[0]].text}" for side in ordered[:SIDES_SHOWN]]
    summary = f"ranks wait in different collectives: {'; '.join([parts[0] + handling, *parts[1:]])}"
    if handling:
        fix = "Fix that error. Call no collective while handling one: let the rank exit."
    else:
        fix = "Look for a call that only some ranks make."
    return Evidence(summary, fix, frame=waiting[odd].frame, rank=odd, proof=_contradict(calls) or _none_can_end(calls))


def _is_between_two(call: Call) -> bool:
    return call.operation.startswith(("send", "recv", "coalesced"))


def _none_can_end(calls: dict[Rank, Call]) -> bool:
    """Every rank waits, and each collective lacks a member: it has one rank, or is the whole job's and has not all."""
    world_size = next(iter(calls)).world_size
    if len(calls) < world_size or not all(call.number and not _is_between_two(call) for call in calls.values()):
        return False
    present = Counter(call.number[0] for call in calls.values() if call.number)
    return all(count == 1 or (group == WHOLE_JOB and count < world_size) for group, count in present.items())


def _contradict(calls: dict[Rank, Call]) -> bool:
    """Only within one process group must calls agree, and a send rightly meets a receive."""
    kinds: dict[object, set[object]] = defaultdict(set)
    for call in calls.values():
        if call.number and call.number[0] is not None and not _is_between_two(call):
            kinds[call.number[0]].add((call.operation, call.number))
    return any(len(each) > 1 for each in kinds.values())


def names(ranks: Sequence[Rank]) -> str:
    numbers = [str(rank.rank) for rank in ranks]
    listed = ", ".join(numbers) if len(numbers) <= 4 else f"{', '.join(numbers[:3])} and {len(numbers) - 3} more"
    return f"rank{'s' * (len(numbers) > 1)} {listed}"


def wait_text(waiting: dict[Rank, Call], past: bool = False) -> str:
    verb = "waited" if past else "waits" if len(waiting) == 1 else "wait"
    return f"{names(list(waiting))} {verb} for it in {next(iter(waiting.values())).text}"
