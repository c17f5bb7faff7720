"""Starts the keeper, and tells it when the job ends. `hook/keeper.py` says why that is a process of its own."""

from __future__ import annotations

import os
import sys
from contextlib import suppress

from dltop.debug_log import log
from dltop.hook import detached
from dltop.hook.launch import BOOT_FOLDER
from dltop.record import copies
from dltop.record.writer import Address, RunFile

PASSED_ON = ("HOME", "XDG_STATE_HOME", "DLTOP_KEEP", "DLTOP_LOG", "PYTHONHOME", "LD_LIBRARY_PATH")


class Keeping:
    """The keeper reads a pipe that only this process holds open, and so learns of any kind of end at once."""

    def __init__(self) -> None:
        self._pipe: Address | None = None

    @property
    def is_on(self) -> bool:
        return self._pipe is not None

    def start(self, file: RunFile) -> None:
        # In a frozen or embedded Python, `sys.executable` is the job itself.
        is_python = os.path.basename(sys.executable or "").startswith("python") and not hasattr(sys, "frozen")
        if not copies.most_bytes() or not is_python or detached.adopts_orphans():
            return
        try:
            self._start(file)
        except OSError as error:  # at a limit of processes or descriptors
            log(f"hook: no keeper: {error}")
            self.let_go()

    def _start(self, file: RunFile) -> None:
        reading, writing = os.pipe()
        try:
            status, descriptor = os.fstat(writing), file.address.checked()
            self._pipe = Address(writing, status.st_dev, status.st_ino)
            os.register_at_fork(after_in_child=self.let_go)
            arguments = map(str, (file.name, descriptor, reading, os.getpid()))
            detached.start(
                [sys.executable, "-S", os.path.join(BOOT_FOLDER, "dltop_keeper.py"), *arguments],
                {name: os.environ[name] for name in PASSED_ON if name in os.environ},
                (descriptor, reading),
            )
        finally:
            os.close(reading)

    def let_go(self) -> None:
        pipe, self._pipe = self._pipe, None
        if pipe:
            with suppress(OSError):
                os.close(pipe.checked())
