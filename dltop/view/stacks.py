"""Lays out stacks. The user's frames stand out, library frames are folded, and identical stacks are grouped."""

from __future__ import annotations

import os
from collections.abc import Sequence
from itertools import groupby

from dltop.snapshot import units
from dltop.snapshot.schema import Frame, ProcessDump, ThreadStack
from dltop.stacks import frames
from dltop.view.lines import Line, rule, wrapped

NAMES_LISTED = 6
FOLDED_MIN = 2


def _name(dump: ProcessDump, several_ranks: bool) -> str:
    rank = f"rank {dump.rank} " if several_ranks and dump.rank >= 0 else ""
    facts = [f"PID {dump.pid}"] * (dump.pid is not None)
    facts += [] if dump.sample is None else [f"{'sample ' * (not dump.sample.startswith('item'))}{dump.sample}"]
    facts += [dump.file if dump.file.endswith("/...") else os.path.basename(dump.file)] if dump.file else []
    return f"{rank}{dump.label} ({', '.join(facts)})" if facts else f"{rank}{dump.label} on {dump.host}"


def _telling(dump: ProcessDump, everything: bool) -> list[ThreadStack]:
    """The thread that trains or fetches, followed by the other threads that run the user's code."""
    threads = [thread for thread in dump.threads if thread.frames]
    threads.sort(
        key=lambda t: (not frames.is_worker(t.frames) and t.name != "MainThread", not frames.users_frame(t.frames))
    )
    return threads if everything else threads[:1] + [t for t in threads[1:] if any(map(frames.is_users, t.frames))]


def _frame(frame: Frame, style: str, variables: Sequence[str], width: int) -> list[Line]:
    file = frame.file if style == "bold" else "/".join(frame.file.split("/")[-2:])
    where = f"{file}:{frame.line}" if frame.line else file
    source: list[Line] = [[(f"       {frame.source}", "accent" if style == "bold" else "dim")]] if frame.source else []
    values = [line for variable in variables for line in wrapped(variable, width, 9)]
    return [[(f"   {frame.function}", style), (f"  {where}", "" if style == "bold" else "dim")], *source, *values]


def stack_lines(thread: ThreadStack, everything: bool, width: int) -> list[Line]:
    stack, variables = thread.frames, dict(enumerate(thread.variables))
    own, depth = frames.users_frame(stack), 0
    lines: list[Line] = []
    for is_own, group in groupby(stack, lambda frame: frames.is_users(frame) or frame == own):
        run = list(group)
        # Library frames are folded, with two exceptions. The innermost frame shows what the thread is stuck in,
        # and native frames are there only because the user asked for them.
        kept = (
            len(run)
            if is_own or everything
            else max(int(not lines), sum(not f.file.endswith(".py") and not f.file.startswith("<") for f in run))
        )
        if variables:  # a dataset's package holds its variables too
            kept = max([kept, *(count for count, frame in enumerate(run, 1) if frames.users_frame([frame]))])
        kept = len(run) if len(run) - kept < FOLDED_MIN else kept
        for place, frame in enumerate(run[:kept], depth):
            lines += _frame(frame, "bold" if is_own else "", variables.get(place, ()), width)
        depth += len(run)
        if rest := run[kept:]:
            files = ", ".join(list(dict.fromkeys(os.path.basename(frame.file) for frame in rest))[:3])
            lines.append([(f"   … {len(rest)} frames in {files}", "dim")])
    return lines


def _urgency(group: list[ProcessDump]) -> tuple[bool, bool, bool, int]:
    """Small groups come before large ones, since a stack that differs is likelier to be the cause."""
    return not group[0].stalled, not group[0].threads, not group[0].awaited, len(group)


def stacks(dumps: Sequence[ProcessDump], width: int, everything: bool = False) -> list[Line]:
    several_ranks = len({(dump.host, dump.rank) for dump in dumps}) > 1
    groups: dict[object, list[ProcessDump]] = {}
    for dump in dumps:
        shown = tuple((thread.frames, thread.variables) for thread in _telling(dump, False))
        key = dump.stalled, dump.awaited and not dump.stalled, dump.origin, shown
        groups.setdefault(key if dump.threads else (dump.problem,), []).append(dump)
    lines: list[Line] = []
    told: set[str] = set()
    for group in sorted(groups.values(), key=_urgency):
        first, names = group[0], [_name(dump, several_ranks) for dump in group]
        title = (
            names[0] if len(group) == 1 else f"{len(group)} processes" + " with the same stack" * bool(first.threads)
        )
        lines.append(
            rule(
                ("STALLED " if first.stalled else "WAITING FOR " if first.awaited and first.threads else "") + title,
                width,
            )
        )
        if len(group) > 1:
            extra = f" and {len(names) - NAMES_LISTED} more" if len(names) > NAMES_LISTED and not everything else ""
            lines += wrapped(", ".join(names if everything else names[:NAMES_LISTED]) + extra, width, style="dim")
        if first.origin == "hook":
            lines += wrapped(
                f"Saved by the hook {units.seconds(first.age_s)} before this snapshot.", width, style="dim"
            )
        if first.problem and (first.problem not in told or not first.threads):
            told.add(first.problem)
            lines += wrapped(first.problem, width, style="warn")
        threads = _telling(first, everything)
        for thread in threads:
            own = frames.users_frame(thread.frames)
            lines.append(
                [
                    (f" {thread.name}", ""),
                    *([(" at ", "dim"), (units.place(own), "bad" if first.stalled else "bold")] if own else []),
                ]
            )
            lines += stack_lines(thread, everything, width)
        if hidden := sum(bool(thread.frames) for thread in first.threads) - len(threads):
            lines.append([(f" … and {units.plural(hidden, 'thread')} with none of your code", "dim")])
    return lines or [[(" There are no stacks to show.", "dim")]]
