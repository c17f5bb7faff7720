"""Adds up the bytes in a batch, without running any of the job's code."""

from __future__ import annotations

import sys
from collections import deque
from typing import Any

from dltop.record.fields import UNKNOWN
from dltop.record.format2 import FETCH

MAX_OBJECTS = 2048
NUMBER_BYTES = 8
NOT_KNOWN = UNKNOWN, UNKNOWN


def note(batch: object, lane: memoryview) -> tuple[int, int]:
    """Returns the batch's bytes and number of tensors, and keeps in the lane how much of it could be pinned."""
    size, tensors, lane[FETCH.pinnable_bytes] = measure(batch) or (*NOT_KNOWN, UNKNOWN)
    return size, tensors


def measure(batch: object) -> tuple[int, int, int] | None:
    """Its bytes, tensors and pinnable bytes, unless it has too many parts or one of unknown size.

    torch pins only tensors, and raises if one of them is on a device already.
    """
    torch, numpy = sys.modules["torch"], sys.modules.get("numpy")
    size = tensors = in_tensors = 0
    on_device = False
    parts: list[Any] = [batch]  # their types are told apart by hand, since `isinstance` and `==` can run the job's code
    for part in parts:
        kind = type(part)
        if issubclass(kind, torch.Tensor):
            with torch._C.DisableTorchFunction():
                if part.layout != torch.strided:
                    return None
                in_tensors += torch.Tensor.numel(part) * torch.Tensor.element_size(part)
                on_device = on_device or not torch.Tensor.is_cpu.__get__(part)
            tensors += 1
        elif kind is int or kind is float or kind is bool:
            size += NUMBER_BYTES
        elif kind is bytes or kind is str or kind is bytearray:
            size += len(part)
        elif numpy and issubclass(kind, (numpy.ndarray, numpy.generic)):
            size += part.nbytes
        elif part is not None and not _add_contents(part, parts):
            return None
    return size + in_tensors, tensors, 0 if on_device else in_tensors


def _add_contents(part: Any, parts: list[Any]) -> bool:
    container: Any = next((base for base in (list, tuple, dict, deque) if issubclass(type(part), base)), None)
    if container is None:
        try:
            container, part = dict, object.__getattribute__(part, "__dict__")
        except AttributeError:
            return False
    if not issubclass(type(part), container) or len(parts) + container.__len__(part) > MAX_OBJECTS:
        return False
    parts += dict.values(part) if container is dict else container.__iter__(part)
    return True
