"""Puts off collecting old objects while keys are pressed: on a large job, it is a pause that a key would feel."""

from __future__ import annotations

import gc
import time

QUIET_S = 2.0
YOUNG_COLLECTIONS_AT_MOST = 200  # they go on, and free most of what closed pages leave


class CollectorPacer:
    def __init__(self) -> None:
        self._usual = gc.get_threshold()
        self._key_at = 0.0

    def hold(self) -> None:
        self._key_at = time.monotonic()
        gc.set_threshold(self._usual[0], YOUNG_COLLECTIONS_AT_MOST)

    def release_if_quiet(self) -> None:
        if time.monotonic() - self._key_at > QUIET_S:
            gc.set_threshold(*self._usual)
