"""`dltop guard` and `dltop run --guard`, on real jobs."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import psutil
import pytest
from harness import (
    DLTOP,
    HOOKED,
    ROOT,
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

from dltop.record import copies, folder


def guard_of(pid):
    def find():
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if {"guard", f"--pid={pid}"} <= set(process.cmdline()) and process.name() != "sh":
                    return process
        return None

    return until(find)


@pytest.fixture
def guarded(spawn, tmp_path):
    """Starts a command under `dltop run --guard`, with its stderr in a file."""

    def start(command, *options, **more):
        with open(tmp_path / "stderr", "wb") as stderr:
            child = spawn([*DLTOP, "run", "--guard", *options, "--", *command], stderr=stderr, cwd=tmp_path, **more)
        child.guard, child.log = guard_of(child.pid), (tmp_path / "stderr").read_text
        return child

    return start


def recipe(words):
    """The options of the `dltop run` in the manual that has these words."""
    manual = (ROOT / "docs/overnight.md").read_text()
    (block,) = [block for block in re.findall(r"```sh\n(.*?)```", manual, re.DOTALL) if words in block]
    listing = run(["bash", "-c", f'dltop() {{ printf "%s\\0" "$@"; }}; srun() {{ "$@"; }}; {block}']).stdout.split("\0")
    return listing[listing.index("--guard") + 1 : listing.index("--")]


@pytest.mark.slow
def test_a_night_that_goes_wrong_gives_one_alert_and_a_report_of_it_all(guarded, runs, tmp_path):
    child = guarded(script("overnight.py"), "--exec", "cat >> alerts")
    child.line("READY")
    told = {}
    with watching(child.pid) as feed:  # only to tell how long each part has lasted
        for mode, seconds in (("fine", 20), ("slow", 25), ("fine", 30)):
            child.tell(mode)
            told[mode] = told.get(mode) or time.time()
            end = time.time() + seconds
            last = snapshot_where(feed, lambda snapshot, end=end: snapshot.time > end)
    assert [past.finding.frame.function for past in last.earlier if past.lost_s] == ["read_from_cold_storage"]
    child.tell("hang")
    until(lambda: "the command exited with status 0" in child.log(), explain=child.log)
    child.stop()
    shutil.rmtree(runs)
    until(lambda: has_ended(child.guard))
    (alert,) = map(json.loads, (tmp_path / "alerts").read_text().splitlines())
    assert alert["state"] == "hung" and child.log().count("ALERT") == 1 and "wait_for_ever" in child.log()
    report = dltop_json("report")
    slow, hang, death = report["earlier"]
    assert [past["finding"]["state"] for past in (slow, hang, death)] == ["slow", "hung", "crashed"]
    assert (slow["first_at"], slow["last_at"]) == pytest.approx((told["slow"], told["slow"] + 25), abs=10)
    assert hang["finding"]["frame"]["function"] == "wait_for_ever"
    assert report["ranks"][0]["loaders"][0]["slowest_samples"][0]["sample"] == hang["finding"]["sample"]
    text = dltop("report").stdout
    assert text.index("CRASHED") < text.index("read_from_cold_storage") < text.index("would have saved most")


def test_the_job_keeps_its_pid_signals_and_status_and_has_no_child(guarded):
    code = """
import dltop, os, signal, sys
list(dltop.watch(range(3)))
try:
    os.wait()
except ChildProcessError:
    print("READY", os.getpid(), open("/proc/self/status").read().split("SigBlk")[1].split("Cap")[0].split(), flush=True)
input()
sys.exit(7)
"""
    plain = run([sys.executable, "-c", code], status=1, env={"DLTOP_KEEP": "0"}).stdout.split(maxsplit=2)[2]
    for kills_the_guard in (False, True):
        child = guarded([sys.executable, "-c", code])
        assert child.line("READY") == f"{child.pid} {plain.strip()}"
        if kills_the_guard:
            child.guard.kill()
        child.tell()
        assert child.popen.wait() == 7
        until(lambda child=child: has_ended(child.guard))
        assert ("exited with status 7" in child.log()) != kills_the_guard


def test_a_command_that_fails_or_hangs_does_not_stop_it_and_recoveries_are_logged(spawn, tmp_path):
    job = spawn([*DLTOP, "run", *script("overnight.py")])
    job.line("READY")
    command = "mkdir first || { echo no luck $DLTOP_CODE; exit 9; }; exec sleep 600"
    guard = spawn([*DLTOP, "guard", "--pid", job.pid, "--stall-after", "2", "--exec", command], cwd=tmp_path)

    def logs(words):
        until(lambda: words in guard.line())

    logs("watching for crashed, hung")
    job.tell("hang")
    logs("ALERT hung (worker-blocked)")
    logs("wait_for_ever")
    job.tell("fine")
    logs("recovered")
    job.tell("hang")
    logs("exited with status 9")
    logs("no luck worker-blocked")


def test_the_recipe_for_a_webhook_sends_the_jobs_text_as_text(guarded, tmp_path):
    if not shutil.which("jq") or not shutil.which("curl"):
        pytest.skip("needs jq and curl")
    posted = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            posted.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        environment = {"WEBHOOK_URL": f"http://127.0.0.1:{server.server_port}/", "no_proxy": "127.0.0.1"}
        child = guarded(script("overnight.py", "raise"), *recipe("curl"), env=environment)
        until(lambda: has_ended(child.guard))
    assert "ValueError: the loss is NaN; $(touch hacked)" in posted[0]["text"] and not (tmp_path / "hacked").exists()


@pytest.mark.slow
def test_the_recipe_for_slurm_spares_a_long_checkpoint_and_requeues_a_hang(guarded, tmp_path):
    (tmp_path / "scontrol").write_text('#!/bin/sh\necho "$@" >> asked\n')
    (tmp_path / "scontrol").chmod(0o755)
    options = recipe("scontrol")
    options[options.index("--after") + 1] = "15"
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "4242"}
    child = guarded(script("overnight.py"), *options, env=environment)
    child.line("READY")
    with watching(child.pid) as feed:
        child.tell("stand")  # like a save that shows no sign of work
        first = snapshot_where(feed, lambda snapshot: snapshot.state == "hung")
        snapshot_where(feed, lambda snapshot: snapshot.time > first.time + 5)
        child.tell("fine")
        snapshot_where(feed, lambda snapshot: snapshot.time > first.time + 22)
    assert not (tmp_path / "asked").exists()
    child.tell("hang")
    until(lambda: "the command exited" in child.log())
    assert (tmp_path / "asked").read_text() == "requeue 4242\n"


def test_an_alert_goes_out_while_the_jobs_stderr_is_full(spawn, tmp_path):
    reading, writing = os.pipe2(os.O_NONBLOCK)
    with suppress(BlockingIOError):
        while True:
            os.write(writing, bytes(4096))
    os.set_blocking(writing, True)
    options = ["--guard", "--stall-after", "2", "--exec", "touch alerted"]
    child = spawn([*DLTOP, "run", *options, *script("overnight.py")], stderr=writing, cwd=tmp_path)
    guard = guard_of(child.pid)
    child.line("READY")
    child.tell("hang")
    until((tmp_path / "alerted").exists)
    child.stop()
    until(lambda: has_ended(guard))
    os.close(reading), os.close(writing)


def test_it_waits_for_a_script_to_start_its_python_and_ends_with_one_that_never_does(guarded):
    child = guarded(["sh", "-c", 'read go; "$@"; read go', "sh", *script("overnight.py", "raise")])
    child.tell()
    until(lambda: "ALERT crashed" in child.log(), explain=child.log)
    child = guarded(["cat"])
    child.popen.send_signal(signal.SIGINT)
    until(lambda: has_ended(child.guard))
    assert "ALERT" not in child.log() and "has ended, and how is not known" in child.log()


@pytest.mark.parametrize(("line", "error"), [("import no_such", "ModuleNotFoundError"), ("def f(:", "SyntaxError")])
def test_a_crash_before_torch_is_imported_gives_an_alert_and_a_report(tmp_path, runs, line, error):
    (tmp_path / "train.py").write_text(f"\n{line}\nimport torch\n")
    command = [sys.executable, tmp_path / "train.py"]
    assert run([*HOOKED, *command], status=1).stderr == run(command, status=1).stderr
    until(lambda: folder.run_files(copies.place()))
    shutil.rmtree(runs)
    (finding,) = dltop_json("report")["findings"]
    assert finding["state"] == "crashed" and error in finding["summary"]
    assert dltop("run", "--guard", *command, status=1).stderr.count("ALERT crashed") == 1


def test_a_python_that_a_script_only_tries_is_no_crash(runs):
    tried = dltop("run", "--guard", "sh", "-c", '"$0" -c "import no_such" || echo without it', sys.executable)
    assert "ModuleNotFoundError" in tried.stderr and "ALERT" not in tried.stderr and not runs.exists()


def test_a_trial_that_fails_between_two_looks_gets_one_alert(guarded):
    code = """
import dltop, multiprocessing
def trial(rate):
    for number in dltop.watch(range(3)):
        1 / rate
input()
for rate in (1, 0, 2):
    process = multiprocessing.get_context("fork").Process(target=trial, args=(rate,))
    process.start(), process.join()
"""
    child = guarded([sys.executable, "-c", code])
    child.tell()
    until(lambda: has_ended(child.guard))
    assert child.log().count("ALERT crashed") == 1 and "recovered" not in child.log()


def test_without_the_hook_it_does_not_call_an_end_finished(spawn):
    job = spawn(script("overnight.py"))
    job.line("READY")
    guard = spawn([*DLTOP, "guard", "--pid", job.pid])
    until(lambda: "the job has no hook" in guard.line())
    job.popen.kill()
    job.popen.wait()
    assert guard.line().endswith("the job has ended, and how is not known")


def test_the_command_runs_though_the_jobs_stderr_is_closed(tmp_path):
    command = [*DLTOP, "run", "--guard", "--exec", f"touch {tmp_path}/alerted", *script("overnight.py", "raise")]
    run(["sh", "-c", 'exec "$@" 2>&-', "sh", *command], status=1)
    until((tmp_path / "alerted").exists)


def test_a_guard_that_comes_after_the_crash_still_raises_the_alarm(spawn):
    child = spawn([*DLTOP, "run", *script("overnight.py", "raise")], stderr=subprocess.DEVNULL)
    child.popen.wait()
    assert "ALERT crashed" in dltop("guard", "--pid", child.pid, "--after", "1h").stdout
    assert "add --guard" in refusal("run", "--exec", "true", "true", status=2)
    assert "no run file" in refusal("guard", "--pid", 4194305)
    assert "dltop guard" in " ".join(dltop("--help").stdout.partition("--fail-on STATES  ")[2].split()[:40])


def test_ctrl_c_is_no_crash_and_the_report_names_it(guarded):
    child = guarded(script("overnight.py"))
    child.line("READY")
    child.popen.send_signal(signal.SIGINT)
    until(lambda: has_ended(child.guard))
    assert "ALERT" not in child.log()
    assert all("stopped by Ctrl-C" in dltop("report", *flags).stdout for flags in ([], ["--list"]))
