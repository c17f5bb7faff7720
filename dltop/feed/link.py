"""Keeps one host's stream running."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import IO, Any, NamedTuple, TypeVar

from dltop.debug_log import log
from dltop.errors import DltopError
from dltop.feed import merging
from dltop.feed.transports import Transport
from dltop.record.codec import decode
from dltop.record.gate import masked
from dltop.snapshot.schema import SCHEMA, Host, Snapshot

T = TypeVar("T")
MAX_LINE_BYTES = 16 << 20
SILENT_AFTER_S = 5.0  # beyond the interval
STEADY_AFTER_S = 60.0  # a stream that breaks sooner has not got over its trouble
COMMAND_TIMEOUT_S = 90
# All hosts together get this share of a core for decoding. Beyond that, lines are skipped, for so long at most.
DECODING_SHARE, LONGEST_SKIP_S = 0.15, 10.0


class Plan(NamedTuple):
    options: Sequence[str]
    newer_options: Sequence[str]  # left out for a host whose dltop does not know them
    interval_s: float
    hosts: int


def _parse(kind: type[T], line: bytes) -> T | None:
    """None for what is not ours, such as a login script's greeting."""
    with suppress(ValueError, RecursionError):
        value: Any = json.loads(line)
        if isinstance(value, dict) and type(value.get("schema")) is int:
            if value["schema"] > SCHEMA:
                raise DltopError(f"its dltop sends JSON schema {value['schema']}: upgrade dltop here")
            return masked(decode(kind, value), but="variables")
    return None


def _last_line(errors: bytes) -> str:
    return errors.decode(errors="replace").strip().rpartition("\n")[2].strip().removeprefix("dltop: ")


def is_too_old(problem: object) -> bool:
    return "unrecognized arguments" in str(problem)


def ask(transport: Transport, kind: type[T], arguments: Sequence[str]) -> T:
    try:
        done = subprocess.run(
            transport.command(arguments),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=COMMAND_TIMEOUT_S,
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        raise DltopError(f"{transport.host} did not answer within {COMMAND_TIMEOUT_S} s") from None
    for line in done.stdout.splitlines():
        if (answer := _parse(kind, line)) is not None:
            return answer
    if plainer := transport.for_older_ssh(problem := _last_line(done.stderr)):
        return ask(plainer, kind, arguments)
    raise DltopError(f"{transport.host}: {problem or 'no answer'}")


class Link:
    def __init__(self, transport: Transport, plan: Plan) -> None:
        self.transport, self._plan = transport, plan
        self.latest: Snapshot | None = None
        self._heard_at = 0.0
        self._problem: str | None = None
        self._child: subprocess.Popen[bytes] | None = None
        self._asked: tuple[object, Collection[int]] = None, ()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_up, name=f"dltop {transport.host}", daemon=True)
        self._thread.start()

    @property
    def host(self) -> Host:
        name, silent_s = self.transport.host, time.monotonic() - self._heard_at
        if self.latest and self.latest.ended:
            return Host(name, "ended")
        if self._problem or (self.latest and silent_s > SILENT_AFTER_S + self._plan.interval_s):
            return Host(name, "lost", self._problem or "it has stopped answering", not self._thread.is_alive())
        return Host(name, "connected" if self.latest else "connecting")

    def ask_in_full(self, pids: Collection[int]) -> None:
        child = self._child
        if child and child.stdin and (child, pids) != self._asked and (pids or self._asked[1]):
            self._asked = child, pids
            with suppress(OSError, ValueError):
                os.write(child.stdin.fileno(), f"{' '.join(map(str, pids))}\n".encode())

    def hang_up(self) -> None:
        self._closed.set()
        if (child := self._child) and child.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGTERM)

    def wait(self, until: float) -> None:
        self._thread.join(max(0.0, until - time.monotonic()))

    def _keep_up(self) -> None:
        failures = 0
        while not self._closed.is_set() and not (self.latest and self.latest.ended):
            began = time.monotonic()
            problem = self._stream()
            if self._plan.newer_options and is_too_old(problem):
                self._plan = self._plan._replace(newer_options=())
            elif plainer := self.transport.for_older_ssh(problem):
                self.transport = plainer
            else:
                self._problem, failures = problem, 1 if self._heard_at - began >= STEADY_AFTER_S else failures + 1
                if (pause_s := self.transport.pause_s(failures)) is None:
                    return
                self._closed.wait(pause_s)

    def _stream(self) -> str:
        """Returns why it ended."""
        plan = self._plan
        command = self.transport.command(["--json", *plan.options, *plan.newer_options, *self.transport.selector])
        try:
            with tempfile.TemporaryFile() as errors:
                pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
                with subprocess.Popen(command, start_new_session=True, **pipes) as child:
                    self._child = child
                    if child.stdin and child.stdout:
                        os.set_blocking(child.stdin.fileno(), False)
                        self._listen(child.stdout)
                errors.seek(0)
                problem = _last_line(errors.read(1 << 16)) or "the connection closed"
        except (OSError, DltopError) as error:
            problem = str(error)
        log(f"{command} ended: {problem}")
        return problem

    def _listen(self, stream: IO[bytes]) -> None:
        due, skipped = 0.0, b""
        while not self._closed.is_set() and (line := stream.readline(MAX_LINE_BYTES)):
            if time.monotonic() < due and not self._asked[1]:
                self._heard_at, skipped = time.monotonic(), line
                continue
            used_s, skipped = time.thread_time(), b""
            self._take(line)
            fair_s = (time.thread_time() - used_s) * self._plan.hosts / DECODING_SHARE
            due = time.monotonic() + min(fair_s, LONGEST_SKIP_S) if fair_s > 2 * self._plan.interval_s else 0.0
        self._take(skipped)

    def _take(self, line: bytes) -> None:
        if (sent := _parse(Snapshot, line)) is None:
            return
        snapshot, before = merging.named(sent, self.transport.host), self.latest or Snapshot()
        histories = {rank.pid: rank.history for rank in before.ranks if rank.history}
        ranks = (
            r._replace(history=histories[r.pid]) if r.pid in histories and not r.history else r for r in snapshot.ranks
        )
        self.latest = snapshot._replace(ranks=tuple(ranks), earlier=snapshot.earlier or before.earlier)
        self._heard_at, self._problem = time.monotonic(), None
