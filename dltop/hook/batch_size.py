"""Adds up the bytes in a batch, without running any of the job's code."""

from __future__ import annotations

import sys
from typing import Any

from dltop.record.layout import UNKNOWN

MAX_OBJECTS = 2048
NUMBER_BYTES = 8


def measure(batch: Any) -> tuple[int, int]:
    """The batch's bytes and number of tensors. Both are UNKNOWN if it has too many parts to walk."""
    torch = sys.modules["torch"]
    size = tensors = 0
    parts = [batch]
    for part in parts:
        kind = type(part)
        if kind is torch.Tensor:
            tensors += 1
            size += part.numel() * part.element_size()
        elif kind in (int, float, bool):
            size += NUMBER_BYTES
        elif kind in (bytes, str, bytearray):
            size += len(part)
        elif issubclass(kind, (list, tuple)):
            base: Any = list if issubclass(kind, list) else tuple
            if base.__len__(part) > MAX_OBJECTS:
                return UNKNOWN, UNKNOWN
            parts += base.__iter__(part)
        elif issubclass(kind, dict):
            parts += dict.values(part)
        elif issubclass(kind, torch.Tensor):
            tensors += 1
            with torch._C.DisableTorchFunction():
                size += torch.Tensor.numel(part) * torch.Tensor.element_size(part)
        elif kind.__module__ == "numpy":
            size += getattr(part, "nbytes", 0)
        elif kind.__dictoffset__ and kind is not type:
            parts += object.__getattribute__(part, "__dict__").values()
        if len(parts) > MAX_OBJECTS:
            return UNKNOWN, UNKNOWN
    return size, tensors
