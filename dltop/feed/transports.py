"""The commands that run dltop on another host: the user's own ssh, or SLURM's srun."""

from __future__ import annotations

import atexit
import shlex
import shutil
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import IO, NamedTuple

import dltop
from dltop.errors import DltopError
from dltop.feed import logout

# The user's later sessions would end with a master of dltop's. ssh passes no option on to the ssh that it starts for a
# `ProxyJump`, but begins that command line with its own name.
SSH_NAME = "ssh -oControlMaster=no"
SSH_OPTIONS = (
    # The screen owns the terminal, so ssh must not ask for anything.
    *("-T", "-oBatchMode=yes", "-oConnectTimeout=10"),
    # What the config sets up is for the user's own sessions.
    *("-oControlMaster=no", "-oClearAllForwardings=yes", "-oForwardAgent=no", "-oForwardX11=no", "-oTunnel=no"),
    *("-oRemoteCommand=none", "-oPermitLocalCommand=no"),
)
NOTICE_A_CUT = ("-oServerAliveInterval=3", "-oServerAliveCountMax=3")
OUTLAST_A_CUT = ("-oServerAliveInterval=60", "-oServerAliveCountMax=1440")
# Any other version refuses this flag, and names it as it does.
VERSION_FLAG = "--only-version"
SLURM_TIMEOUT_S = 20
# The rest after a failure doubles up to these. Each srun uses up one of the job's steps, so it is not tried for ever.
LONGEST_SSH_REST_S, LONGEST_SRUN_REST_S, MOST_SRUNS = 60.0, 600.0, 16


class Transport(NamedTuple):
    host: str
    prefix: tuple[str, ...]  # takes one shell command as its last argument
    program: str | None
    selector: tuple[str, ...]  # the arguments that pick the job there

    @property
    def logs_in(self) -> bool:
        return self.prefix[0] == "ssh"

    def start(self, arguments: Sequence[str], errors: IO[bytes]) -> subprocess.Popen[bytes]:
        words = shlex.join([*arguments, f"{VERSION_FLAG}={dltop.__version__}"])
        # A login without a terminal often has a bare PATH; a shared filesystem then has this very dltop.
        python = shlex.quote(sys.executable)
        found = f"command -v dltop >/dev/null && exec dltop {words}; exec {python} -m dltop {words}"
        command = f"{self.program} {words}" if self.program else f"sh -c {shlex.quote(found)}"
        if self.logs_in:
            return self._ssh(NOTICE_A_CUT, f"{logout.on_login()}; {command}", subprocess.PIPE, errors)
        pipe = subprocess.PIPE
        return subprocess.Popen([*self.prefix, command], stdin=pipe, stdout=pipe, stderr=errors, start_new_session=True)

    def stay_connected(self) -> None:
        """This ssh outlives dltop, and ends by itself after the user's jobs there."""
        ssh = self._ssh(OUTLAST_A_CUT, logout.connected_holder(), subprocess.DEVNULL, subprocess.DEVNULL)
        threading.Thread(target=ssh.wait, daemon=True).start()
        atexit.unregister(_tell_of_staying)
        atexit.register(_tell_of_staying)

    def _ssh(self, options: Sequence[str], command: str, pipe: int, errors: int | IO[bytes]) -> subprocess.Popen[bytes]:
        words = [SSH_NAME, *options, *self.prefix[1:], command]
        return subprocess.Popen(words, executable="ssh", stdin=pipe, stdout=pipe, stderr=errors, start_new_session=True)

    def rest_s(self, failures: int) -> float | None:
        """Before the next attempt, after so many in a row have failed. None means no more."""
        doubled = 2.0 ** min(failures - 1, 16)
        if not self.logs_in:
            return min(2 * doubled, LONGEST_SRUN_REST_S) if failures < MOST_SRUNS else None
        return min(doubled, LONGEST_SSH_REST_S)


def _tell_of_staying() -> None:
    print(
        "dltop: an ssh stays connected until your jobs have ended, because their host would delete their shared memory"
        " at your last logout. Run `loginctl enable-linger` there to be safe if that connection breaks",
        file=sys.stderr,
    )


def over_ssh(hosts: Sequence[tuple[str, int | None]], program: str | None) -> list[Transport]:
    if not shutil.which("ssh"):
        raise DltopError("--host needs the OpenSSH client, and there is no ssh on the PATH")
    return [
        Transport(host, ("ssh", *SSH_OPTIONS, "--", host), program, ("--pid", str(pid)) if pid else ())
        for host, pid in hosts
    ]


def over_slurm(job: str, program: str | None) -> list[Transport]:
    listing = _slurm(["squeue", "--noheader", "--states=RUNNING", "--jobs", job, "--format=%A %N"]).split()
    if len(listing) != 2:
        problem = "is not running" if not listing else "stands for several jobs: name one of them"
        raise DltopError(f"SLURM job {job} {problem}")
    job, nodes = listing
    step = ("srun", "--overlap", "--quiet", "--unbuffered", f"--jobid={job}", "--nodes=1", "--ntasks=1")
    return [
        Transport(node, (*step, f"--nodelist={node}", "sh", "-c"), program, ("--in-slurm-job", job))
        for node in _slurm(["scontrol", "show", "hostnames", nodes]).split()
    ]


def _slurm(command: list[str]) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=SLURM_TIMEOUT_S)
    except FileNotFoundError:
        raise DltopError(f"--slurm needs SLURM's commands, and there is no {command[0]} on the PATH") from None
    except subprocess.TimeoutExpired:
        raise DltopError(f"{command[0]} did not answer within {SLURM_TIMEOUT_S} s") from None
    if done.returncode:
        raise DltopError(f"{command[0]} failed: {done.stderr.strip().rpartition(chr(10))[2]}")
    return done.stdout
