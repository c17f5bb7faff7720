"""Ranks may all load the same batches on purpose, and each keep its own part. This looks for signs of that."""

from __future__ import annotations

import dis
import functools
import re
import sys
import traceback
from itertools import islice, pairwise
from types import CodeType, FunctionType

from dltop.record.origins import package_of

MOST_INSTRUCTIONS, MOST_HELPERS = 4000, 24
_RANK = re.compile(r"(?i)(^|_)(rank|process_index)($|_)")
_CUTS = ("islice", "narrow", "chunk", "tensor_split")
_PICKS = ("BINARY_SUBSCR", "BINARY_MULTIPLY", "BINARY_ADD", "BINARY_OP", "COMPARE_OP")
_SLICES = ("BUILD_SLICE", "BINARY_SLICE")


def _names(instruction: dis.Instruction) -> list[str]:
    """From Python 3.13 on, one instruction may load two variables."""
    loaded = instruction.argval if type(instruction.argval) is tuple else (instruction.argval,)
    is_load = "LOAD_" in instruction.opname and "CONST" not in instruction.opname
    return [name for name in loaded if is_load and type(name) is str]


@functools.lru_cache(maxsize=64)
def _picks_by_rank(code: CodeType, from_line: int) -> bool:
    """As in `batch[rank::n]`, `parts[rank]` or `step % n == rank`, but not in `rank == 0` or `batch.to(rank)`."""
    starts, line = dict(dis.findlinestarts(code)), 0
    lines: dict[int, list[dis.Instruction]] = {}
    for instruction in islice(dis.get_instructions(code), MOST_INSTRUCTIONS):
        line = starts.get(instruction.offset) or line
        if (
            line >= from_line
            and instruction.opname not in ("PRECALL", "PUSH_NULL")
            and not (instruction.opname.startswith("CALL") and not instruction.arg)
        ):
            lines.setdefault(line, []).append(instruction)
    for steps in lines.values():
        cuts = any(step.opname in _SLICES or set(_names(step)).intersection(_CUTS) for step in steps)
        for step, following in pairwise(steps):
            if any(map(_RANK.search, _names(step))) and (cuts or following.opname in _PICKS):
                return True
    return False


def may_be_picked() -> bool:
    """By the user's function that begins this epoch, from that line on, or by a function of theirs that it calls."""
    own = ((f, line) for f, line in traceback.walk_stack(sys._getframe()) if package_of(f.f_code.co_filename) is None)
    for frame, line in islice(own, 2):
        named = (dict.get(frame.f_globals, name) for name in frame.f_code.co_names)
        helpers = [each.__code__ for each in named if type(each) is FunctionType and each.__code__ is not frame.f_code]
        takes_batches = [code for code in helpers if package_of(code.co_filename) is None and code.co_argcount]
        if _picks_by_rank(frame.f_code, (line or 1) - 1) or any(
            _picks_by_rank(c, 0) for c in takes_batches[:MOST_HELPERS]
        ):
            return True
    return False
