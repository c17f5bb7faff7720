"""The copy of a run in the home folder."""

import os
import shutil
import signal
import stat
import sys
from pathlib import Path

import psutil
import pytest
from harness import DLTOP, HOOKED, dltop, dltop_json, has_ended, python, run, script, until
from isolation import needs_namespaces, with_tmpfs

from dltop.collect.jobs import runs as headers
from dltop.record import copies

WAITS = "import dltop, sys; list(dltop.watch(range(3))); print('READY', flush=True); exec(input())"


def keeper_of(pid):
    listed = psutil.process_iter(["cmdline"])
    return next(
        p for p in listed if (words := p.info["cmdline"]) and "dltop_keeper" in str(words) and words[-1] == str(pid)
    )


def kept():
    return list(Path(copies.place()).glob("*.gz"))


@pytest.mark.parametrize(
    ("ending", "state", "words"),
    [
        ("pass", "finished", "3 batches"),
        ("sys.exit(5)", "crashed", "exited with status 5"),
        ("1 / 0", "crashed", "ZeroDivisionError"),
        ("import os; os.killpg(0, 9)", "crashed", "ended abruptly"),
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
    until(lambda: (words := headers.read(str(kept()[0])).words).alive_at - words.batch_at > 11e9, seconds=25)
    shutil.rmtree(runs)
    assert dltop_json("report")["state"] == "hung"  # the copy leads to the job, which still runs
    keeper.kill()
    child.stop()
    codes = [past["finding"]["code"] for past in dltop_json("report")["earlier"]]
    assert codes == ["worker-blocked", "job-died"]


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


def test_a_hung_home_folder_holds_up_neither_the_job_nor_its_output(spawn, runs):
    """Opening a FIFO that nobody reads blocks as a dead mount does."""
    child = spawn([sys.executable, "-c", WAITS])
    child.line("READY")
    keeper, (file,) = keeper_of(child.pid), runs.iterdir()
    os.makedirs(copies.place(), exist_ok=True)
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


@pytest.mark.parametrize(
    ("code", "environment"),
    [("", {"DLTOP_KEEP": "0"}), ("import ctypes; ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)", {})],
    ids=["turned off", "it would become the job's child"],
)
def test_no_keeper_is_started(spawn, code, environment):
    child = spawn([sys.executable, "-c", f"{code}\n{WAITS}"], env=environment)
    child.line("READY")
    with pytest.raises(StopIteration):
        keeper_of(child.pid)


def test_a_crash_before_the_first_loader_is_kept_too(runs):
    python("import torch; raise MemoryError('no room for the model')", status=1)
    shutil.rmtree(runs)
    until(kept)
    assert "no room for the model" in dltop("report").stdout
