"""Whatever happens to the viewer or its probes, the job goes on and the viewer stays truthful."""

import json
import os
import shutil
import signal
import sys
import time
from contextlib import suppress

import psutil
import pytest
from harness import (
    DLTOP,
    HOOKED,
    JOBS,
    after_batches,
    chief,
    diagnosed,
    dltop,
    dltop_json,
    python,
    run,
    script,
    snapshot_where,
    until,
    watching,
)
from isolation import AS_NOBODY, READING, needs_namespaces, needs_root
from terminal import Terminal

from dltop.feed.base import Scope
from dltop.record.format2 import HEADER
from dltop.record.writer import HEADER_OFFSET

# A seccomp filter that refuses ptrace and process_vm_readv, as Yama or a container would.
WITHOUT_PTRACE = """
import ctypes, os, platform, struct, sys
calls = {"x86_64": (101, 310), "aarch64": (117, 270)}[platform.machine()]
rules = [(0x20, 0, 0, 0), (0x15, 2, 0, calls[0]), (0x15, 1, 0, calls[1]), (6, 0, 0, 0x7FFF0000), (6, 0, 0, 0x5000D)]
program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
prctl = ctypes.CDLL(None).prctl
assert prctl(38, 1, 0, 0, 0) == 0 == prctl(22, 2, struct.pack("HP", len(rules), ctypes.addressof(program)), 0, 0)
os.execvp(sys.argv[1], sys.argv[1:])
"""


def begin_native_dump(viewer):
    def dumping():
        viewer.read(0)
        with suppress(psutil.Error):
            return any("--native" in child.cmdline() for child in psutil.Process(viewer.child.pid).children())

    viewer.type("d")
    viewer.shows("taken at")
    viewer.type("an")
    until(dumping, every=0.005)


@pytest.mark.slow
def test_viewers_that_are_killed_stopped_or_cut_off_mid_dump_do_not_touch_the_job(spawn):
    child = spawn([*HOOKED, *script("catalogue.py", "checked")])
    child.line("READY")
    viewers = [Terminal([*DLTOP, "--pid", child.pid]) for _ in range(5)]
    try:
        for viewer in viewers:
            viewer.shows("PRIVATE")
        for viewer, number in zip(viewers, (signal.SIGKILL, signal.SIGSTOP, None), strict=False):
            begin_native_dump(viewer)
            os.kill(viewer.child.pid, number) if number else viewer.hang_up()
        assert viewers[2].child.popen.wait(30) is not None
        with watching(child.pid) as feed:
            after_batches(feed, chief(feed.snapshot()).batches + 50)
        child.tell()
        assert child.line("IN ORDER") == "True"
        viewers[4].shows("FINISHED")
    finally:
        for viewer in viewers:
            viewer.__exit__()


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("exec sleep 600", "did not answer"),
        ("kill -SEGV $$", "py-spy failed"),
        ("echo [1]", "not a dump"),
        (None, "not installed"),
    ],
)
@pytest.mark.slow
def test_with_a_broken_py_spy_the_hooks_own_stack_is_shown(job, tmp_path, monkeypatch, body, words):
    if body:
        (tmp_path / "py-spy").write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / "py-spy").chmod(0o755)
    monkeypatch.setenv("DLTOP_PY_SPY", str(tmp_path / "py-spy"))
    with watching(job("pipe_hang").pid) as feed:
        diagnosed(feed, "worker-blocked", function="read_pipe")
        (dump,) = feed.dump(Scope("stalled"))
    assert dump.origin == "hook" and words in dump.problem


@needs_root
def test_a_user_without_ptrace_gets_the_stalled_stack_and_advice(spawn):
    user, environment = [*AS_NOBODY, *READING], {"DLTOP_DIR": "/proc/nowhere", "PYTHONDONTWRITEBYTECODE": "1"}
    child = spawn([*user, *HOOKED, *script("catalogue.py", "pipe_hang")], env=environment)
    child.line("READY")
    with watching(child.pid) as feed:
        diagnosed(feed, "worker-blocked")
    viewer = [*user, sys.executable, "-c", WITHOUT_PTRACE, *DLTOP]
    text = " ".join(run([*viewer, "dump", "--pid", child.pid], environment).stdout.split())
    assert "Saved by the hook" in text and "read_pipe" in text and "py-spy may not read" in text
    assert "sudo" in text or "SYS_PTRACE" in text


@pytest.mark.slow
def test_without_the_hook_or_stacks_a_worker_that_never_wakes_is_still_found(job, monkeypatch):
    monkeypatch.setenv("DLTOP_PY_SPY", "/nowhere")
    with watching(job("pipe_hang", hooked=False).pid) as feed:
        finding = diagnosed(feed, "worker-blocked")
    assert (finding.worker, finding.sample, finding.frame) == (None, None, None) and "on a pipe" in finding.summary


@needs_root
def test_another_user_can_read_nothing(job):
    child = job("steady", env={"DLTOP_DIR": ""})
    with watching(child.pid) as feed:
        after_batches(feed, 1)
        path = os.readlink(feed.job.recorded()[child.pid].reader.path)
    try:
        assert "Permission denied" in run([*AS_NOBODY, "cat", path], status=1).stderr
        (line,) = run([*AS_NOBODY, *READING, *DLTOP, "--pid", child.pid, "--once"], status=1).stderr.splitlines()
        assert "belongs to another user (root)" in line
    finally:
        os.unlink(path)


@needs_namespaces
def test_a_job_in_other_pid_mount_and_time_namespaces(job, runs):
    runs.mkdir()
    inside = ["unshare", "--mount", "--pid", "--fork", "--mount-proc", "--time", "--monotonic=86400"]
    child = job("pipe_hang", under=[*inside, "sh", "-c", 'mount -t tmpfs -o mode=700 tmpfs "$0"; "$@"', runs])
    with watching(child.pid) as feed:
        finding = diagnosed(feed, "worker-blocked", function="read_pipe")
        workers = chief(feed.latest).workers
    assert finding.sample == 77 and finding.for_s < 60 and not list(runs.iterdir())
    assert [psutil.Process(worker.pid).name() for worker in workers] == ["pt_data_worker"] * 2


REUSE = """
import subprocess, sys
from harness import after_batches, chief, watching
def start(items, name):
    code = f"import dltop; list(dltop.watch(range({items}), name='{name}')); print(); input()"
    with open("/proc/sys/kernel/ns_last_pid", "w") as counter:
        counter.write("4999")
    child = subprocess.Popen([sys.executable, "-uc", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    child.stdout.readline()
    return child
job = start(3, "job")
with watching(job.pid) as feed:
    after_batches(feed, 3)
    job.kill(), job.wait()
    # The viewer's own threads and children draw PIDs too.
    while (stranger := start(9, "stranger")).pid != job.pid:
        stranger.kill(), stranger.wait()
    last = feed.snapshot()
print(last.ended, last.state, chief(last).name, chief(last).batches)
"""


@needs_namespaces
def test_a_stranger_that_really_gets_the_jobs_pid():
    done = run(["unshare", "--pid", "--fork", "--mount-proc", sys.executable, "-c", REUSE], cwd=JOBS.parent)
    assert done.stdout == "True crashed job 3\n"


def test_a_dead_runs_pid_may_now_be_a_strangers(runs, spawn):
    stranger = spawn([sys.executable, "-c", "input()"]).pid
    python("import dltop; list(dltop.watch(range(3)))")
    (file,) = runs.iterdir()
    content, at = bytearray(file.read_bytes()), HEADER_OFFSET + HEADER.pid * 8
    content[at : at + 8] = stranger.to_bytes(8, sys.byteorder)
    file.chmod(0o600)
    file.write_bytes(content)
    assert dltop_json("report", "--pid", stranger)["state"] == "finished"


def test_attaching_while_the_run_file_is_being_created(spawn, tmp_path):
    code = "import os; file = open(f'run-{os.getpid()}-00000000.dltop', 'w'); print('READY', flush=True); input()"
    child = spawn([sys.executable, "-c", code], cwd=tmp_path)
    child.line("READY")
    with watching(child.pid) as feed:
        assert feed.snapshot().state == "starting"


def test_a_job_that_execs_is_followed(spawn):
    first = (
        "import dltop, os, sys; list(dltop.watch(range(3))); print('READY', "
        "flush=True); input(); os.execv(sys.executable, sys.argv[1:])"
    )
    child = spawn([*HOOKED, sys.executable, "-c", first, *script("catalogue.py", "steady")])
    child.line("READY")
    with watching(child.pid) as feed:
        assert chief(feed.snapshot()).name == "range"
        child.tell()
        snapshot_where(feed, lambda s: chief(s) and chief(s).name == "Samples" and s.state == "healthy")


def test_the_wall_clock_may_jump_in_the_job_and_in_the_viewer(job, monkeypatch):
    with watching(job("jumping_clock").pid) as feed:
        snapshot_where(feed, lambda snapshot: snapshot.state == "healthy")
        real = time.time
        for jump in (86_400, -86_400):
            monkeypatch.setattr(time, "time", lambda: real() + jump)  # noqa: B023
            snapshot = feed.snapshot()
            assert (
                snapshot.state == "healthy" and chief(snapshot).batches_per_s > 5 and snapshot.ranks[0].uptime_s < 180
            )


def test_a_worker_killed_at_any_moment_leaves_a_readable_lane(job):
    child = job("flat_out")
    with watching(child.pid) as feed:
        os.kill(chief(after_batches(feed, 300)).workers[0].pid, signal.SIGKILL)
        assert "SIGKILL" in snapshot_where(feed, lambda s: s.ended).findings[0].summary
        assert 0 < chief(feed.latest).fetch_ms.p99 < 1000


def test_hostile_text_stays_text_in_every_output():
    run([*HOOKED, *script("catalogue.py", "error")], status=1, errors="replace")
    for form in ([], ["--ascii"], ["--markdown"], ["--json"]):
        output = dltop("report", *form).stdout
        assert "\x1b" not in output and "\x07" not in output and "owned" in output
    assert "\\[bold red\\]" in dltop("report", "--markdown").stdout
    assert "\x1b[2J" in json.loads(output)["findings"][0]["summary"]


@pytest.fixture
def nvml(tmp_path, monkeypatch):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler for the fake NVML library")
    run(["cc", "-shared", "-fPIC", "-o", tmp_path / "libnvidia-ml.so.1", JOBS / "fake_nvml.c"])
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))


@pytest.mark.parametrize(("mode", "figures"), [("", (80, 2 << 30, 80 << 30, 92)), ("mig", (None,) * 4)])
def test_nvml_is_matched_by_uuid_and_what_it_cannot_know_is_left_out(nvml, spawn, monkeypatch, mode, figures):
    monkeypatch.setenv("FAKE_NVML", mode)
    child = spawn([*HOOKED, *script("fake_gpu.py", "unpinned")])
    child.line("READY")
    with watching(child.pid) as feed:
        gpu = snapshot_where(feed, lambda s: s.ranks[0].gpu and s.ranks[0].gpu.number is not None).ranks[0].gpu
        diagnosed(feed, "unpinned-memory")
    assert (gpu.number, *gpu[2:8], gpu.shared) == (1, "Fake 1", *figures, 250, mode or None)


@pytest.mark.parametrize("mode", ["hang", "crash"])
def test_nvml_may_hang_or_crash(nvml, spawn, mode):
    child = spawn([*HOOKED, *script("fake_gpu.py", "exposed", 10**6)])
    child.line("READY")
    with watching(child.pid) as feed:
        after_batches(feed, 5)
    (rank,) = dltop_json("--pid", child.pid, "--once", env={"FAKE_NVML": mode})["ranks"]
    assert (rank["gpu"]["name"], rank["gpu"]["utilization_percent"]) == ("Fake H100", None)
    assert rank["loaders"][0]["gpu_idle"]["fraction"] > 0
