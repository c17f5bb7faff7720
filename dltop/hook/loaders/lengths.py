"""Works out what `len()` would say of a sampler or a dataset, without calling it. It may be slow, or have effects."""

from __future__ import annotations

import dis
import functools
import math
import sys
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from dltop.hook.core.objects import MAX_NUMBER, attribute, number, of_class

MAX_DEPTH = 12
_CONTAINERS = (list, tuple, range, dict, str, bytes)
_BOOKKEEPING = frozenset(("RESUME", "NOP", "PRECALL", "PUSH_NULL", "NOT_TAKEN", "RETURN_VALUE"))
_SYNONYMS = {"LOAD_FAST_BORROW": "LOAD_FAST", "CALL_FUNCTION": "CALL", "LOAD_SMALL_INT": "LOAD_CONST"}
_SYNONYMS |= {"RETURN_CONST": "LOAD_CONST"}


def place_of(function: object) -> str:
    """Such as `torch:BatchSampler.__len__`."""
    if type(function) is not FunctionType:
        return ""
    return f"{str(function.__module__).partition('.')[0]}:{function.__qualname__}"


@functools.lru_cache(maxsize=128)
def _returned(code: CodeType) -> tuple[tuple[str, ...], bool] | int | None:
    """Recognises `return 5`, `return self.a.b`, `return len(self.a.b)` and `return self.a.shape[0]`.

    It gives the number, or else the attributes and whether it is their length that is returned.
    """
    steps = [
        (_SYNONYMS.get(each.opname, each.opname), "[]" if each.argrepr == "[]" else each.argval)
        for each in dis.get_instructions(code)
        if each.opname not in _BOOKKEEPING
    ]
    match steps:
        case [("LOAD_CONST", int(constant))]:
            return constant
        case [("LOAD_GLOBAL", "len"), ("LOAD_FAST", _), *chain, ("CALL", 1)]:
            sized = True
        case [
            ("LOAD_FAST", _),
            *chain,
            ("LOAD_ATTR", "shape"),
            ("LOAD_CONST", 0),
            ("BINARY_SUBSCR", _) | ("BINARY_OP", "[]"),
        ]:
            sized = True
        case [("LOAD_FAST", _), *chain]:
            sized = False
        case _:
            return None
    return (tuple(name for _, name in chain), sized) if all(step == "LOAD_ATTR" for step, _ in chain) else None


class Lengths:
    """`known` is a dataset whose length has been learnt in another way."""

    def __init__(self, known: tuple[object, int] | None = None) -> None:
        self._known, self._depth = known, 0

    def of(self, sized: object) -> int | None:
        if self._known and sized is self._known[0]:
            return self._known[1]
        if self._depth >= MAX_DEPTH:
            return None
        self._depth += 1
        length = self._of(sized)
        self._depth -= 1
        return length if type(length) is int and 0 <= length < MAX_NUMBER else None

    def _of(self, sized: Any) -> object:
        kind, torch, numpy = type(sized), sys.modules["torch"], sys.modules.get("numpy")
        method = of_class(sized, "__len__")
        if kind is range:
            return max(0, -((sized.start - sized.stop) // sized.step))  # `len` overflows on a huge one
        if any(method is vars(container)["__len__"] for container in _CONTAINERS):
            return len(sized)
        if kind is torch.Tensor:
            with torch._C.DisableTorchFunction():
                return sized.size(0) if sized.dim() and not sized.is_nested else None
        if numpy and (kind is numpy.ndarray or kind is numpy.memmap):
            return len(sized) if sized.ndim else None
        if formula := _FORMULAS.get(place_of(method)):
            return formula(self, sized)
        return self._result(method, sized)

    def _result(self, method: object, owner: object) -> object:
        plan = _returned(method.__code__) if type(method) is FunctionType else None
        if not isinstance(plan, tuple):
            return plan
        names, sized = plan
        for name in names:
            owner = attribute(owner, name)
        return self.of(owner) if sized else owner

    def batches(self, sampler: object) -> int | None:
        samples, size = self.of(attribute(sampler, "sampler")), number(sampler, "batch_size")
        if samples is None or not size:
            return None
        return samples // size if attribute(sampler, "drop_last") is True else -(-samples // size)

    def draws(self, sampler: object) -> int | None:
        if attribute(sampler, "_num_samples") is None:
            return self.of(attribute(sampler, "data_source"))
        return number(sampler, "_num_samples")

    def rows(self, dataset: object) -> int | None:
        tensors = attribute(dataset, "tensors")
        return self.of(tensors[0]) if (type(tensors) is tuple or type(tensors) is list) and tensors else None

    def joined(self, dataset: object) -> object:
        ends = attribute(dataset, "cumulative_sizes")
        return ends[-1] if type(ends) is list and ends else None

    def shard(self, sampler: object) -> int | None:
        whole, ranks = self.of(attribute(sampler, "batch_sampler")), number(sampler, "num_processes")
        if whole is None or not ranks or attribute(sampler, "split_batches") is True:
            return whole
        if attribute(sampler, "drop_last") is True:
            return whole // ranks
        if attribute(sampler, "even_batches") is True:
            return math.ceil(whole / ranks)
        return whole // ranks + ((number(sampler, "process_index") or 0) < whole % ranks)

    def skipping(self, sampler: object) -> int | None:
        whole, skipped = self.of(attribute(sampler, "batch_sampler")), number(sampler, "skip_batches")
        return None if whole is None or skipped is None else whole - skipped


# The libraries' own `__len__` methods that do more than return an attribute or its length.
_FORMULAS: dict[str, Callable[[Lengths, object], object]] = {
    "torch:BatchSampler.__len__": Lengths.batches,
    "torch:RandomSampler.__len__": Lengths.draws,
    "torchdata:RandomSampler.__len__": Lengths.draws,
    "torch:TensorDataset.__len__": Lengths.rows,
    "torch:ConcatDataset.__len__": Lengths.joined,
    "accelerate:BatchSamplerShard.__len__": Lengths.shard,
    "accelerate:SkipBatchSampler.__len__": Lengths.skipping,
}
