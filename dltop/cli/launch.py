"""`dltop run`."""

from __future__ import annotations

import os
import shlex
import signal
import sys
import time
from argparse import Namespace

from dltop.errors import DltopError
from dltop.hook.launch import BOOT_FOLDER, hooked_environment


def run(options: Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command or not command[0]:
        options.usage_error("name the command to run, as in `dltop run -- python train.py`")
    if options.guard:
        _start_guard(options)
    elif options.on or options.exec or options.after is not None or options.stall_after:
        options.usage_error("--on, --after, --exec and --stall-after are the guard's: add --guard")
    # Python ignores these two, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, hooked_environment(_given_environment()))
    except OSError as error:
        raise DltopError(f"cannot run {command[0]}: {error.strerror}{_hint(command[0])}") from None


def _start_guard(options: Namespace) -> None:
    from dltop.cli import console
    from dltop.hook import detached

    # Under srun or torchrun, each rank may be started like this. The first one's guard sees all on its host.
    name = "LOCAL_RANK" if os.environ.get("LOCAL_RANK") else "SLURM_LOCALID"
    if (local_rank := os.environ.get(name) or "0") != "0":
        if sys.stderr:
            console.say(f"{name} is {local_rank}, so the guard is left to this host's first rank")
        return
    given = {"on": options.on and ",".join(options.on), "after": options.after, "exec": options.exec}
    given |= {"stall-after": options.stall_after, "pid": os.getpid(), "beside": time.time()}
    flags = [f"--{name}={value}" for name, value in given.items() if value]
    # By path, since `-m` would import whatever is named like one of dltop's modules in the job's folder.
    program = [sys.executable, os.path.join(BOOT_FOLDER, "dltop_command.py")]
    try:
        detached.start([*program, "guard", *flags], os.environ, quiet=sys.stderr is None)
    except OSError as error:
        raise DltopError(f"cannot start the guard: {error.strerror}") from None


def _given_environment() -> dict[str, str]:
    """In the C locale, Python sets LC_CTYPE for itself as it starts (PEP 538). The command must not inherit that."""
    with open("/proc/self/environ", "rb") as file:
        given = dict(os.fsdecode(entry).partition("=")[::2] for entry in file.read().split(b"\0"))
    environment = {name: value for name, value in os.environ.items() if name != "LC_CTYPE"}
    return environment | ({"LC_CTYPE": given["LC_CTYPE"]} if "LC_CTYPE" in given else {})


def _hint(program: str) -> str:
    if " " in program and not os.path.exists(program):
        return "; give the command without quotes around it"
    return f"; try `dltop run -- python {shlex.quote(program)}`" if program.endswith(".py") else ""
