"""The keeper: a small process beside each training process, which copies its run file to the home folder.

A thread could not do this safely. A file that is open on a hung mount holds up the exit of its process, and of every
worker that was forked meanwhile. Nor could a thread see a SIGKILL, or run while a call holds the GIL.
"""

from __future__ import annotations

import errno
import os
import select
import signal
import struct
import threading
import time
from contextlib import suppress

from dltop.debug_log import log
from dltop.record import copies
from dltop.record.fields import HeaderWords
from dltop.record.format2 import HEADER
from dltop.record.layout import WORD
from dltop.record.writer import HEADER_OFFSET

SECOND = 1_000_000_000
FIRST_AFTER_S, EVERY_S = 5.0, 30.0
# Once batches stop, there is a copy after this long, and again each time that the wait has doubled.
HANG_AFTER_S = 6.0
LOOK_EVERY_S, EXIT_LOOK_EVERY_S, QUICK_EXIT_S = 1.0, 0.02, 3.0
LAST_COPY_WITHIN_S = 60.0
# A scheduler sends these to every process of a job. The last copy is made after the job has acted on them.
OUTLIVED = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
_WORDS = struct.Struct(f"{len(HeaderWords._fields)}q")


class _Copier:
    """Copies on a thread, so that the job's end is seen even while the home folder hangs."""

    def __init__(self, name: str, descriptor: int) -> None:
        self._name, self.descriptor = name, os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
        self._thread: threading.Thread | None = None
        self.problem = 0

    def begin(self, then_prune: bool) -> bool:
        if self._thread and self._thread.is_alive():
            return False
        self._thread = threading.Thread(target=self._copy, args=(then_prune,), daemon=True)
        self._thread.start()
        return True

    def wait(self, seconds: float) -> None:
        if self._thread:
            self._thread.join(seconds)

    def _copy(self, then_prune: bool) -> None:
        try:
            copies.write(self._name, os.pread(self.descriptor, os.fstat(self.descriptor).st_size, 0))
            self.problem = 0
        except OSError as error:
            log(f"keeper: no copy in {copies.place()}: {error}")
            self.problem = error.errno or errno.EPERM
        if then_prune:
            copies.prune()


def _holds(pid: int, number: int, descriptor: int) -> bool:
    """Whether the job still has the run file open. One that has died, or has become another program, does not."""
    with suppress(OSError):
        return os.path.samestat(os.stat(f"/proc/{pid}/fd/{number}"), os.fstat(descriptor))
    return False


def _store(descriptor: int, word: int, value: int) -> None:
    os.pwrite(descriptor, struct.pack("q", value), HEADER_OFFSET + word * WORD)


def _is_due(words: HeaderWords, copied_at: int, now: int) -> bool:
    still_ns, still_then_ns = now - words.batch_at, copied_at - words.batch_at
    unusual_ns = max(HANG_AFTER_S * SECOND, 2 * words.longest_still_ns, 2 * still_then_ns)
    return now - copied_at >= EVERY_S * SECOND or still_ns >= unusual_ns


def keep(name: str, descriptor: int, pipe: int, pid: int) -> None:
    for number in OUTLIVED:
        signal.signal(number, signal.SIG_IGN)
    os.umask(0o077)
    os.chdir(os.sep)
    copier = _Copier(name, descriptor)
    copied_at, first = time.monotonic_ns() - int((EVERY_S - FIRST_AFTER_S) * SECOND), True
    released_at = 0  # when the job closed the pipe, as its script ended
    while True:
        if released_at:
            time.sleep(EXIT_LOOK_EVERY_S if time.monotonic_ns() - released_at < QUICK_EXIT_S * SECOND else LOOK_EVERY_S)
        elif select.select([pipe], [], [], LOOK_EVERY_S)[0]:
            released_at, copied_at = time.monotonic_ns(), -int(EVERY_S * SECOND)
        if released_at and not _holds(pid, descriptor, copier.descriptor):
            break
        now = time.monotonic_ns()
        _store(descriptor, HEADER.alive_at, now)
        _store(descriptor, HEADER.copy_errno, copier.problem)
        words = HeaderWords(*_WORDS.unpack(os.pread(descriptor, _WORDS.size, HEADER_OFFSET)))
        if _is_due(words, copied_at, now) and copier.begin(then_prune=first and not released_at):
            copied_at, first = now, False
    _store(descriptor, HEADER.gone_at, time.monotonic_ns())
    os.close(descriptor)  # it shares the job's lock, which says that the file is in use
    copier.wait(LAST_COPY_WITHIN_S)
    if copier.begin(then_prune=True):
        copier.wait(LAST_COPY_WITHIN_S)
