"""Starts a process that is no child of this one, so that the job has nothing more to wait for."""

from __future__ import annotations

import ctypes
import os
import subprocess
from collections.abc import Mapping, Sequence

PR_GET_CHILD_SUBREAPER = 37


def adopts_orphans() -> bool:
    """The first process of a container does, and then a detached process would become its child after all."""
    is_subreaper = ctypes.c_int()
    ctypes.CDLL(None).prctl(PR_GET_CHILD_SUBREAPER, ctypes.byref(is_subreaper), 0, 0, 0)
    return os.getpid() == 1 or bool(is_subreaper.value)


def start(
    command: Sequence[str], environment: Mapping[str, str], descriptors: Sequence[int] = (), quiet: bool = True
) -> None:
    """The shell ends at once and leaves the command behind, in a session of its own that Ctrl-C does not reach."""
    subprocess.run(
        ["/bin/sh", "-c", '"$@" &', "sh", *command],
        env=environment,
        pass_fds=descriptors,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL if quiet else None,
        start_new_session=True,
    )
