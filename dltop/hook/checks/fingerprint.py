"""A hash of a bounded sample of a batch. Arrays are read from memory, since a torch operation could be intercepted."""

from __future__ import annotations

import ctypes
import hashlib
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from dltop.hook.checks.holdings import fields_of, module_of

CHUNKS, CHUNK_BYTES = 24, 192
MOST_PARTS, MOST_FIELDS, ITEMS_SAMPLED = 256, 32, 8
# Chunks that lay evenly apart would all fall on the same corner of each image.
GOLDEN = (math.sqrt(5) - 1) / 2


class Fingerprint(NamedTuple):
    digest: bytes
    varied: bool  # some part's first and last rows differ, so the samples are not all one
    only_numbers: bool = False  # a row of integers, which may be indices into data that each rank holds


class Array(NamedTuple):
    address: int
    shape: Sequence[int]
    strides: Sequence[int]  # in bytes
    item_bytes: int
    is_integer: bool = False

    def sample(self) -> bytes:
        """All of a small array. Of a large one, a few runs of bytes that lie side by side."""
        axes = sorted((stride, size) for stride, size in zip(self.strides, self.shape, strict=True) if size > 1)
        run, total = self.item_bytes, self.item_bytes * math.prod(self.shape)
        while axes and axes[0][0] == run:
            run *= axes.pop(0)[1]
        if not total or (not axes and total <= CHUNKS * CHUNK_BYTES):
            return ctypes.string_at(self.address, total) if total else b""
        chunks = []
        for number in range(CHUNKS):
            outer, start = divmod(int((number * GOLDEN) % 1 * total), run)
            start = offset = max(0, min(start, run - CHUNK_BYTES))
            for stride, size in axes:
                outer, index = divmod(outer, size)
                offset += index * stride
            chunks.append(ctypes.string_at(self.address + offset, min(CHUNK_BYTES, run - start)))
        return b"".join(chunks)

    @property
    def is_large(self) -> bool:
        return self.item_bytes * math.prod(self.shape) > CHUNKS * CHUNK_BYTES

    def rows_differ(self) -> bool:
        if not self.shape or self.shape[0] < 2:
            return False
        first = Array(self.address, self.shape[1:], self.strides[1:], self.item_bytes)
        return first.sample() != first._replace(address=self.address + (self.shape[0] - 1) * self.strides[0]).sample()


def of_tensor(tensor: Any) -> Array | None:
    """None unless its numbers lie in this process's ordinary memory."""
    torch = sys.modules["torch"]
    kind = torch.Tensor
    with torch._C.DisableTorchFunction():
        plain = type(tensor).__torch_dispatch__ is kind.__torch_dispatch__ and kind.is_cpu.__get__(tensor)
        if not plain or kind.layout.__get__(tensor) != torch.strided or kind.is_nested.__get__(tensor):
            return None
        try:
            size, shape = kind.element_size(tensor), tuple(kind.size(tensor))
            strides, address = [stride * size for stride in kind.stride(tensor)], kind.data_ptr(tensor)
            is_integer = not kind.is_floating_point(tensor)
            room = kind.untyped_storage(tensor).nbytes() - kind.storage_offset(tensor) * size
        except RuntimeError:  # as inside `vmap`, it has no storage of its own
            return None
    reach = size + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    return Array(address, shape, strides, size, is_integer) if 0 in shape or (address and reach <= room) else None


def _of_ndarray(array: Any) -> Array | None:
    kind = sys.modules["numpy"].ndarray
    dtype, address = kind.dtype.__get__(array), kind.__array_interface__.__get__(array)["data"][0]
    return (
        None
        if dtype.hasobject
        else Array(address, kind.shape.__get__(array), kind.strides.__get__(array), dtype.itemsize, dtype.kind in "iu")
    )


def _spread(container: Any, items: Any) -> list[Any]:
    length = container.__len__(items)
    if length <= ITEMS_SAMPLED or (length <= MOST_FIELDS and len({id(type(x)) for x in container.__iter__(items)}) > 1):
        return [length, *container.__iter__(items)]
    return [
        length,
        *(container.__getitem__(items, n * (length - 1) // (ITEMS_SAMPLED - 1)) for n in range(ITEMS_SAMPLED)),
    ]


def of(batch: object) -> Fingerprint | None:
    """None if any part cannot be read: two batches may have the same labels and other images."""
    torch, numpy = sys.modules["torch"], sys.modules.get("numpy")
    hashed, varied, only_numbers = hashlib.blake2b(digest_size=8), False, True
    telling: list[bool] = []  # for each large array, whether its sample has anything but zeros
    parts: list[Any] = [batch]
    for part in parts:
        kind = type(part)
        if len(parts) > MOST_PARTS * ITEMS_SAMPLED:
            return None
        if issubclass(kind, torch.Tensor) or (numpy and issubclass(kind, numpy.ndarray)):
            if (array := of_tensor(part) if issubclass(kind, torch.Tensor) else _of_ndarray(part)) is None:
                return None
            hashed.update(repr(array.shape).encode() + (sample := array.sample()))
            telling += [bool(sample.strip(b"\0"))] * array.is_large
            only_numbers = only_numbers and array.is_integer and len(array.shape) < 2
            varied = varied or array.rows_differ()
        elif kind is str or kind is bytes:
            cut = part[:CHUNK_BYTES] + part[:: 1 + len(part) // CHUNK_BYTES] + part[-CHUNK_BYTES:]
            hashed.update(ascii((len(part), cut)).encode())
            only_numbers = False
        elif module_of(part).partition(".")[0] in ("pathlib", "datetime"):
            hashed.update(ascii(str(part)).encode())
            only_numbers = False
        elif part is None or any(kind is plain for plain in (bool, int, float, torch.dtype, torch.device)):
            hashed.update((hex(part) if kind is int else repr(part)).encode())
        elif numpy and issubclass(kind, numpy.generic) and module_of(part) == "numpy":
            hashed.update(part.tobytes()[:CHUNK_BYTES])
        elif container := next((base for base in (list, tuple) if issubclass(kind, base)), None):
            parts += (items := _spread(container, part))
            varied = varied or len({item for item in items if type(item) is str}) > 1
        else:
            fields = part if issubclass(kind, dict) else fields_of(part)
            if fields is None or not (issubclass(kind, dict) or fields) or dict.__len__(fields) > MOST_FIELDS:
                return None
            # Hugging Face keeps its tokenizer's own objects beside the tensors that were made from them.
            parts += (value for name, value in dict.items(fields) if type(name) is not str or name != "_encodings")
    # Sparse data may differ only between the places that were read.
    return Fingerprint(hashed.digest(), varied, only_numbers) if any(telling) or not telling else None
