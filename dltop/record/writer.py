"""Creates a run file and writes to its lanes."""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import struct
import time
from contextlib import suppress
from typing import Any, NamedTuple

from dltop.record import folder
from dltop.record.layout import HEADER, HEADER_BYTES, LANE_BYTES, MAGIC, VERSION, Note, Ring
from dltop.record.notes import pack_note

MEMFD_CLOSE_ON_EXEC = 1


class Region:
    """A mapped header or lane. A store to `words` is one aligned write, so it is never torn."""

    def __init__(self, descriptor: int, offset: int, size: int) -> None:
        slack = offset % mmap.ALLOCATIONGRANULARITY
        self.raw = memoryview(mmap.mmap(descriptor, size + slack, offset=offset - slack))[slack:]
        self.words = self.raw.cast("q")

    def append(self, ring: Ring, head_word: int, *fields: int) -> None:
        offset, capacity, entry = ring
        head = self.words[head_word]
        entry.pack_into(self.raw, offset + head % capacity * entry.size, head + 1, *fields, head + 1)
        self.words[head_word] = head + 1

    def write(self, note: Note, content: dict[str, Any]) -> bool:
        """Save the note, unless it does not fit."""
        packed = pack_note(content)
        if len(packed) > note.size:
            return False
        self.raw[note.offset : note.offset + len(packed)] = packed
        return True


class Address(NamedTuple):
    """How a worker finds the file, under any start method."""

    paths: tuple[str, ...]
    device: int
    inode: int

    def map(self, offset: int, size: int) -> Region | None:
        for path in self.paths:
            with suppress(OSError):
                # Look before opening: the descriptor's number may stand for something else here.
                status = os.stat(path)
                if (status.st_dev, status.st_ino) == (self.device, self.inode):
                    with open(path, "r+b", buffering=0) as file:
                        return Region(file.fileno(), offset, size)
        return None


class RunFile:
    def __init__(self) -> None:
        self._descriptor, self.path, self.refusal = _create()
        status = os.fstat(self._descriptor)
        paths = [f"/proc/{owner}/fd/{self._descriptor}" for owner in ("self", os.getpid())]
        self.address = Address((*paths, *filter(None, [self.path])), status.st_dev, status.st_ino)
        self._serial = 0
        self.header = Region(self._descriptor, 0, HEADER_BYTES)
        words = self.header.words
        words[HEADER.version] = VERSION
        words[HEADER.pid] = os.getpid()
        words[HEADER.started] = words[HEADER.heartbeat] = time.monotonic_ns()
        words[HEADER.started_wall] = time.time_ns()
        words[HEADER.size] = HEADER_BYTES
        words[HEADER.magic] = MAGIC

    def add_lane(self, kind: int) -> int:
        """Grow the file by a lane and return its offset."""
        offset = self.header.words[HEADER.size]
        # A store to an unallocated page of a full tmpfs would kill the job with SIGBUS.
        os.posix_fallocate(self._checked(), offset, LANE_BYTES[kind])
        self.reset_lane(offset, kind)
        self.header.words[HEADER.size] = offset + LANE_BYTES[kind]
        return offset

    def reset_lane(self, offset: int, kind: int) -> None:
        self._serial += 1
        os.pwrite(self._checked(), struct.pack("2q", kind, self._serial).ljust(LANE_BYTES[kind], b"\0"), offset)

    def map(self, offset: int, kind: int) -> Region:
        return Region(self._checked(), offset, LANE_BYTES[kind])

    def store(self, offset: int, values: dict[int, int]) -> None:
        """Set words of a lane that is not mapped here: a mapping costs a descriptor."""
        descriptor = self._checked()
        for word, value in values.items():
            os.pwrite(descriptor, struct.pack("q", value), offset + word * 8)

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._checked(), size, offset)

    def touch(self) -> None:
        """Old runs are pruned by modification time, which stores to a mapping do not move."""
        with suppress(OSError):
            os.utime(self._checked())

    def _checked(self) -> int:
        status = os.fstat(self._descriptor)
        if (status.st_dev, status.st_ino) != self.address[1:]:
            raise OSError("the job closed dltop's descriptor")
        return self._descriptor


def _create() -> tuple[int, str | None, str | None]:
    """The new file's descriptor and path. With no folder to use: a memfd, and the reason."""
    name = folder.new_run_name()
    refusals = []
    for place in folder.folders():
        try:
            return _create_in(place, name), os.path.join(place, name), None
        except OSError as error:
            refusals.append(f"{place}: {error.strerror or error}")
    # conda's Pythons are built without `os.memfd_create`.
    descriptor = ctypes.CDLL(None).memfd_create(name.encode(), MEMFD_CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(refusals[0])
    try:
        os.fchmod(descriptor, 0o600)
        os.posix_fallocate(descriptor, 0, HEADER_BYTES)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor, None, refusals[0]


def _create_in(place: str, name: str) -> int:
    directory = folder.open_private(place)
    try:
        folder.prune(place)
        descriptor = os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=directory)
        try:
            with suppress(OSError):  # some network filesystems have no locks
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            os.posix_fallocate(descriptor, 0, HEADER_BYTES)
        except OSError:
            os.close(descriptor)
            os.unlink(name, dir_fd=directory)
            raise
        return descriptor
    finally:
        os.close(directory)
