"""Puts garbage collection off while keys are being pressed: on a large job, it is a pause that a key would feel."""

from __future__ import annotations

import gc
import time

QUIET_S = 2.0
TOO_MANY_TO_WAIT = 100_000  # objects; a closed page leaves up to a thousand


class CollectorPacer:
    def __init__(self) -> None:
        self._usual = gc.get_threshold()
        self._key_at = 0.0

    def hold(self) -> None:
        self._key_at = time.monotonic()
        gc.set_threshold(TOO_MANY_TO_WAIT)

    def release_if_quiet(self) -> None:
        if time.monotonic() - self._key_at > QUIET_S:
            gc.set_threshold(*self._usual)
