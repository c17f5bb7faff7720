"""Ranks may all load the same batches on purpose, and each keep its own part. This looks for signs of that."""

from __future__ import annotations

import dis
import functools
import re
import sys
import traceback
from collections.abc import Iterator
from itertools import islice, takewhile
from types import CodeType, FrameType, FunctionType

from dltop.record.origins import package_of

MOST_INSTRUCTIONS, MOST_HELPERS, MOST_GLOBALS = 4000, 24, 512
_RANK = re.compile(r"(?i)(^|_)(rank|process_index)($|_)")
_CUTTING_CALLS = frozenset(("islice", "narrow"))
_INDEXING = ("BINARY_SUBSCR", "BUILD_SLICE", "BINARY_SLICE")
Step = dis.Instruction


def _names(step: Step) -> list[str]:
    """From Python 3.13 on, one instruction may load two variables."""
    loaded = step.argval if type(step.argval) is tuple else (step.argval,)
    is_load = "LOAD_" in step.opname and "CONST" not in step.opname
    return [name for name in loaded if is_load and type(name) is str]


def _passes_arguments(step: Step) -> bool:
    return step.opname.startswith("CALL") and bool(step.arg)


def _hands_over(step: Step) -> bool:
    """The value goes into a call or a string, so what follows on the line is not about it."""
    return _passes_arguments(step) or step.opname.startswith(("FORMAT_", "CONVERT_VALUE"))


def _lines(code: CodeType) -> dict[int, list[Step]]:
    starts, line = dict(dis.findlinestarts(code)), 0
    lines: dict[int, list[Step]] = {}
    for step in islice(dis.get_instructions(code), MOST_INSTRUCTIONS):
        line = starts.get(step.offset) or line
        if step.opname not in ("PRECALL", "PUSH_NULL") and (_passes_arguments(step) or "CALL" not in step.opname):
            lines.setdefault(line, []).append(step)
    return lines


@functools.lru_cache(maxsize=64)
def _picks_by_rank(code: CodeType, from_line: int) -> bool:
    """As in `batch[rank::n]`, `parts[rank]` or `step % n == rank`, but not in `rank == 0` or `batch.to(rank)`."""
    derived: set[str] = set()  # variables such as `start = rank * size`
    for line, steps in _lines(code).items():
        cuts = any(_CUTTING_CALLS.intersection(_names(step)) for step in steps)
        for place, step in enumerate(steps):
            if any(_RANK.search(name) or name in derived for name in _names(step)):
                uses = list(takewhile(lambda later: not _hands_over(later), steps[place + 1 :]))
                indexes = any(use.opname in _INDEXING or use.argrepr == "[]" for use in uses)
                if line >= from_line and (cuts or indexes or (uses and uses[0].opname == "COMPARE_OP")):
                    return True
                if any(use.opname.startswith("BINARY_") for use in uses):
                    derived.update(use.argval for use in uses if use.opname == "STORE_FAST")
    return False


def _helpers(frame: FrameType) -> Iterator[CodeType]:
    """The user's functions and methods that it names."""
    classes = [
        each for each in list(islice(dict.values(frame.f_globals), MOST_GLOBALS)) if issubclass(type(each), type)
    ]
    places = [frame.f_globals, *(type.__getattribute__(each, "__dict__") for each in classes)]
    for found in (place.get(name) for name in frame.f_code.co_names for place in places):
        code = found.__code__ if type(found) is FunctionType else None
        if code and code is not frame.f_code and code.co_argcount and package_of(code.co_filename) is None:
            yield code


def may_be_picked() -> bool:
    """By the user's function that begins this epoch, from that line on, or by one of theirs that it calls."""
    own = ((f, line) for f, line in traceback.walk_stack(sys._getframe()) if package_of(f.f_code.co_filename) is None)
    return any(
        _picks_by_rank(frame.f_code, (line or 1) - 1)
        or any(_picks_by_rank(code, 0) for code in islice(_helpers(frame), MOST_HELPERS))
        for frame, line in islice(own, 2)
    )
