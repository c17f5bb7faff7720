"""Keeps imports from costing more than they must, at start-up or later."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# A snapshot replaces thousands of objects and leaves no garbage, so its passing peak should start no collection.
OBJECTS_BEFORE_COLLECTING = 5000


@contextmanager
def loading() -> Iterator[None]:
    """Around imports: what they make lives to the end, so no collection need ever visit it."""
    gc.disable()
    # asyncio loads OpenSSL, 4 MiB that dltop never uses, unless `ssl` is missing.
    ssl = sys.modules.setdefault("ssl", None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if ssl is None:
            del sys.modules["ssl"]
        gc.freeze()
        gc.set_threshold(OBJECTS_BEFORE_COLLECTING)
        gc.enable()
