"""The copy of a run in the home folder."""

import os
import shutil
import signal
import stat
import struct
import sys
from pathlib import Path

import pytest
from harness import DLTOP, HOOKED, dltop, dltop_json, has_ended, keeper_of, python, run, script, until
from isolation import needs_namespaces, with_tmpfs

from dltop.collect.jobs import runs as headers
from dltop.probes import procfs
from dltop.record import copies, life
from dltop.record.format2 import HEADER
from dltop.record.writer import HEADER_OFFSET

WAITS = "import dltop, sys; list(dltop.watch(range(3))); print('READY', flush=True); exec(input())"


def kept():
    return list(Path(copies.place()).glob("*.gz"))


@pytest.mark.parametrize(
    ("ending", "state", "words"),
    [
        ("pass", "finished", "3 batches"),
        ("sys.exit(5)", "crashed", "exited with status 5"),
        ("1 / 0", "crashed", "ZeroDivisionError"),
        ("import os; os.killpg(0, 9)", "crashed", "killed by SIGKILL"),
        ("import ctypes; ctypes.string_at(0)", "crashed", "killed by SIGSEGV"),
        ("import os; os.kill(os.getpid(), 15)", "finished", "ended by SIGTERM"),
    ],
)
def test_the_copy_has_how_the_job_ended_once_shared_memory_is_wiped(spawn, runs, ending, state, words):
    child = spawn([sys.executable, "-c", WAITS])
    child.line("READY")
    keeper = keeper_of(child.pid)
    shutil.rmtree(runs)
    child.tell(ending)
    until(lambda: has_ended(keeper))
    (copy,) = Path(copies.place()).iterdir()
    assert (stat.S_IMODE(copy.stat().st_mode), stat.S_IMODE(copy.parent.stat().st_mode)) == (0o600, 0o700)
    assert dltop_json("report")["state"] == state and words in dltop("report", "--pid", child.pid).stdout


def test_a_hang_is_in_the_copy_even_if_the_keeper_dies_with_the_job(spawn, runs):
    child = spawn([*HOOKED, *script("overnight.py")])
    child.line("READY")
    keeper = keeper_of(child.pid)
    until(kept)
    child.tell("hang")
    until(lambda: (words := headers.read(str(kept()[0])).words).alive_at - words.batch_at > 11e9, seconds=30)
    shutil.rmtree(runs)
    assert dltop_json("report")["state"] == "stalled"  # the copy leads to the job, which still runs
    keeper.kill()
    child.stop()
    report = dltop_json("report")
    assert (report["state"], [past["finding"]["code"] for past in report["earlier"]]) == ("gone", ["worker-blocked"])


def test_the_keeper_outlives_the_signals_that_a_scheduler_sends_to_all(spawn):
    child = spawn([sys.executable, "-c", WAITS])
    child.line("READY")
    keeper = keeper_of(child.pid)
    until(kept)
    for number in (signal.SIGUSR1, signal.SIGTERM):
        keeper.send_signal(number)
    child.popen.terminate()
    until(lambda: has_ended(keeper))
    assert headers.read(str(kept()[0])).words.gone_at > 0


def test_a_hung_home_folder_holds_up_neither_the_job_nor_its_output_for_long(spawn, runs):
    """Opening a FIFO that nobody reads blocks as a dead mount does."""
    child = spawn([sys.executable, "-c", WAITS])
    child.line("READY")
    keeper, (file,) = keeper_of(child.pid), runs.iterdir()
    until(kept)
    os.mkfifo(Path(copies.place(), file.name + copies.PART_SUFFIX))
    child.tell("pass")
    try:
        assert (child.popen.stdout.read(), child.popen.wait()) == (b"", 0)
        assert dltop_json("report")["state"] == "finished" and not has_ended(keeper)
    finally:
        keeper.kill()


@needs_namespaces
@pytest.mark.parametrize(("options", "words"), [("size=4k", "No space left"), ("ro", "Read-only")])
def test_a_full_or_read_only_home_folder_is_only_noted(spawn, options, words):
    child = spawn([*with_tmpfs(os.environ["XDG_STATE_HOME"], options), sys.executable, "-c", WAITS])
    child.line("READY")
    until(lambda: words in dltop("report", "--pid", child.pid).stdout)
    child.tell("pass")
    assert child.popen.wait() == 0


@needs_namespaces
def test_a_run_folder_that_has_filled_is_named(runs):
    runs.mkdir()
    steps = '"$1" -c "import dltop; list(dltop.watch(range(3)))"; "$@" report'
    done = run([*with_tmpfs(runs, "size=1m"), "sh", "-c", steps, "sh", *DLTOP], env={"DLTOP_KEEP": "0"}, status=1)
    assert f"{runs} has filled up" in done.stderr.splitlines()[-1]


def test_with_the_copy_turned_off_the_keeper_still_sees_the_end(spawn):
    child = spawn([sys.executable, "-c", WAITS], env={"DLTOP_KEEP": "0"})
    child.line("READY")
    keeper = keeper_of(child.pid)
    child.popen.kill()
    until(lambda: has_ended(keeper))
    assert "SIGKILL" in dltop("report").stdout and not kept()


ADOPTS = "import ctypes, os, sys; ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)\n"
TRIALS = """
trial = "import dltop, os, sys; list(dltop.watch(range(3))); sys.argv[1] == '1' and os.kill(os.getpid(), 9)"
for number in range(3):
    started = os.spawnv(os.P_NOWAIT, sys.executable, [sys.executable, "-c", trial, str(number)])
    assert os.wait()[0] == started
"""
NO_CHILD = """
try:
    sys.exit(f"it met {os.wait()}")
except ChildProcessError:
    pass
"""
CONTAINER = ["unshare", "--pid", "--fork", "--mount-proc"]


@pytest.mark.parametrize(
    ("launcher", "code", "runs_kept"),
    [
        (HOOKED, ADOPTS + TRIALS + NO_CHILD, 3),
        ([], ADOPTS + TRIALS, 3),
        ([], ADOPTS + "import dltop; list(dltop.watch(range(3)))" + NO_CHILD, 1),
        pytest.param([*CONTAINER, *HOOKED], ADOPTS + TRIALS + NO_CHILD, 3, marks=needs_namespaces),
    ],
    ids=["under dltop run", "only its trials have the hook", "it is the job itself", "first in its container"],
)
def test_a_process_that_adopts_orphans_never_meets_the_keeper(launcher, code, runs_kept):
    run([*launcher, sys.executable, "-c", code])
    until(lambda: len(kept()) == runs_kept)


def test_a_launcher_that_waits_for_every_child_does_not_wait_for_ever():
    run([sys.executable, "-c", ADOPTS + TRIALS + "while True: os.wait()"], status=1)


def test_a_job_that_mocks_subprocess_does_not_see_the_keeper_start():
    code = """
import dltop
from unittest import mock
with mock.patch("subprocess.run") as run, mock.patch("subprocess.Popen") as popen, mock.patch("socket.socket") as made:
    list(dltop.watch(range(3)))
assert not (run.called or popen.called or made.called)
"""
    python(code, hooked=False)
    until(kept)


@needs_namespaces
@pytest.mark.parametrize("launcher", [[], HOOKED])
def test_the_last_copy_has_the_status_before_a_container_ends(runs, launcher):
    run([*CONTAINER, *launcher, sys.executable, "-c", "import dltop; list(dltop.watch(range(3))); exit(3)"], status=3)
    shutil.rmtree(runs)
    assert "exited with status 3" in dltop("report").stdout


def test_the_mutex_tells_of_a_death_while_proc_still_has_the_status(spawn, runs):
    """Before Linux 6.15, that is the only way to learn it from a parent that waits."""
    child = spawn([sys.executable, "-c", f"held = b'x' * (1 << 30); {WAITS}"])
    child.line("READY")
    keeper_of(child.pid).kill()
    (file,), seen = runs.iterdir(), []
    file.chmod(0o600)
    with open(file, "r+b") as opened:
        life.on_release(opened.fileno(), lambda: seen.append(procfs.stat(child.pid)))
    child.popen.kill()
    child.popen.wait()
    assert until(lambda: seen)[0].wait_status == signal.SIGKILL


def test_the_record_follows_a_wall_clock_that_is_set(spawn, runs):
    child = spawn([sys.executable, "-c", WAITS])
    child.line("READY")
    (file,) = runs.iterdir()
    file.chmod(0o600)
    began = headers.read(str(file)).started_wall
    with open(file, "r+b") as opened:  # as if the clock had been an hour behind
        os.pwrite(opened.fileno(), struct.pack("q", int((began - 3600) * 1e9)), HEADER_OFFSET + HEADER.started_wall * 8)
    assert not dltop_json("report", "--pid", child.pid)["ended"]
    until(lambda: abs(headers.read(str(file)).started_wall - began) < 1)


def test_a_crash_before_the_first_loader_is_kept_too(runs):
    python("import torch; raise MemoryError('no room for the model')", status=1)
    shutil.rmtree(runs)
    until(kept)
    assert "no room for the model" in dltop("report").stdout
