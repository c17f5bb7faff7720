"""`dltop run --guard` stays as the job's parent.

A container or a SLURM step ends with its first process, and takes the guard and the keeper with it. So that process
must be one that waits for them. To whoever started it, it stands for the job: in signals, and in its exit status.
"""

from __future__ import annotations

import os
import resource
import signal
import struct
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from typing import NoReturn

from dltop.keeper import address, starting
from dltop.probes import procfs

ALL_SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
TERMINAL_STOPS = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
# A scheduler signals the processes of a job one by one.
SAME_SIGNAL_WITHIN_S = 0.1
# After the job's end. The guard itself waits less long for its command.
GUARD_WITHIN_S, KEEPER_WITHIN_S = 75.0, 3.0
_SIGNAL = struct.Struct("2i")  # its number and its sender


def _name_this_process(name: str) -> None:
    """So that `pkill python` finds only the job."""
    with suppress(OSError), open("/proc/self/comm", "w") as file:
        file.write(name)


class _Bystander:
    """A process beside the job that nobody addresses by itself. A signal that it got too has reached the job."""

    def __init__(self) -> None:
        (questions, self._ask), (self._answers, answer) = os.pipe(), os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                procfs.close_descriptors(keep=(questions, answer))
                _name_this_process("bystander")
                while question := os.read(questions, _SIGNAL.size):
                    number, sender = _SIGNAL.unpack(question)
                    while (got := signal.sigtimedwait([number], SAME_SIGNAL_WITHIN_S)) and got.si_pid != sender:
                        pass
                    os.write(answer, b"1" if got else b"0")
            finally:
                os._exit(0)
        os.close(questions)
        os.close(answer)

    def got_too(self, received: signal.struct_siginfo) -> bool:
        if self._ask >= 0:
            with suppress(OSError):
                os.write(self._ask, _SIGNAL.pack(received.si_signo, received.si_pid))
                if answer := os.read(self._answers, 1):
                    return answer == b"1"
            self._ask = -1  # it has been killed
        return False

    def end(self) -> None:
        if self._ask >= 0:
            os.close(self._ask)


def stand_by(command: Sequence[str], environment: Mapping[str, str], guard: Callable[[int], list[str]]) -> NoReturn:
    """`guard` makes the guard's command from the job's PID. Raises OSError if the job cannot be started."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ALL_SIGNALS)
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def as_given() -> None:
        signal.signal(signal.SIGCHLD, on_child)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    keeper = watcher = bystander = None
    with closing(address.listen(os.getpid())) as listener:
        job = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=as_given)
        _name_this_process("dltop")
        try:  # the job runs now, and must not suffer from a limit on processes
            bystander = _Bystander()
            keeper = starting.spawn(listener.fileno(), job.pid)
            quiet = subprocess.DEVNULL
            watcher = subprocess.Popen(guard(job.pid), stdin=quiet, stdout=quiet, start_new_session=True)
        except OSError as error:
            with suppress(OSError):
                os.write(2, f"dltop: the job runs without its guard: {error.strerror}\n".encode())
    exit_code = _pass_on_signals(job.pid, bystander)
    if bystander:
        bystander.end()
    # The job is reaped last, so that these two can still read how it ended.
    _await(watcher.pid if watcher else None, GUARD_WITHIN_S)
    _await(keeper, KEEPER_WITHIN_S)
    _await(bystander.pid if bystander else None, KEEPER_WITHIN_S)
    job.wait()
    _exit_as(exit_code)


def _pass_on_signals(job: int, bystander: _Bystander | None) -> int:
    """Until the job has ended. Returns its exit code."""
    while (exit_code := _exit_code(job)) is None:
        received = signal.sigwaitinfo(ALL_SIGNALS)
        from_a_child = received.si_signo == signal.SIGCHLD and received.si_code > 0
        if from_a_child or received.si_pid == os.getpid():
            continue
        if not (bystander and bystander.got_too(received) and os.getpgid(job) == os.getpgrp()):
            with suppress(PermissionError):  # it has become another user's
                os.kill(job, received.si_signo)
    return exit_code


def _exit_code(job: int) -> int | None:
    """Also reaps the orphans that a container's first process is left with."""
    while change := os.waitid(os.P_ALL, 0, os.WEXITED | os.WSTOPPED | os.WNOHANG | os.WNOWAIT):
        if change.si_pid == job and change.si_code != os.CLD_STOPPED:
            return change.si_status if change.si_code == os.CLD_EXITED else -change.si_status
        os.waitid(os.P_PID, change.si_pid, os.WSTOPPED | os.WNOHANG | (os.WEXITED if change.si_pid != job else 0))
        if change.si_pid == job and change.si_status in TERMINAL_STOPS:
            _raise(change.si_status)  # a shell learns of Ctrl-Z from its own child
    return None


def _await(child: int | None, seconds: float) -> None:
    until = time.monotonic() + seconds
    with suppress(ChildProcessError):
        while child and not os.waitpid(child, os.WNOHANG)[0] and (left_s := until - time.monotonic()) > 0:
            if (got := signal.sigtimedwait([signal.SIGCHLD, signal.SIGINT], left_s)) and got.si_signo == signal.SIGINT:
                return


def _raise(number: int) -> None:
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.pthread_sigmask(signal.SIG_UNBLOCK, [number]))


def _exit_as(exit_code: int) -> NoReturn:
    if exit_code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the job's own core is the one to keep
        _raise(-exit_code)
    # The first process of a container cannot die of a signal of its own, so it reports one as a shell does.
    os._exit(exit_code if exit_code >= 0 else 128 - exit_code)
