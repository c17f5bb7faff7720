"""Opens what people have saved: a run file or a folder of them, a recording or JSON, gzipped or through a pipe."""

from __future__ import annotations

import gzip
import os
import stat
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import IO, Literal, NamedTuple

from dltop.cli import console
from dltop.collect.job import open_job
from dltop.collect.jobs import left_behind
from dltop.errors import DltopError
from dltop.feed import replay_file
from dltop.feed.base import Scope, settled
from dltop.feed.local import LocalFeed
from dltop.feed.replay_file import Recorder, Recording
from dltop.feed.saved_json import SavedJson
from dltop.record import layout
from dltop.record.reader import GZIP_MAGIC
from dltop.snapshot.schema import Snapshot

MOST_UNPACKED_BYTES, CHUNK = 8 << 30, 1 << 16
TAR_MAGIC_AT = 257
OTHER_PACKING = {b"PK\x03\x04": "zip", b"BZh": "bzip2", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd"}


class Saved(NamedTuple):
    kind: Literal["run", "folder", "recording", "json"]
    path: str  # of a plain file, which may be a temporary one
    name: str  # as the user gave it


def _start_of(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(CHUNK)


def _spooled(source: IO[bytes] | gzip.GzipFile, name: str, stack: ExitStack) -> str:
    spool = stack.enter_context(tempfile.NamedTemporaryFile(prefix="dltop-"))  # noqa: SIM115
    try:
        while chunk := source.read1(CHUNK):  # type: ignore[union-attr]
            spool.write(chunk)
            if spool.tell() > MOST_UNPACKED_BYTES:
                raise DltopError(f"{name} holds over {MOST_UNPACKED_BYTES >> 30} GiB")
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        flaw = "cut off" if isinstance(error, EOFError) else "damaged"
        if flaw == "damaged" or not spool.tell():
            raise DltopError(f"{name} is a gzip file that is {flaw}") from None
        console.say(f"{name} is a gzip file that is cut off; reading its intact part")
    spool.flush()
    return spool.name


def _holds_a_run(packed: bytes) -> bool:
    try:
        return zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(packed, len(layout.MAGIC)) == layout.MAGIC
    except zlib.error:
        return False


def _examined(name: str, stack: ExitStack) -> Saved:
    path, mode = name, os.fstat(0).st_mode if name == "-" else os.stat(name).st_mode
    if name == "-" and not sys.stdin.isatty():
        path = _spooled(sys.stdin.buffer, name, stack)
    elif stat.S_ISDIR(mode):
        return Saved("folder", name, name)
    elif stat.S_ISFIFO(mode):
        path = _spooled(stack.enter_context(open(name, "rb")), name, stack)  # noqa: SIM115
    elif not stat.S_ISREG(mode):
        raise DltopError(f"{name} is not a dltop run file: it is a terminal, a device or a socket")
    start = _start_of(path)
    if start.startswith(GZIP_MAGIC):
        if _holds_a_run(start):  # it stays where it is, beside the other ranks' files
            return Saved("run", path, name)
        path = _spooled(stack.enter_context(gzip.GzipFile(path)), name, stack)
        start = _start_of(path)
    if not start:
        raise DltopError(f"{name} is empty, and so not a dltop run file")
    packing = next((kind for magic, kind in OTHER_PACKING.items() if start.startswith(magic)), None)
    if packing := "tar" if start[TAR_MAGIC_AT:].startswith(b"ustar") else packing:
        raise DltopError(f"{name} is a {packing} file: unpack it first, since dltop reads only gzip")
    if start.startswith(replay_file.MAGIC):
        return Saved("recording", path, name)
    return Saved("run" if start.startswith(layout.MAGIC) else "json", path, name)


@contextmanager
def opened(name: str) -> Iterator[Saved]:
    with ExitStack() as stack:
        try:
            saved = _examined(name, stack)
        except OSError as error:
            raise DltopError(f"cannot read {name}: {error.strerror}") from None
        try:
            yield saved
        except DltopError as error:
            raise DltopError(str(error).replace(saved.path, name)) from None


def job_in(saved: Saved) -> left_behind.Found:
    """Of several in a folder, the latest."""
    if saved.kind == "folder":
        return left_behind.found(left_behind.in_folder(saved.path)[0])
    if saved.kind != "run":
        what = "a recording" if saved.kind == "recording" else "not a dltop run file"
        raise DltopError(f"{saved.name} is {what}, and this needs a run file or a running job")
    return left_behind.by_file(saved.path)


def last_snapshot(saved: Saved) -> Snapshot:
    if saved.kind == "recording":
        with closing(Recording(saved.path)) as recording:
            if recording.damaged:
                console.say(f"{saved.name} is cut off or damaged; this is its intact part")
            return recording.with_history(len(recording.times) - 1)
    if saved.kind == "json":
        with open(saved.path, "rb") as file:
            snapshot = (text := SavedJson(file, saved.name)).last()
        if text.flaw:
            console.say(f"{saved.name}: {text.flaw}; this is its last whole snapshot")
        return snapshot
    with closing(LocalFeed(open_job(job_in(saved)))) as feed:
        return settled(feed)


@contextmanager
def as_recording(saved: Saved) -> Iterator[str]:
    """A run file becomes a recording of its last moment, whose timeline has the rest."""
    if saved.kind == "recording":
        yield saved.path
        return
    with tempfile.NamedTemporaryFile(prefix="dltop-") as spool:
        try:
            _record(saved, Recorder(spool))
        except OSError as error:
            raise DltopError(f"cannot unpack {saved.name} in {tempfile.gettempdir()}: {error.strerror}") from None
        yield spool.name


def _record(saved: Saved, recorder: Recorder) -> None:
    if saved.kind == "json":
        with open(saved.path, "rb") as file:
            for snapshot in (text := SavedJson(file, saved.name)).all():
                recorder.add(snapshot)
        if text.flaw:
            console.say(f"{saved.name}: {text.flaw}; these are its whole snapshots")
        return
    with closing(LocalFeed(open_job(job_in(saved)))) as feed:
        recorder.add(snapshot := settled(feed))
        recorder.add_dump(snapshot.time, feed.dump(Scope()))
