"""Says where the training thread is while it is outside its loaders, and what sort of work that is."""

from __future__ import annotations

import functools
import re
from enum import Flag, auto
from types import FrameType
from typing import NamedTuple

from dltop.record.documents import SavedFrame
from dltop.stacks.origins import HOOK, is_in, package_of


class Sign(Flag):
    NONE = 0
    MODEL = auto()
    COLLECTIVE = auto()
    SAVING = auto()
    NETWORK = auto()
    QUEUE = auto()


_FILES = {
    Sign.MODEL: [
        f"torch/{part}/" for part in ("nn/modules", "optim", "autograd", "cuda", "amp", "_dynamo", "_inductor")
    ],
    Sign.COLLECTIVE: ["torch/distributed/distributed_c10d.py"],
    Sign.SAVING: ["torch/serialization.py", "torch/distributed/checkpoint/", "safetensors/"],
    Sign.NETWORK: ["socket.py", "ssl.py"],
    Sign.QUEUE: ["queue.py"],
}
# Under a framework, the user's line is just `trainer.fit`. A call with such a name says more than that one.
_TELLING = re.compile(r"_?(save|log_|log$|evaluat|validation_step|backward|optimizer_step)")
_DISPATCH = re.compile(r"<|_(wrapped_)?call_impl|wrapper|decorate_context")


class StepLine(NamedTuple):
    frame: SavedFrame  # the user's innermost line or, with none, the innermost of all
    calling: str | None = None
    package: str | None = None


@functools.lru_cache(maxsize=2048)
def _signs_of(file: str) -> int:
    return sum(sign.value for sign, libraries in _FILES.items() if is_in(file, *libraries))


def line_of(innermost: FrameType) -> tuple[StepLine, Sign]:
    signs, own, below = 0, None, []
    frame: FrameType | None = innermost
    while frame is not None:
        code = frame.f_code
        signs |= _signs_of(code.co_filename)
        if own is None and package_of(code.co_filename) is None:
            own = frame
        elif own is None:
            below.append(code)
        frame = frame.f_back
    shown = own or innermost
    saved = shown.f_code.co_filename, shown.f_lineno or shown.f_code.co_firstlineno, shown.f_code.co_name
    calls = [c for c in reversed(below) if not _DISPATCH.match(c.co_name) and not is_in(c.co_filename, HOOK)]
    if not calls:
        return StepLine(saved), Sign(signs)
    call = next((call for call in calls if _TELLING.match(call.co_name)), calls[0])
    return StepLine(saved, getattr(call, "co_qualname", call.co_name), package_of(call.co_filename)), Sign(signs)
