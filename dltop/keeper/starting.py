"""Starts a keeper in a way that no `os.wait()` of the job's can notice."""

from __future__ import annotations

import ctypes
import os
import posix  # where `os` has been patched, as by gevent, its calls wait on the job's event loop
import signal
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from dltop.debug_log import log
from dltop.keeper import address
from dltop.probes import procfs

SCRIPT = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "hook", "boot", "dltop_keeper.py")
PASSED_ON = ("DLTOP_LOG", "PYTHONHOME", "LD_LIBRARY_PATH")
PR_GET_CHILD_SUBREAPER = 37
SIGACTION_WORDS = 64  # more than the structure has. It begins with the handler
CLONE = {"x86_64": 56, "aarch64": 220}.get(os.uname().machine)
# A copy of a process keeps alive each page that the original frees later.
LARGEST_COPIED_BYTES = 1 << 30


def start() -> None:
    """For this process and all below it. The keeper is left an orphan, so that it is no child to wait for."""
    # In a frozen or embedded Python, `sys.executable` is the job itself.
    if not os.path.basename(sys.executable or "").startswith("python") or hasattr(sys, "frozen"):
        return
    try:
        with closing(address.listen(os.getpid())) as listener:
            if adopts_orphans() and _can_be_copied():
                _start_below_a_copy(listener.fileno())
                return
            with _unheard(), suppress(ChildProcessError):  # the job ignores SIGCHLD
                posix.waitpid(spawn(listener.fileno(), os.getpid(), detached=True), 0)
    except OSError as error:  # at a limit of processes or descriptors
        log(f"no keeper: {error}")


@contextmanager
def _unheard() -> Iterator[None]:
    """Keeps a child's end from the job's handler for SIGCHLD. `signal.signal` could not put a native one back."""
    sigaction, action = ctypes.CDLL(None).sigaction, (ctypes.c_size_t * SIGACTION_WORDS)()
    if sigaction(signal.SIGCHLD, None, action) or action[0] in (signal.SIG_DFL, signal.SIG_IGN):
        yield
        return
    try:
        sigaction(signal.SIGCHLD, type(action)(), None)
        yield
    finally:
        sigaction(signal.SIGCHLD, action, None)
        with suppress(ChildProcessError):
            if posix.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):  # one of its own has ended meanwhile
                os.kill(os.getpid(), signal.SIGCHLD)


def spawn(listener: int, served: int, detached: bool = False) -> int:
    """Returns the PID of the keeper or, if `detached`, of a shell that ends at once and leaves it behind."""
    script = f'exec {address.LISTENER}<&0 </dev/null >/dev/null 2>&1; exec "$@"' + " &" * detached
    parent = 0 if detached else os.getpid()
    command = ["sh", "-c", script, "sh", sys.executable, "-S", SCRIPT, str(parent), str(served)]
    environment = {name: os.environ[name] for name in PASSED_ON if name in os.environ}
    given = [(os.POSIX_SPAWN_DUP2, listener, 0)]
    return posix.posix_spawn("/bin/sh", command, environment, file_actions=given)


def adopts_orphans() -> bool:
    """The first process of a container does."""
    is_subreaper = ctypes.c_int()
    ctypes.CDLL(None).prctl(PR_GET_CHILD_SUBREAPER, ctypes.byref(is_subreaper), 0, 0, 0)
    return os.getpid() == 1 or bool(is_subreaper.value)


def _can_be_copied() -> bool:
    own = procfs.stat(os.getpid())
    return bool(CLONE and own and own.rss and own.rss < LARGEST_COPIED_BYTES and len(sys._current_frames()) == 1)


def _start_below_a_copy(listener: int) -> None:
    """`wait` passes over a child that was cloned with no exit signal (see wait(2)), until that runs a new program.

    So such a copy of this process stands between it and the keeper, and does nothing but wait.
    """
    served = os.getpid()
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        if ctypes.PyDLL(None).syscall(*map(ctypes.c_long, (CLONE or 0, 0, 0, 0, 0, 0))) == 0:
            try:
                os.setsid()
                keeper = spawn(listener, served)
                procfs.close_descriptors()
                posix.waitpid(keeper, 0)
            finally:
                os._exit(0)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)
