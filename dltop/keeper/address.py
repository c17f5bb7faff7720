"""Where a keeper listens. It serves one process and all below it, under a socket's name that ends with the keeper."""

from __future__ import annotations

# Not `socket`, which a job may have patched or mocked.
import _socket
import os
import struct
import zlib
from contextlib import suppress
from typing import NamedTuple

from dltop.probes import procfs
from dltop.record.writer import PREAMBLE

LISTENER = 3  # the descriptor that a new keeper finds its socket in
_CREDENTIALS = struct.Struct("3i")


class Request(NamedTuple):
    """A job sends this with its run file's descriptor, and keeps the connection open until it ends."""

    name: str
    descriptor: int  # the job's own number for it
    place: str  # for the copy
    most_bytes: int


def _name(served: procfs.Stat) -> str:
    """A keeper in another cgroup may be killed with another job. Nor will one with other mounts, or layout, do."""
    namespaces = [procfs.link(f"/proc/self/ns/{kind}") for kind in ("pid", "mnt")]
    setting = ascii((os.geteuid(), namespaces, procfs.read("/proc/self/cgroup"), zlib.crc32(PREAMBLE)))
    return f"\0dltop keeper {zlib.crc32(setting.encode())} {served.pid} {served.started_s}"


def listen(pid: int) -> _socket.socket:
    if (served := procfs.stat(pid)) is None:
        raise ProcessLookupError(f"/proc does not show PID {pid}")
    listener = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    try:
        listener.bind(_name(served))
        listener.listen(_socket.SOMAXCONN)
    except OSError:
        listener.close()
        raise
    return listener


def peer_of(connection: _socket.socket) -> int | None:
    """The PID at the other end, unless that is another user's: anybody can take such a name, or connect to it."""
    pid, user, _ = _CREDENTIALS.unpack(
        connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, _CREDENTIALS.size)
    )
    return int(pid) if user == os.geteuid() else None


def connect() -> _socket.socket | None:
    """To the keeper of this process, or of its nearest ancestor that has one. It never waits."""
    for served in procfs.lineage(os.getpid()):
        connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        connection.setblocking(False)
        with suppress(OSError):
            connection.connect(_name(served))
            if peer_of(connection) is not None:
                return connection
        connection.close()
    return None
