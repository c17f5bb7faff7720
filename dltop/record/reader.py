"""Reads a run file while it is written. It never maps the file, so truncation cannot crash it."""

from __future__ import annotations

import os
import stat
import struct
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

from dltop.errors import DltopError
from dltop.record import layout
from dltop.record.codec import ShapeError, decode
from dltop.record.documents import About, Incident, Producers, SavedStacks, Settings
from dltop.record.layout import (
    Batch,
    Epoch,
    Fetch,
    FetchWords,
    Footprint,
    Gap,
    HeaderWords,
    LoaderWords,
    Note,
    Ring,
    Send,
    Tick,
)
from dltop.record.notes import unpack_note

T = TypeVar("T")
Read = Callable[[int, int], bytes]  # offset and size; short reads are padded with zeros
_HISTOGRAM = struct.Struct(f"{layout.BUCKETS}q")


class RunFileError(DltopError):
    pass


class OtherFormatError(RunFileError):
    """Unlike a file that is still being created, this one will never become readable."""


def _words(kind: Any, raw: bytes) -> Any:
    return kind._make(struct.unpack_from(f"{len(kind._fields)}q", raw))


def _maker(kind: type[T]) -> Callable[[Any], T]:
    """`kind._make` without its Python frame, which would be most of the cost of reading an entry."""
    return partial(tuple.__new__, kind)  # type: ignore[type-var]


class NoteReader(Generic[T]):
    """Keeps the last intact version of a note, and decodes only when it changes."""

    def __init__(self, note: Note, kind: type[T]) -> None:
        self._note, self._kind = note, kind
        self._raw = b""
        self.value: T | None = None

    def update(self, lane: bytes) -> None:
        start = self._note.offset
        length = int.from_bytes(lane[start : start + 4], "little")
        raw = lane[start : min(start + 4 + length, self._note.end)]
        if raw != self._raw:
            self._raw = raw
            if (content := unpack_note(raw)) is not None:
                try:
                    self.value = decode(self._kind, content)
                except ShapeError:
                    self.value = None


class RingReader(Generic[T]):
    """Follows a ring, reading each entry once."""

    def __init__(self, ring: Ring, make: Callable[[Any], T]) -> None:
        self._ring, self._make = ring, make
        self._next: int | None = None
        self.entries: deque[T] = deque(maxlen=ring.capacity)
        self.fresh: list[T] = []
        self.skipped = 0  # overwritten before they were read, or torn

    def update(self, read: Read, head: int) -> None:
        offset, capacity, entry = self._ring
        self.fresh = []
        if head == self._next or head < 0:
            return
        # The oldest slot is the one that the writer fills next.
        first = max(0, head - capacity + 1)
        if self._next is not None and self._next <= head:
            self.skipped += max(0, first - self._next)
            first = max(first, self._next)
        start, count = first % capacity, head - first
        before_wrap = min(count, capacity - start)
        raw = read(offset + start * entry.size, before_wrap * entry.size)
        if count > before_wrap:
            raw += read(offset, (count - before_wrap) * entry.size)
        self.fresh = [
            self._make(fields[1:-1])
            for number, fields in enumerate(entry.iter_unpack(raw), first + 1)
            if fields[0] == number == fields[-1]
        ]
        self.skipped += count - len(self.fresh)
        self.entries.extend(self.fresh)
        self._next = head


class _Lane:
    def __init__(self, read: Read, offset: int) -> None:
        self._read: Read = lambda start, size: read(offset + start, size)
        self._raw = b""

    @property
    def histogram(self) -> tuple[int, ...]:
        return _HISTOGRAM.unpack_from(self._raw, layout.HISTOGRAM_WORD * 8)


class LoaderLane(_Lane):
    words: LoaderWords

    def __init__(self, read: Read, offset: int) -> None:
        super().__init__(read, offset)
        self.settings = NoteReader(layout.SETTINGS, Settings)
        self.incident = NoteReader(layout.INCIDENT, Incident)
        self.producers = NoteReader(layout.PRODUCERS, Producers)
        self.batches = RingReader(layout.BATCHES, _maker(Batch))
        self.ticks = RingReader(layout.TICKS, Tick._make)
        self.epochs = RingReader(layout.EPOCHS, Epoch._make)
        self.gaps = RingReader(layout.GAPS, Gap._make)

    def update(self) -> None:
        self._raw = self._read(0, layout.BATCHES.offset)
        self.words = words = _words(LoaderWords, self._raw)
        self.settings.update(self._raw)
        self.incident.update(self._raw)
        self.producers.update(self._raw)
        self.batches.update(self._read, words.batches)
        self.ticks.update(self._read, words.ticks)
        self.epochs.update(self._read, words.epochs)
        self.gaps.update(self._read, words.gaps)


class FetchLane(_Lane):
    words: FetchWords

    def __init__(self, read: Read, offset: int, kind: int) -> None:
        super().__init__(read, offset)
        self.failure = NoteReader(layout.FAILURE, Incident)
        self.stacks = NoteReader(layout.WORKER_STACKS, SavedStacks)
        self.fetches = RingReader(layout.FETCHES[kind], _maker(Fetch))
        self.sends = RingReader(layout.SENDS, _maker(Send))
        self.footprints = RingReader(layout.FOOTPRINTS, Footprint._make)

    def update_state(self) -> None:
        self._raw = self._read(0, layout.FOOTPRINTS.offset)
        self.words = _words(FetchWords, self._raw)
        self.failure.update(self._raw)
        self.stacks.update(self._raw)

    def update(self) -> None:
        self.update_state()
        self.fetches.update(self._read, self.words.fetches)
        self.sends.update(self._read, self.words.sends)
        self.footprints.update(self._read, self.words.footprints)

    @property
    def slowest(self) -> list[tuple[int, int]]:
        """The duration and index of the run's slowest samples."""
        flat = struct.unpack_from(f"{2 * layout.SLOWEST_KEPT}q", self._raw, layout.SLOWEST_WORD * 8)
        return [pair for pair in zip(flat[::2], flat[1::2], strict=True) if pair[0] > 0]

    @property
    def progress_at(self) -> int:
        """When it last changed phase or began a timed sample."""
        return max(self.words.state >> layout.PHASE_BITS, self.words.sample_began)

    def sample(self) -> tuple[int | None, str | None]:
        return sample_in_flight(self._raw)

    def current_stacks(self) -> SavedStacks | None:
        """The saved stacks, if they belong to what it is doing now."""
        saved = self.stacks.value
        return saved if saved and saved.at >= self.progress_at else None


def sample_in_flight(lane: bytes | memoryview) -> tuple[int | None, str | None]:
    """The index of the sample being fetched or, where it has none, a description."""
    words: FetchWords = _words(FetchWords, bytes(lane[: layout.HISTOGRAM_WORD * 8]))
    if words.state & layout.PHASE_MASK != layout.FETCHING or words.sample == layout.UNKNOWN:
        return None, None
    if words.sample_kind == layout.SAMPLE_INDEX:
        return words.sample, None
    if words.sample_kind == layout.SAMPLE_ORDINAL:
        return None, f"item {words.sample}"
    if words.sample_kind == layout.SAMPLE_KEY:
        key = bytes(lane[layout.KEY_OFFSET : layout.KEY_OFFSET + layout.KEY_BYTES])
        return None, key.rstrip(b"\0").decode(errors="replace")
    shown = max(0, min(words.batch_length, layout.INDICES_KEPT))
    indices = struct.unpack_from(f"{shown}q", lane, layout.INDICES_WORD * 8)
    return None, f"[{', '.join(map(str, indices))}{', ...' if words.batch_length > shown else ''}]"


class RunReader:
    """An open run file. `update` brings the header and every lane up to date."""

    words: HeaderWords

    def __init__(self, path: str) -> None:
        self.path = path
        try:
            # Opening a FIFO or a device could block or disturb it.
            if not stat.S_ISREG(os.stat(path).st_mode):
                raise RunFileError(f"{path} is not a dltop run file")
            self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise RunFileError(f"cannot read {path}: {error.strerror}") from None
        self.inode = os.fstat(self._file.fileno()).st_ino
        self.about = NoteReader(layout.ABOUT, About)
        self.ending = NoteReader(layout.ENDING, Incident)
        self.stacks = NoteReader(layout.MAIN_STACKS, SavedStacks)
        self.loaders: list[LoaderLane] = []
        self.fetchers: list[FetchLane] = []
        self.damaged = False
        self._lanes: dict[tuple[int, int, int], LoaderLane | FetchLane] = {}
        try:
            self._check_header()
        except RunFileError:
            self.close()
            raise
        self.update_header()

    def close(self) -> None:
        self._file.close()

    def update(self) -> None:
        if os.fstat(self._file.fileno()).st_size >= layout.HEADER_BYTES:
            self.update_header()
        size = os.fstat(self._file.fileno()).st_size  # after the header, which a growing file updates last
        lanes = {key: self._lanes.get(key) or self._new_lane(*key[:2]) for key in self._walk(size)}
        self._lanes = lanes
        self.loaders = [lane for lane in lanes.values() if isinstance(lane, LoaderLane)]
        self.fetchers = [lane for lane in lanes.values() if isinstance(lane, FetchLane)]
        # Loaders first, so that every batch seen there has its fetch in a lane read later.
        for loader in self.loaders:
            loader.update()
        for fetcher in self.fetchers:
            fetcher.update()

    def _read(self, offset: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, offset).ljust(size, b"\0")

    def _check_header(self) -> None:
        words = _words(HeaderWords, self._read(0, layout.ABOUT.offset))
        if words.magic != layout.MAGIC:
            raise RunFileError(f"{self.path} is not a dltop run file")
        if words.version != layout.VERSION:
            raise OtherFormatError(
                f"{self.path} has format {words.version} and this dltop reads {layout.VERSION}: upgrade dltop"
            )
        if os.fstat(self._file.fileno()).st_size < layout.HEADER_BYTES:
            raise RunFileError(f"{self.path} is cut off inside its header")

    def update_header(self) -> None:
        raw = self._read(0, layout.HEADER_BYTES)
        self.words = _words(HeaderWords, raw)
        self.about.update(raw)
        self.ending.update(raw)
        self.stacks.update(raw)

    def _walk(self, size: int) -> list[tuple[int, int, int]]:
        """The offset, kind and serial of each whole lane, up to the first damage."""
        left = {
            layout.LOADER_LANE: layout.MAX_LOADERS,
            layout.INLINE_LANE: layout.MAX_LOADERS,
            layout.WORKER_LANE: layout.MAX_WORKERS,
        }
        keys, offset = [], layout.HEADER_BYTES
        while offset < self.words.size:
            kind, serial = struct.unpack("2q", self._read(offset, 16))
            if not left.get(kind) or offset + layout.LANE_BYTES[kind] > size:
                break
            left[kind] -= 1
            keys.append((offset, kind, serial))
            offset += layout.LANE_BYTES[kind]
        self.damaged = offset != self.words.size
        return keys

    def _new_lane(self, offset: int, kind: int) -> LoaderLane | FetchLane:
        if kind == layout.LOADER_LANE:
            return LoaderLane(self._read, offset)
        return FetchLane(self._read, offset, kind)
