"""`report`, `record` and `replay`."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
from harness import (
    DLTOP,
    HOOKED,
    after_batches,
    chief,
    diagnosed,
    dltop,
    dltop_json,
    has_ended,
    refusal,
    run,
    script,
    snapshot_where,
    until,
    watching,
)


def finding_after(*arguments, status=1):
    run([*HOOKED, *script("catalogue.py", *arguments)], status=status, errors="replace")
    report = dltop_json("report", "--fail-on", "crashed", status=3)
    (finding,) = report["findings"]
    return finding


def test_a_finished_job(job):
    child = job("steady", 2, 30)
    with watching(child.pid) as feed:
        assert snapshot_where(feed, lambda snapshot: snapshot.ended).state == "finished"
    child.popen.wait()
    assert "30 batches in 1 epoch" in dltop("report", "--pid", child.pid, "--fail-on", "hung,crashed").stdout


@pytest.mark.parametrize(("workers", "worker"), [(0, None), (2, 1)])
def test_a_dataset_that_raised(workers, worker):
    finding = finding_after("error", workers)
    assert (finding["code"], finding["worker"], finding["sample"]) == ("worker-error", worker, 77)
    assert finding["frame"]["function"] == "decode" and "ValueError" in finding["summary"]


@pytest.mark.parametrize("method", ["fork", pytest.param("forkserver", marks=pytest.mark.slow)])
def test_a_worker_that_crashed(method):
    finding = finding_after("segfault", 2, method)
    assert (finding["code"], finding["worker"], finding["sample"]) == ("worker-died", 1, 77)
    assert "SIGSEGV" in finding["summary"] and finding["frame"]["function"] == "dereference_null"


def test_a_loader_that_timed_out():
    finding = finding_after("times_out")
    assert (finding["worker"], finding["sample"], finding["frame"]["function"]) == (1, 77, "read_pipe")


def test_a_training_step_that_raised():
    finding = finding_after("step_raises")
    assert (finding["code"], finding["frame"]["function"]) == ("job-died", "diverge")


def test_a_job_killed_while_hung(job):
    child = job("pipe_hang")
    with watching(child.pid) as feed:
        snapshot_where(
            feed, lambda s: chief(s) and chief(s).waiting and chief(s).workers[1].frame and chief(s).for_s > 1
        )
    family = psutil.Process(child.pid).children()
    child.stop()
    until(lambda: all(map(has_ended, family)))
    (finding,) = dltop_json("--pid", child.pid, "--once", "--fail-on", "Hung, crashed", status=3)["findings"]
    assert (finding["code"], finding["worker"], finding["sample"]) == ("job-died", 1, 77)
    assert "worker 1 of Samples: " in dltop("report", "--pid", chief(feed.latest).workers[0].pid).stdout
    assert "os.read(os.pipe()[0], 1)" in dltop("dump", "--pid", child.pid).stdout


def test_a_job_killed_while_watched_shows_its_signal(job):
    child = job("steady")
    with watching(child.pid) as feed:
        after_batches(feed, 3)
        os.kill(child.pid, signal.SIGKILL)
        assert "SIGKILL" in diagnosed(feed, "job-died").summary


def test_an_exit_status_that_the_viewer_saw_counts(spawn):
    code = "import dltop, sys; list(dltop.watch(range(3))); print('READY', flush=True); input(); sys.exit(1)"
    child = spawn([sys.executable, "-c", code])
    child.line("READY")
    with watching(child.pid) as feed:
        feed.snapshot()
        child.tell()
        assert "exited with status 1" in diagnosed(feed, "job-died").summary


def test_a_job_that_makes_its_run_file_and_dies_between_two_looks(spawn, tmp_path):
    code = "import dltop; print('READY', flush=True); input(); list(dltop.watch(map(int, '12x')))"
    child = spawn([sys.executable, "-c", code], env={"DLTOP_DIR": str(tmp_path / "its own")}, stderr=subprocess.DEVNULL)
    child.line("READY")
    with watching(child.pid) as feed:
        child.tell()
        child.popen.wait()
        snapshot = feed.snapshot()
    assert chief(snapshot).batches == 2 and "ValueError" in snapshot.findings[0].summary


def test_record_and_replay(job, spawn, tmp_path):
    child, path = job("pipe_hang"), tmp_path / "session.dlrec"
    recorder = spawn([*DLTOP, "record", "--pid", child.pid, "--interval", "0.2", path], stderr=subprocess.PIPE)
    recorder.line("dltop: recording", stream=recorder.popen.stderr)
    with watching(child.pid) as feed:
        snapshot_where(feed, lambda s: s.state == "stalled" and s.findings[0].for_s > 7)
    recorder.popen.send_signal(signal.SIGINT)
    assert recorder.popen.wait(30) == 0
    lines = dltop("replay", path, "--json").stdout
    assert [json.loads(line)["state"] for line in lines.splitlines()][-1] == "stalled"
    assert path.stat().st_size < len(lines) / 6
    assert "sample 77" in dltop("report", path).stdout
    assert "exists" in refusal("record", "--pid", child.pid, path)
