"""Times how long the GPU sat idle during each wait, with a pair of CUDA events on its default stream.

An event is stamped when the stream reaches it, so work queued before the wait shrinks the gap. That is the GPU's
idleness only if the job uses one stream of one device, and queues nothing during the wait. torch's allocator shows
whether that is so, because nearly every operator allocates its output. If it is not, the loader reports no gaps.

Nothing here synchronises, creates a context, or touches CUDA while this thread captures a graph.
"""

from __future__ import annotations

import sys
from collections import defaultdict, deque
from collections.abc import Callable
from time import monotonic_ns, thread_time_ns
from typing import NamedTuple, Protocol

from dltop.debug_log import log
from dltop.hook.core import containment
from dltop.record.format2 import LOADER
from dltop.record.writer import Region

MAX_PENDING = 256
SMALLEST_GAP_NS = 50_000
DEFAULT_STREAM = 0
# Reading the allocator's counters builds dozens of dicts, so after the first waits only some are checked.
FIRST_CHECKS, CHECK_EVERY_NS = 8, 50_000_000
# The third check is the first with a step behind it: the others are at `iter()` and at the first `next()`.
CHECKS_TO_SEE_A_STEP = 3
# Listing the allocator's segments takes longer the more tensors there are, so rest this many times as long.
LISTING_REST = 500


class Stream(Protocol):
    cuda_stream: int


class Event(Protocol):
    def record(self, stream: Stream) -> None: ...
    def query(self) -> bool: ...
    def elapsed_time(self, later: Event) -> float: ...


class CannotTell(Exception):
    """The default stream's gaps would not be the GPU's. The message says why."""


class Totals(NamedTuple):
    """What the allocator has done on one device since the start."""

    allocations: int = 0
    reserved_bytes: int = 0


def cuda_in_use() -> bool:
    cuda = sys.modules.get("torch.cuda")
    return cuda is not None and cuda.is_initialized()


class Layout:
    """Learns from torch's allocator where the job computes. It only reads figures that are kept on the host."""

    def __init__(self) -> None:
        self._torch = sys.modules["torch"]
        self.device: int | None = None  # the training device, which need not be the current one
        self._totals: dict[int, Totals] = {}
        self._checks = self._check_due = 0
        self._listed_bytes = self._listing_due = 0
        self._checking = False

    def devices_in_use(self) -> list[int]:
        core = self._torch._C
        return [device for device in range(core._cuda_getDeviceCount()) if core._cuda_hasPrimaryContext(device)]

    def before_wait(self) -> None:
        now = monotonic_ns()
        self._checking = self._checks < FIRST_CHECKS or now >= self._check_due
        if not self._checking:
            return
        # The clock's low digits vary the interval, so that the checks cannot fall into step with the loop.
        self._check_due = now + now % (2 * CHECK_EVERY_NS)
        self._checks += 1
        active = self._newly_active()
        if self._checks > 1:  # the first totals include all that the job did to set itself up
            self._find_device(active)
        if self.device is not None and now >= self._listing_due:
            self._check_streams(self._totals.get(self.device, Totals()).reserved_bytes)

    def after_wait(self) -> None:
        if self._checking and self._newly_active():
            raise CannotTell("GPU work is queued during the wait")

    def _newly_active(self) -> list[int]:
        """The devices that have allocated since the last call."""
        cuda, before = self._torch.cuda, self._totals
        if cuda.get_allocator_backend() != "native":
            raise CannotTell("this allocator does not count its allocations")
        self._totals = {}
        for device in self.devices_in_use():
            stats = cuda.memory_stats_as_nested_dict(device)
            self._totals[device] = Totals(*(stats[key]["all"]["allocated"] for key in ("allocation", "reserved_bytes")))
        return [d for d, totals in self._totals.items() if totals.allocations > before.get(d, Totals()).allocations]

    def _find_device(self, active: list[int]) -> None:
        devices = set(active) if self.device is None else {*active, self.device}
        if len(devices) > 1:
            raise CannotTell("the job computes on several devices")
        if not devices and len(self._totals) == 1 and self._checks >= CHECKS_TO_SEE_A_STEP:
            devices = set(self._totals)  # a step that only replays a graph allocates nothing
        self.device = next(iter(devices), None)

    def _check_streams(self, reserved_bytes: int) -> None:
        """Each segment belongs to one stream, so a stream's first allocation always reserves more memory."""
        if reserved_bytes == self._listed_bytes:
            return
        if getattr(self._torch._C, "_cuda_isHistoryEnabled", bool)():  # older versions of torch cannot say
            raise CannotTell("the job records its memory history, which a listing of segments would add to")
        began = thread_time_ns()
        streams = {each["stream"] for each in self._torch.cuda.memory_snapshot() if each["device"] == self.device}
        self._listed_bytes = reserved_bytes
        self._listing_due = monotonic_ns() + LISTING_REST * (thread_time_ns() - began)
        if streams - {DEFAULT_STREAM}:
            raise CannotTell("the job uses a side stream")


# By device, since an event belongs to one. All loaders share them.
_spare_events: dict[int, list[Event]] = defaultdict(list)


def _new_event() -> Event:
    """An event that is never destroyed, even at exit: after a CUDA error, its destructor can abort the process."""
    import ctypes  # torch has loaded it, but a job without torch need not pay for it

    event: Event = sys.modules["torch"].cuda.Event(enable_timing=True)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(event))
    return event


class GapTimer:
    def __init__(self, region: Region, tell_device: Callable[[str, str | None], None]) -> None:
        self._region, self._tell_device = region, tell_device
        self._device_told = self._given_up = False
        self._cuda = sys.modules["torch"].cuda
        self._layout = Layout()
        self._spare: list[Event] = []
        self._pending: deque[tuple[Event, Event, int, int]] = deque()
        self._waiting = False
        self._open: tuple[Stream, Event] | None = None

    def __del__(self) -> None:
        for first, last, _, _ in self._pending:
            self._spare += first, last

    def start(self) -> None:
        if not self._given_up:
            try:
                self._start()
            except Exception as error:
                self._give_up(error)

    def stop(self, ended: int, span_ns: int) -> None:
        """Close the pair. `span_ns` is the wall time since the previous wait ended."""
        if self._waiting:
            try:
                self._stop(ended, span_ns)
            except Exception as error:
                self._give_up(error)

    def _start(self) -> None:
        self._waiting = False
        if self._open:  # the last wait has not ended, as when two threads share an iterator
            self._spare.append(self._open[1])
            self._open = None
        if self._cuda.is_current_stream_capturing():
            return
        self._layout.before_wait()
        self._waiting, device = True, self._layout.device
        if device is None:
            return
        if not self._device_told:
            self._name(device)
            self._spare = _spare_events[device]
        stream = self._cuda.current_stream(device)
        if stream.cuda_stream != DEFAULT_STREAM:
            raise CannotTell("the loader is iterated on a side stream")
        self._resolve()
        if len(self._pending) < MAX_PENDING:
            self._open = stream, self._record(stream)

    def _stop(self, ended: int, span_ns: int) -> None:
        self._waiting = False
        if self._cuda.is_current_stream_capturing():  # a watched generator can yield from inside a capture
            return
        if self._open:
            (stream, first), self._open = self._open, None
            self._pending.append((first, self._record(stream), ended, span_ns))
        self._layout.after_wait()

    def _give_up(self, error: Exception) -> None:
        """Withdraw this loader's gaps for good, and leave the rest of the hook recording.

        The error may be that of one of the job's kernels. CUDA repeats such an error at every later call, so the job
        still gets it at its own.
        """
        if containment.raised_by_signal_handler(error.__traceback__):
            raise error
        self._given_up, self._waiting = True, False
        words = self._region.words
        words[LOADER.gpu_span_ns] = words[LOADER.gpu_idle_ns] = words[LOADER.gpu_longest_ns] = 0
        log(f"hook: GPU gaps are not timed ({type(error).__name__}: {error})")
        if isinstance(error, CannotTell) and not self._device_told:
            device = self._layout.device
            devices = self._layout.devices_in_use() if device is None else [device]
            if len(devices) == 1:
                self._name(devices[0])

    def _name(self, device: int) -> None:
        self._device_told, properties = True, self._cuda.get_device_properties(device)
        uuid = getattr(properties, "uuid", None)
        self._tell_device(str(properties.name), str(uuid) if uuid else None)

    def _record(self, stream: Stream) -> Event:
        event = self._spare.pop() if self._spare else _new_event()
        event.record(stream)
        return event

    def _resolve(self) -> None:
        words = self._region.words
        while self._pending and self._pending[0][1].query():
            first, last, ended, span_ns = self._pending.popleft()
            idle_ns = max(0, int(first.elapsed_time(last) * 1e6))
            self._spare += first, last
            words[LOADER.gpu_idle_ns] += idle_ns
            words[LOADER.gpu_span_ns] += span_ns
            words[LOADER.gpu_longest_ns] = max(words[LOADER.gpu_longest_ns], idle_ns)
            if idle_ns >= SMALLEST_GAP_NS:
                self._region.append("gaps", ended, idle_ns)
