"""Learns the calls that lead to the optimizer's step, and where a sample of the training thread leaves them."""

from __future__ import annotations

import dis
import sys
from itertools import islice
from traceback import walk_stack
from types import CodeType, FrameType

from dltop.hook.core import arrays, frame_locals
from dltop.hook.core.containment import optional
from dltop.hook.core.frames import HOOK_FOLDER
from dltop.record.documents import SpineCall
from dltop.stacks.loop import Branch, branch_of
from dltop.stacks.origins import is_in

MAX_CALLS, MAX_DEPTH, FRAMES_READ = 32, 128, 8


def _backward_line(code: CodeType) -> int | None:
    """Where it calls `Tensor.backward`. A small model is hardly ever sampled, and this is then all that marks it."""
    if "backward" not in code.co_names:
        return None
    offset = next(each.offset for each in dis.get_instructions(code) if each.argval == "backward")
    return next(line for start, end, line in code.co_lines() if start <= offset < end)


class Spine:
    def __init__(self) -> None:
        self._calls: dict[tuple[str, str], SpineCall] = {}
        self._models: set[CodeType] = set()  # functions that were seen to hold a tensor that needs a gradient

    @property
    def calls(self) -> tuple[SpineCall, ...]:
        return tuple(self._calls.copy().values())

    @optional
    def note_step(self) -> None:
        """On the thread that has just taken one."""
        is_last = True
        for frame, line in islice(walk_stack(sys._getframe()), MAX_DEPTH):
            code = frame.f_code
            key = code.co_filename, code.co_name
            if is_in(code.co_filename, "torch/") or code.co_filename.startswith((HOOK_FOLDER, "<dltop>")):
                continue
            if (known := self._calls.get(key)) is None and len(self._calls) < MAX_CALLS:
                self._calls[key] = SpineCall(*key, (line,), is_last, _backward_line(code))
            elif known and line not in known.lines:
                self._calls[key] = known._replace(lines=(*known.lines, line))
            is_last = False

    @optional
    def branch(self, innermost: FrameType) -> Branch | None:
        """None in the model's own functions."""
        frames = [frame for frame, _ in walk_stack(innermost) if not frame.f_code.co_filename.startswith(HOOK_FOLDER)]
        stack = [(f.f_code.co_filename, f.f_lineno or f.f_code.co_firstlineno, f.f_code.co_name) for f in frames]
        if (found := branch_of(stack[::-1], self.calls)) is None:
            return None
        call, below = found.call, frames[: len(found.below)]
        if any(is_in(file, "torch/nn/modules/module.py") and name == "_call_impl" for file, _, name in found.below):
            self._calls[call.file, call.function] = call._replace(forward=min(found.line, call.forward or found.line))
            return None
        self._models.update(frame.f_code for frame in below[:FRAMES_READ] if _holds_a_graph(frame))
        return None if any(frame.f_code in self._models for frame in below) else found


def _holds_a_graph(frame: FrameType) -> bool:
    return any(arrays.is_tensor(value) and arrays.needs_gradient(value) for _, value in frame_locals.of(frame))


spine = Spine()
