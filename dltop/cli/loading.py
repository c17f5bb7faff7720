"""Keeps the garbage collector from slowing start-up, and from pausing the screen later."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# A snapshot replaces thousands of objects and leaves no garbage, so its passing peak should start no collection.
OBJECTS_BEFORE_COLLECTING = 5000


@contextmanager
def loading() -> Iterator[None]:
    """Around imports: what they make lives to the end, so no collection need ever visit it."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(OBJECTS_BEFORE_COLLECTING)
        gc.enable()
