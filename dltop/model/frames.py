"""Reads meaning from a stack: whose code a frame is, and what the thread is doing."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from dltop.model.snapshot import Frame
from dltop.probes.pyspy import SpyFrame

AnyFrame = TypeVar("AnyFrame", Frame, SpyFrame)
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_STANDARD = re.compile(r"/lib(64)?/python3\.\d+t?/|^<")
_MACHINERY = re.compile(r"/torch(data)?/|/dltop/(hook|record|tune)/")
_LOADER = re.compile(r"/torch/utils/data/|/torchdata/stateful_dataloader/")
_COLLECTIVE = re.compile(r"/torch/(distributed/(?!elastic|run\.py|launch)|nn/parallel/|autograd/)")
_DISPATCH = re.compile(r"Compose\.|Sequential\.|^<")


def from_saved(frames: Iterable[tuple[str, int, str]]) -> tuple[Frame, ...]:
    return tuple(Frame(*frame) for frame in frames)


def from_spy(frames: Sequence[SpyFrame]) -> tuple[Frame, ...]:
    return tuple(Frame(*frame[:3]) for frame in live_part(frames) if "/dltop/hook/" not in frame.file)


def live_part(frames: Sequence[AnyFrame]) -> Sequence[AnyFrame]:
    """A forked worker still carries its parent's frames beneath its loop."""
    for depth, frame in enumerate(frames):
        if frame.function == "_worker_loop":
            return frames[: depth + 1]
    return frames


def is_users(frame: Frame) -> bool:
    file = frame.file
    if not frame.line or file.endswith((".so", ".c", ".cpp", ".h")) or ".so." in file:
        return False
    if file in ("<string>", "<stdin>") or file.startswith("<ipython"):
        return frame.function != "__create_fn__"
    return not (_INSTALLED.search(file) or _STANDARD.search(file) or _MACHINERY.search(file))


def users_frame(frames: Sequence[Frame]) -> Frame | None:
    """The innermost frame of the user's code or, if all is installed, of a package other than torch."""
    packaged = (f for f in frames if _INSTALLED.search(f.file) and not _MACHINERY.search(f.file))
    return next(filter(is_users, frames), None) or next(packaged, None)


def library_call(frames: Sequence[Frame], caller: Frame) -> str | None:
    """The function that `caller` hands its work to, past wrappers such as Compose and Module."""
    for frame in reversed(frames[: frames.index(caller)]):
        if not _DISPATCH.search(frame.function) and "/torch/nn/modules/module.py" not in frame.file:
            return frame.function
    return None


def in_collective(frames: Sequence[Frame]) -> bool:
    """Whether the thread is inside torch.distributed, DDP or a backward pass, all of which wait for peers."""
    for frame in frames:
        if _COLLECTIVE.search(frame.file):
            return True
        if is_users(frame):
            break
    return False


def _name(frame: Frame | SpyFrame) -> str:
    return frame.function.rpartition(".")[2]


def in_loader(frames: Sequence[Frame | SpyFrame]) -> bool:
    return any(
        (_LOADER.search(f.file) and _name(f) in ("__next__", "__iter__", "fetch"))
        or (f.file.endswith("/dltop/hook/proxy.py") and _name(f) == "_next")
        for f in frames
    )


def is_worker(frames: Sequence[Frame | SpyFrame]) -> bool:
    return any(frame.function == "_worker_loop" for frame in frames)


class Doing(NamedTuple):
    phase: str
    worker: int | None = None
    task: int | None = None
    sample: int | None = None


def doing(stack: Sequence[SpyFrame]) -> Doing:
    """What a worker, or a training thread, is doing, from its stack alone."""
    frames = live_part(stack)
    loop = dict(frames[-1].numbers) if is_worker(frames) else {}
    worker, task = loop.get("worker_id"), loop.get("idx")
    fetcher = [depth for depth, frame in enumerate(frames) if frame.file.endswith("/data/_utils/fetch.py")]
    if not fetcher or _name(frames[fetcher[-1]]) != "fetch":
        if not is_worker(frames):
            return Doing("waiting" if in_loader(frames) else "outside")
        called = [frame for frame in frames[:-1] if "/dltop/hook/" not in frame.file]
        idle = not called or "/multiprocessing/" in called[-1].file or _name(called[-1]) == "is_alive"
        return Doing("idle" if idle else "starting", worker)
    inner = frames[: fetcher[0]][::-1]
    if inner and "/data/_utils/collate.py" in inner[0].file:
        return Doing("collating", worker, task)
    numbers = dict(frames[fetcher[0]].numbers)
    sample = numbers.get("idx", numbers.get("possibly_batched_index"))  # the second is a number if nothing is batched
    if inner and inner[0].file.endswith("/torch/utils/data/dataset.py"):  # a Subset: look past it
        sample = next((dict(f.numbers).get("index") for f in inner if not _LOADER.search(f.file)), None)
    return Doing("fetching", worker, task, sample)
