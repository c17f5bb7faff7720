"""What `report` finds among run files and their copies, and which of them are pruned first."""

import json
import os
import time
from pathlib import Path

import pytest
from weeks import SECOND, MadeUpRun, stretch

from dltop.collect.jobs import left_behind
from dltop.probes import procfs
from dltop.record import clock, copies, folder, pruning
from dltop.record.documents import About, SavedFailure
from dltop.record.format2 import HEADER

FINE = (100, {})


@pytest.fixture
def ran(monkeypatch, runs):
    """Leaves a run's copy, or else its file, as if it had been last heard from `ago` seconds ago."""
    monkeypatch.setattr(left_behind, "_writer_of", lambda run: None)  # this process holds them all open
    monkeypatch.setattr(folder, "in_use", lambda path: False)

    def leave(pid, ago=500, how="well", parts=(FINE,), copy=True, provisional=False, **about):
        run = MadeUpRun()
        path = Path(run.end(stretch(*parts), killed=how not in ("well", "raised")))
        header, words = run.file.header, run.file.header.words
        header.write("about", About(**{"host": "node1", "argv": ("train.py",), "folder": str(runs), **about}))
        words[HEADER.pid], words[HEADER.alive_at] = pid, words[HEADER.heartbeat]
        words[HEADER.started_wall] = int((time.time() - ago) * SECOND) - words[HEADER.heartbeat]
        words[HEADER.gone_at] = 0 if how == "running" else words[HEADER.heartbeat]
        words[HEADER.exit_seen], words[HEADER.provisional] = how != "running", provisional
        if how == "raised":
            header.write("ending", SavedFailure("exit", 0, exception="ValueError", message="loss is NaN"))
        if copy:
            copies.write(copies.place(), path.name, path.read_bytes())
            path.unlink()
            path = Path(copies.place(), path.name + ".gz")
        os.utime(path, (time.time() - ago,) * 2)
        return path

    return leave


@pytest.fixture
def report(command):
    return lambda *arguments, **options: json.loads(command("report", "--json", *arguments, **options).out)


def prune_copies():
    copies.prune(copies.place(), copies.most_bytes())


def pids(rows):
    return [row["pid"] for row in rows]


def test_a_login_node_finds_all_ranks_of_all_hosts(ran, report, monkeypatch, tmp_path):
    job = {"world_size": 4, "job": "SLURM_JOB_ID=77 MASTER_ADDR=node1", "slurm_jobs": ("77",)}
    for number in range(4):
        ran(10 + number % 2, how="raised" if number == 3 else "killed", rank=number, host=f"node{number // 2}", **job)
    ran(99, ago=9000, slurm_jobs=("76",))
    monkeypatch.setenv("DLTOP_DIR", str(tmp_path / "only on the nodes"))
    for arguments in ((), ("--slurm", 77)):
        found = report(*arguments)
        assert [(rank["rank"], rank["host"]) for rank in found["ranks"]] == [(n, f"node{n // 2}") for n in range(4)]
        assert (found["state"], found["findings"][0]["rank"]) == ("crashed", 3)
    assert pids(report("--slurm", 76)["ranks"]) == [99]
    assert [(row["ranks"], row["slurm_job"]) for row in report("--list")["runs"]] == [(4, "77"), (1, "76")]


def test_a_script_with_a_new_run_folder_never_gets_another_run(ran, command, monkeypatch, tmp_path):
    ran(10)
    monkeypatch.setenv("DLTOP_DIR", str(tmp_path))
    assert "dltop report --list" in command("report", status=1).err
    assert "train.py" in command("report", "--list").out


def test_the_run_that_just_ended_here_beats_one_that_goes_on_elsewhere(ran, report):
    ran(10, ago=1, how="running")
    ran(11, ago=4000, host=os.uname().nodename)
    assert pids(report()["ranks"]) == [10]
    ran(12, ago=60, host=os.uname().nodename)
    assert pids(report()["ranks"]) == [12]


def test_a_fresh_copy_of_a_running_job_is_no_crash_and_a_stale_one_says_what_is_known(ran, command, report):
    fresh = ran(10, ago=20, how="running")
    assert "RUNNING  the job still ran on node1" in command("report", fresh, "--fail-on", "crashed,hung").out
    hung = ran(11, ago=20, how="running", parts=(FINE, (60, {"waits": 1, "still": {"loader": "train", "worker": 0}})))
    assert report(hung, "--fail-on", "stalled", status=3)["findings"][0]["code"] == "worker-blocked"
    assert "still ran when it was last copied" in report(ran(12, ago=900, how="running"))["ranks"][0]["notes"][0]
    assert [row["state"] for row in report("--list")["runs"]] == ["running", "running", "gone"]


def test_a_sweep_has_every_trial_with_failed_ones_first(ran, command, report):
    parent = {"ancestors": (4194400, 1), "ancestor_starts": (500, 0)}
    for pid, how in enumerate(["well", "raised", "well", "killed", "well"], 10):
        ran(pid, ago=3000 - 200 * pid, how=how, **parent)
    ran(9, ago=9000, how="raised", **parent | {"ancestor_starts": (3, 0)})  # under an earlier process with that PID
    sweep = report("--pid", 4194400, "--fail-on", "crashed", status=3)
    assert (pids(sweep["trials"]), pids(sweep["ranks"])) == ([13, 11, 14, 12, 10], [13])
    text = command("report", "--pid", 4194400).out
    assert "5 runs, 2 failed" in text and "ValueError: loss is NaN" in text
    assert command("report", "--pid", 4194400, "--markdown").out.count("| FAILED |") == 2


def test_torchruns_attempts_are_one_job_that_ended_as_the_last_did(ran, report):
    for pid, how in ((10, "raised"), (11, "well")):
        ran(pid, ago=3000 - 200 * pid, how=how, ancestors=(4194400,), ancestor_starts=(5,), elastic=True)
    assert (lambda found: (found["state"], found["trials"]))(report("--pid", 4194400)) == ("finished", [])


def test_an_array_is_a_sweep_and_each_task_has_its_own_report(ran, report):
    for task in range(3):
        ran(10 + task, ago=900 - task, slurm_jobs=(str(101 + task), f"100_{task}"))
    assert len(report("--slurm", 100)["trials"]) == 3 and pids(report("--slurm", "100_1")["ranks"]) == [11]


def test_two_containers_with_the_same_pids_are_told_apart(ran, report):
    same = {"boot": clock.boot_id(), "host": os.uname().nodename, "ancestors": (4194400,), "ancestor_starts": (5,)}
    ran(4194401, ago=50, pid_space=procfs.pid_space(), **same)
    ran(4194401, ago=10, how="raised", pid_space="another", **same)
    for pid in (4194400, 4194401):
        assert (lambda found: (found["state"], found["trials"]))(report("--pid", pid)) == ("finished", [])


def test_the_ranks_of_two_containers_are_two_jobs(ran, report):
    for space in "ab":
        ran(7, rank="ab".index(space), world_size=2, job="MASTER_ADDR=localhost MASTER_PORT=29500", pid_space=space)
    assert [row["ranks"] for row in report("--list")["runs"]] == [1, 1]


def test_a_task_that_failed_in_its_start_up_is_not_hidden_by_one_that_ran(ran, report):
    ran(10, slurm_jobs=("101", "100_0"))
    ran(11, how="raised", provisional=True, slurm_jobs=("102", "100_1"))
    assert [row["state"] for row in report("--slurm", 100)["trials"]] == ["crashed", "finished"]


def test_a_report_fits_two_screens_however_much_happened(ran, command):
    spells = [(60, {}), (30, {"waits": 0.7})] * 30
    for number in range(8):
        ran(10 + number, how="killed", parts=spells, rank=number, world_size=8, job="MASTER_ADDR=node1")
    text, markdown = command("report").out, command("report", "--markdown").out
    assert len(text.splitlines()) <= 48 and len(markdown.splitlines()) <= 48
    order = ["CRASHED", "─ Time", "─ Incidents, the costliest 5 of 20", "would have saved most"]
    assert sorted(order, key=text.index) == order


@pytest.mark.parametrize("copy", [False, True])
def test_failures_are_pruned_last_but_never_push_out_the_newest(ran, runs, monkeypatch, copy):
    monkeypatch.setattr(copies, "MOST_FILES", 6)
    monkeypatch.setattr(pruning, "DEAD_RUNS_KEPT", 6)
    prune = prune_copies if copy else lambda: pruning.prune(str(runs))
    files = [ran(n, 900 - n, "raised" if n in (0, 2) else "well", copy=copy) for n in range(10)]
    prune()
    assert [n for n, file in enumerate(files) if file.exists()] == [0, 2, 6, 7, 8, 9]
    files += [ran(n, 900 - n, "killed" if n < 17 else "well", copy=copy) for n in range(10, 18)]
    prune()
    assert [n for n, file in enumerate(files) if file.exists()] == [12, 13, 14, 15, 16, 17]


def test_copies_stay_within_their_bytes_and_other_files_are_left(ran, monkeypatch):
    monkeypatch.setenv("DLTOP_KEEP", "1")
    for number in range(5):
        copies.write(copies.place(), f"run-{number}-00000000.dltop", os.urandom(300_000))
    (notes := Path(copies.place(), "notes.part")).touch()
    (abandoned := Path(copies.place(), "run-1-00000001.dltop.part")).touch()
    for path in (notes, abandoned):
        os.utime(path, (0, 0))
    prune_copies()
    assert len(folder.run_files(copies.place())) == 3 and notes.exists() and not abandoned.exists()


@pytest.mark.parametrize(("text", "mib"), [("", 256), ("0", 0), (" Off ", 0), ("50", 50), ("50 MB", 50), ("2G", 2048)])
def test_the_limit_as_people_type_it(monkeypatch, text, mib):
    monkeypatch.setenv("DLTOP_KEEP", text)
    assert copies.most_bytes() == mib << 20
