"""`--host` through a real sshd on loopback, and `--slurm` through stand-ins for its commands."""

import getpass
import os
import shutil
import socket
import sys
from contextlib import closing

import psutil
import pytest
from harness import after_batches, diagnosed, dltop, dltop_json, refusal, run, snapshot_where, until, watching
from test_ranks import torchrun

from dltop.feed.base import Scope
from dltop.feed.remote import RemoteFeed
from dltop.feed.transports import over_ssh

SSHD = shutil.which("sshd", path="/usr/sbin:/usr/bin:/usr/local/sbin")


def put_on_path(folder, monkeypatch, **scripts):
    for name, body in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")


@pytest.fixture
def sshd(spawn, tmp_path, monkeypatch):
    """Makes `alpha` and `beta` names for this machine, and returns a function that starts their server."""
    if not SSHD:
        pytest.skip("needs an OpenSSH server")
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    for key in ("host", "user"):
        run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / key])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (tmp_path / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {tmp_path}/host\nAuthorizedKeysFile {tmp_path}/user.pub\n"
        f"StrictModes no\nPidFile none\nUsePAM no\nSetEnv HOME={tmp_path}\n"
    )
    (tmp_path / "known").write_text(f"[127.0.0.1]:{port} {(tmp_path / 'host.pub').read_text()}")
    (tmp_path / "config").write_text(
        f"Host *\n HostName 127.0.0.1\n Port {port}\n User {getpass.getuser()}\n"
        f" IdentityFile {tmp_path}/user\n UserKnownHostsFile {tmp_path}/known\n"
    )
    put_on_path(tmp_path, monkeypatch, ssh=f'echo Welcome; exec {shutil.which("ssh")} -F {tmp_path}/config "$@"')

    def start():
        server = spawn([SSHD, "-D", "-f", tmp_path / "sshd_config"])
        until(lambda: any(c.status == "LISTEN" for c in psutil.Process(server.pid).net_connections()))
        return server

    return start


@pytest.mark.slow
def test_a_slow_rank_is_diagnosed_through_ssh(sshd, spawn):
    sshd()
    child = torchrun(spawn, "slow")
    with closing(RemoteFeed(over_ssh([("alpha", child.pid), ("beta", child.ranks[0])], None), None)) as feed:
        finding = diagnosed(feed, "rank-straggler")
        assert (finding.rank, finding.host) == (1, "alpha")
        snapshot = feed.snapshot()
        assert len(snapshot.ranks) == 2
        assert feed.tune(snapshot.ranks[1], None).recommended.num_workers > 1
    assert "rank 1 main process" in dltop("dump", "--host", f"alpha={child.pid}").stdout


def test_hosts_merge_and_a_lost_one_is_shown_and_reconnects(sshd, job):
    server = sshd()
    ranks = [
        job(name, env={"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_PORT": str(rank)})
        for rank, name in enumerate(["steady", "pipe_hang"])
    ]
    with closing(RemoteFeed(over_ssh([("alpha", ranks[0].pid), ("beta", ranks[1].pid)], None), None)) as feed:
        assert diagnosed(feed, "worker-blocked").host == "beta"
        (stalled,) = feed.dump(Scope("stalled"))
        assert (stalled.host, stalled.sample) == ("beta", "77")
        server.stop()
        lost = snapshot_where(feed, lambda s: all(host.status == "lost" for host in s.hosts))
        assert [rank.status for rank in lost.ranks] == ["lost", "lost"] and not lost.findings
        sshd()
        snapshot_where(feed, lambda s: [rank.state for rank in s.ranks] == ["healthy", "hung"])


def test_a_host_that_cannot_be_reached_gets_one_line(sshd):
    assert "alpha: ssh: connect to host" in refusal("--host", "alpha", "--once")
    assert "not a host name" in refusal("--host=-oProxyCommand=x", status=2)


def test_slurm_runs_the_stream_in_an_overlapping_step(job, tmp_path, monkeypatch):
    number = str(os.getpid())
    put_on_path(
        tmp_path,
        monkeypatch,
        squeue=f'case "$*" in *" {number} "*) echo {number} "node[1]";; esac',
        scontrol="echo node1",
        srun=f'echo "$@" > {tmp_path}/asked; while [ "$1" != sh ]; do shift; done; exec "$@"',
    )
    child = job("steady", env={"SLURM_JOB_ID": number})
    with watching(child.pid) as feed:
        after_batches(feed, 1)
    (rank,) = dltop_json("--slurm", number, "--once", "--remote-dltop", f"{sys.executable} -m dltop")["ranks"]
    assert (rank["host"], rank["pid"]) == ("node1", child.pid)
    assert f"--overlap --quiet --unbuffered --jobid={number}" in (tmp_path / "asked").read_text()
    assert "is not running" in refusal("--slurm", "1")
