"""Loads modules without collecting garbage meanwhile. What they make stays, so that would only delay the start."""

import gc
import importlib
from types import ModuleType


def load(name: str) -> ModuleType:
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()
