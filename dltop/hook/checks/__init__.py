"""Gathers the evidence for the warnings about wrong data. None of it runs the job's code or changes its state."""

from __future__ import annotations

import functools
import os
import traceback
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from dltop.debug_log import log
from dltop.hook.core import guard

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def are_on() -> bool:
    return os.environ.get("DLTOP_CHECKS", "").strip().lower() not in ("0", "off", "false", "no")


def or_silent(check: Callable[Arguments, Result]) -> Callable[Arguments, Result | None]:
    """The checks handle whatever objects a job has. One that trips them up costs that check, and not the record."""

    @functools.wraps(check)
    def attempt(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result | None:
        try:
            return check(*args, **kwargs)
        except Exception as error:
            if guard.raised_by_signal_handler(error.__traceback__):
                raise
            log("hook: a check of the data was given up\n" + "".join(traceback.format_exception(error)))
            return None

    return attempt
