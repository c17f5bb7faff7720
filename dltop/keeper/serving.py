"""The keeper's process: it takes each run that a job below it offers, and ends when nobody will notice."""

from __future__ import annotations

import json
import os
import select
import signal
import socket
import threading
import time
import traceback
from contextlib import suppress

from dltop.debug_log import log
from dltop.keeper import address
from dltop.keeper.run import KeptRun
from dltop.probes import procfs

LOOK_EVERY_S = 0.5
REQUEST_BYTES, REQUEST_WITHIN_S = 8192, 10.0
# A launcher that has had no child of its own for this long may be polling for its last one to end.
UNUSED_FOR_S = 600.0
# A scheduler sends these to every process of a job. The last copy is made after the job has acted on them.
OUTLIVED = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)


def _keep(connection: socket.socket) -> None:
    try:
        if pid := address.peer_of(connection):
            connection.settimeout(REQUEST_WITHIN_S)
            request, descriptors, _, _ = socket.recv_fds(connection, REQUEST_BYTES, 1)
            if descriptors:
                KeptRun(address.Request(*json.loads(request)), descriptors[0], pid).follow(connection)
    except Exception:
        log(f"keeper: {traceback.format_exc()}")
    finally:
        connection.close()


class _Adopter:
    """A launcher in Python that adopts orphans would meet the keeper in its `os.wait()`, if that ended first.

    So the keeper stays, and serves the launcher's later trials too. An init or a shell expects such children.
    """

    def __init__(self, pid: int) -> None:
        self.pid, self._used_at = pid, time.monotonic()
        self.is_launcher = os.path.basename(procfs.link(f"/proc/{pid}/exe")).startswith("python")
        self.would_notice = self.waits_for_keepers = False

    def has_a_child_of_its_own(self) -> bool:
        children = (child for thread in procfs.thread_ids(self.pid) for child in procfs.children(self.pid, thread))
        return any(b"dltop_keeper" not in procfs.read(f"/proc/{child}/cmdline") for child in children)

    def look(self) -> None:
        now = time.monotonic()
        self._used_at = now if not self.is_launcher or self.has_a_child_of_its_own() else self._used_at
        unused_s = now - self._used_at
        self.waits_for_keepers = unused_s > LOOK_EVERY_S and procfs.read(f"/proc/{self.pid}/wchan") == b"do_wait"
        self.would_notice = self.is_launcher and unused_s < UNUSED_FOR_S


def serve(parent: int, served_pid: int) -> None:
    """`parent` is dltop's own process that waits for this one, if there is one."""
    for number in OUTLIVED:
        signal.signal(number, signal.SIG_IGN)
    with suppress(OSError):
        os.setsid()
    procfs.close_descriptors(keep=(0, 1, 2, address.LISTENER))
    os.umask(0o077)
    os.chdir(os.sep)
    listeners, served = [socket.socket(fileno=address.LISTENER)], procfs.stat(served_pid)
    adopter: _Adopter | None = None
    runs: list[threading.Thread] = []
    while True:
        if os.getppid() not in (parent, adopter and adopter.pid):
            adopter = _Adopter(os.getppid())
            with suppress(OSError):  # it has a keeper already
                listeners += [socket.socket(fileno=address.listen(adopter.pid).detach())] if adopter.is_launcher else []
        for listener in select.select(listeners, [], [], LOOK_EVERY_S)[0]:
            runs.append(threading.Thread(target=_keep, args=(listener.accept()[0],), daemon=True))
            runs[-1].start()
        runs = [run for run in runs if run.is_alive()]
        needed = bool(runs or (served and procfs.still_runs(served)) or select.select(listeners, [], [], 0)[0])
        if adopter:
            adopter.look()
            needed = (needed or adopter.would_notice) and not adopter.waits_for_keepers  # it would wait for ever
        if not needed:
            return
