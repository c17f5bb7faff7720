"""`dltop.watch`: records any iterable from behind a proxy."""

from __future__ import annotations

import functools
import queue as queues
import sys
import threading
import weakref
from time import monotonic_ns
from typing import Any

from dltop.hook import frames, guard, loaders, run
from dltop.hook.guard import contained, hide_own_frame
from dltop.hook.loaders import UNRECORDED
from dltop.hook.loop_tap import LoopTap
from dltop.hook.slots import Slot
from dltop.record import layout
from dltop.record.codec import encode
from dltop.record.documents import Producer, Producers, Settings
from dltop.record.layout import LOADER

MAX_PRODUCERS = 48


class _Puts:
    """Stands in for a queue's `_put` to learn which threads feed it. It runs under the queue's lock."""

    def __init__(self, queue: queues.Queue[Any]) -> None:
        self._queue = weakref.ref(queue)
        self._put = type(queue)._put
        self.by_thread: dict[int, tuple[int, int]] = {}  # puts, and the time of the last

    def __call__(self, item: Any) -> None:
        self._put(self._queue(), item)  # type: ignore[arg-type]
        thread = threading.get_ident()
        self.by_thread[thread] = self.by_thread.get(thread, (0, 0))[0] + 1, monotonic_ns()


class QueueTap(LoopTap):
    def __init__(self, current: run.Run, slot: Slot, queue: queues.Queue[Any]) -> None:
        super().__init__(current, slot)
        self._queue = weakref.ref(queue)
        if type(vars(queue).get("_put")) is not _Puts:
            vars(queue)["_put"] = _Puts(queue)
        self._puts: _Puts = vars(queue)["_put"]

    def path(self, iterator: Any, now: int) -> tuple[int, int, int, int]:
        self._note_fill()
        return super().path(iterator, now)

    def tend(self) -> None:
        self._note_fill()
        alive = {thread.ident: thread for thread in threading.enumerate()}
        producers = []
        for ident, (puts, put_at) in self._puts.by_thread.copy().items():
            if thread := alive.get(ident):
                producers.append(Producer(thread.native_id or 0, thread.name[:40], puts, put_at))
            else:
                self._puts.by_thread.pop(ident, None)
        self.region.write(layout.PRODUCERS, encode(Producers(tuple(sorted(producers)[:MAX_PRODUCERS]))))

    def _note_fill(self) -> None:
        if (queue := self._queue()) is not None:
            self.words[LOADER.queue_size] = queue._qsize()  # `qsize` would take the queue's lock


class _Watch:
    """What the proxies of one watched source share."""

    def __init__(self, source: Any, name: str | None, queue: Any) -> None:
        self._kind = type(source).__name__[: loaders.MAX_NAME]
        self._name = str(name)[: loaders.MAX_NAME] if name else self._kind
        self._queue = queue

    @property
    def switch(self) -> guard.Switch:
        return guard.process

    @contained
    def open(self) -> LoopTap | None:
        queue = self._queue if isinstance(self._queue, queues.Queue) else None
        if queue is not self._queue:
            guard.warn_once(f"queue= takes a queue.Queue, not a {type(self._queue).__name__}; ignoring it")
        capacity = None if queue is None else max(0, int(queue.maxsize))
        settings = Settings(self._name, "watched", self._kind, frames.caller_site(), queue_capacity=capacity)
        with run.lock:
            current = run.current()
            slot = current and current.slots.claim(None, settings, (settings._replace(site=None),))
            if not current or not slot:
                return None
            tap = LoopTap(current, slot) if queue is None else QueueTap(current, slot, queue)
            tap.open_epoch()
            return tap


class _Proxy:
    __slots__ = ("__weakref__", "_dltop_source", "_dltop_tap", "_dltop_watch")
    _dltop_source: Any
    _dltop_watch: _Watch
    _dltop_tap: Any

    def __init__(self, source: Any, watch: _Watch, tap: Any = None) -> None:
        for name, value in (("source", source), ("watch", watch), ("tap", tap)):
            object.__setattr__(self, f"_dltop_{name}", value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._dltop_source)  # so that `isinstance` still holds

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dltop_source, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dltop_source, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._dltop_source, name)

    def __eq__(self, other: object) -> Any:
        return other is self or self._dltop_source == other

    def __hash__(self) -> int:
        return hash(self._dltop_source)

    def __repr__(self) -> str:
        return repr(self._dltop_source)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return next, (iter([self._dltop_source]),)  # a copy is the plain source

    def __iter__(self) -> Any:
        source, watch = self._dltop_source, self._dltop_watch
        iterator = None
        if self._dltop_tap is not None and self._dltop_tap.mid_epoch() and (iterator := iter(source)) is source:
            return self  # islice and enumerate ask a running iterator for itself
        tap = watch.open() or UNRECORDED
        try:
            iterator = iter(source) if iterator is None else iterator
        except BaseException as error:
            hide_own_frame(error)
            tap.raised(None, error, True)
            raise
        tap.opened(None)
        if iterator is source:
            object.__setattr__(self, "_dltop_tap", tap)
            return self
        kind: type = type(iterator)
        return _proxy_class(kind)(iterator, watch, tap)


def _next(self: _Proxy) -> Any:
    tap = self._dltop_tap
    if tap is None:
        tap = self._dltop_watch.open() or UNRECORDED
        tap.opened(None)
        object.__setattr__(self, "_dltop_tap", tap)
    tap.asked()
    try:
        item = next(self._dltop_source)
    except BaseException as error:
        hide_own_frame(error)
        tap.raised(None, error, False)
        raise
    tap.got(None)
    return item


def _forward(name: str) -> Any:
    def method(self: _Proxy, *args: Any, **kwargs: Any) -> Any:
        result = getattr(self._dltop_source, name)(*args, **kwargs)
        return self if result is self._dltop_source else result

    return method


@functools.lru_cache(maxsize=64)
def _proxy_class(kind: type) -> type[_Proxy]:
    """Python looks special methods up on the class, so the proxy's has just those of the source's."""
    names = "len bool getitem setitem delitem contains reversed enter exit call str add"
    special = [f"__{name}__" for name in names.split()]
    methods = {name: _forward(name) for name in special if any(name in vars(base) for base in kind.__mro__)}
    if hasattr(kind, "__next__"):
        methods["__next__"] = _next
    return type(f"Watched{kind.__name__}", (_Proxy,), {"__slots__": (), **methods})


def watched(source: Any, name: str | None, queue: Any) -> Any:
    data = sys.modules.get("torch.utils.data")
    if data and isinstance(source, data.DataLoader):
        if name:
            loaders.name_loader(source, str(name))
        return source
    return _proxy_class(type(source))(source, _Watch(source, name, queue))  # type: ignore[arg-type]
