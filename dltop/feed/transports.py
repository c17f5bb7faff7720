"""The commands that run dltop on another host: the user's own ssh, or SLURM's srun."""

from __future__ import annotations

import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

from dltop.errors import DltopError

# The screen owns the terminal, so ssh must not ask for anything, and must notice a dead link.
SSH_OPTIONS = ("-T", "-oBatchMode=yes", "-oConnectTimeout=10", "-oServerAliveInterval=3", "-oServerAliveCountMax=3")
# With `RemoteCommand` in its config, ssh refuses any other command. OpenSSH knows the option from 7.6 on.
NO_OTHER_COMMAND = "-oRemoteCommand=none"
SLURM_TIMEOUT_S = 20
# The pause after a failure doubles up to these. Each srun uses up one of the job's steps, so it is not tried for ever.
LONGEST_SSH_PAUSE_S, LONGEST_SRUN_PAUSE_S, MOST_SRUNS = 60.0, 600.0, 16


class Transport(NamedTuple):
    host: str
    prefix: tuple[str, ...]  # takes one shell command as its last argument
    program: str | None
    selector: tuple[str, ...]  # the arguments that pick the job there

    def command(self, arguments: Sequence[str]) -> list[str]:
        words = shlex.join(arguments)
        if self.program:
            return [*self.prefix, f"{self.program} {words}"]
        # A login without a terminal often has a bare PATH; a shared filesystem then has this very dltop.
        script = (
            f"command -v dltop >/dev/null && exec dltop {words}; exec {shlex.quote(sys.executable)} -m dltop {words}"
        )
        return [*self.prefix, f"sh -c {shlex.quote(script)}"]

    def pause_s(self, failures: int) -> float | None:
        """Before the next attempt, after so many in a row have failed. None means no more."""
        doubled = 2.0 ** min(failures - 1, 16)
        if self.prefix[0] == "srun":
            return min(2 * doubled, LONGEST_SRUN_PAUSE_S) if failures < MOST_SRUNS else None
        return min(doubled, LONGEST_SSH_PAUSE_S)

    def for_older_ssh(self, problem: str) -> Transport | None:
        if NO_OTHER_COMMAND not in self.prefix or "bad configuration option: remotecommand" not in problem.lower():
            return None
        return self._replace(prefix=tuple(word for word in self.prefix if word != NO_OTHER_COMMAND))


def over_ssh(hosts: Sequence[tuple[str, int | None]], program: str | None) -> list[Transport]:
    if not shutil.which("ssh"):
        raise DltopError("--host needs the OpenSSH client, and there is no ssh on the PATH")
    return [
        Transport(
            host, ("ssh", *SSH_OPTIONS, NO_OTHER_COMMAND, "--", host), program, ("--pid", str(pid)) if pid else ()
        )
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
