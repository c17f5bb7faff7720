"""Counts optimizer steps, which are progress just as batches are. One inside a compiled graph cannot be seen."""

from __future__ import annotations

import sys
from types import ModuleType

from dltop.hook.core import containment, run
from dltop.hook.core.containment import contained
from dltop.record.format2 import HEADER


class _Counter:
    @property
    def switch(self) -> containment.Switch:
        return containment.process

    @contained
    def count(self) -> None:
        if current := run.current():
            current.file.header.words[HEADER.optimizer_steps] += 1
            current.thread_errors.note_step()


def count_in(torch: ModuleType) -> None:
    counter = _Counter()
    is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", None) or torch._utils.is_compiling

    def after_step(optimizer: object, args: object, kwargs: object) -> None:
        if not is_compiling():
            counter.count()

    # The compiler is told to skip dltop's files, and a call into one would break its graph. This it must trace.
    after_step.__code__ = after_step.__code__.replace(co_filename="<dltop>")
    sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(after_step)
