"""The evidence for the verdict, in the rows that a screen has to spare."""

from __future__ import annotations

from collections.abc import Sequence

from dltop.snapshot.schema import HALTED, Finding, Frame, ProcessDump, Snapshot, ThreadStack
from dltop.view.lines import Line, rule, wrapped
from dltop.view.stacks import stack_lines
from dltop.view.verdict import told


def _stack_of(finding: Finding, line: Frame, snapshot: Snapshot, dumps: Sequence[ProcessDump]) -> ThreadStack:
    """As much of the blamed line's stack as is known. Only a dump has its callers."""
    ranks = [r for r in snapshot.ranks if finding.pid is None or (r.host, r.pid) == (finding.host, finding.pid)]
    threads = (w for r in ranks for w in (*(w for x in r.loaders for w in x.fetchers), r.main))
    there = [w for w in threads if w.frame and w.frame[:3] == line[:3] and finding.worker in (None, w.id)]
    stopped = there[0] if there and finding.state in (*HALTED, "crashed") else None
    for thread in (thread for dump in dumps if stopped and dump.pid == stopped.pid for thread in dump.threads):
        if any(frame[:3] == line[:3] for frame in thread.frames):
            return thread
    sampled = (each for r in ranks for each in (*(x.frame for x in r.hot_lines), *(x.frame for x in r.step.lines)))
    line = next((frame for frame in sampled if frame[:3] == line[:3] and frame.source), line)
    return ThreadStack("", (*(stopped.calls if stopped else ()), line))


def panel(snapshot: Snapshot, dumps: Sequence[ProcessDump], width: int, rows: int) -> list[Line]:
    finding = told(snapshot) or next((each for each in snapshot.findings if each.warning), None)
    if finding is None or rows < 2:
        return []
    lines = wrapped(finding.evidence, width) + wrapped(f"File: {finding.file}", width) * bool(finding.file)
    if finding.frame:
        stack, room = _stack_of(finding, finding.frame, snapshot, dumps), rows - 1 - len(lines)
        forms = (stack_lines(stack, everything, width) for everything in (True, False))
        own = [frame for frame in stack.frames if frame[:3] == finding.frame[:3]][:1]
        shortest = stack_lines(ThreadStack("", tuple(own)), True, width)
        lines += next((form for form in forms if len(form) <= room), shortest)
    return [rule("Evidence", width, "f has all findings"), *lines[: rows - 1]] if lines else []
