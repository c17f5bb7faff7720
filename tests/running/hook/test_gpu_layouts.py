"""GPU idle is right or absent, however the job lays its work out, and a CUDA error stays the job's."""

import psutil
import pytest
from harness import HOOKED, JOBS, dltop_json, python, run, script, until

TRAINERS = ["lightning_ddp", "fsdp2", "reduce_overhead", "timm_prefetcher"]
ERROR = "CUDA error: device-side assert triggered"


def rank_after(*layouts):
    done = run([*HOOKED, *script("fake_gpu_layouts.py", *layouts)])
    assert done.stdout == "VIOLATIONS []\n" and "dltop" not in done.stderr
    return dltop_json("report")["ranks"][0]


def test_trainers_with_side_streams_have_their_gaps_and_two_devices_have_none():
    *loaders, on_both = rank_after(*TRAINERS, "both_devices")["loaders"]
    assert [loader["name"] for loader in loaders] == TRAINERS and on_both["gpu_idle"] is None
    for loader in loaders:
        waits = loader["stage_ms"]["wait"] / (loader["stage_ms"]["wait"] + loader["stage_ms"]["outside"])
        assert loader["gpu_idle"]["run_fraction"] == pytest.approx(waits, abs=0.15)


def test_the_training_device_is_timed_and_named_though_another_is_current():
    rank = rank_after("second_device_covered", "second_device_starved", "second_device_alone")
    covered, *starved = rank["loaders"]
    assert covered["gpu_idle"]["run_fraction"] < 0.05 and covered["stage_ms"]["wait"] >= 20
    assert all(
        loader["gpu_idle"]["longest_s"] >= 0.02 and loader["gpu_idle"]["run_fraction"] > 0.3 for loader in starved
    )
    assert rank["gpu"]["uuid"].startswith("00000000")


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_late_cuda_error_reaches_the_job_at_its_own_call_and_is_a_crash(workers):
    done = run([*HOOKED, *script("fake_gpu.py", "failing", workers, "syncs")], status=1)
    assert done.stderr.endswith(f"RuntimeError: {ERROR}\n") and "dltop" not in done.stderr
    assert "in synchronize" in done.stderr
    report = dltop_json("report")
    (loader,) = report["ranks"][0]["loaders"]
    assert report["state"] == "crashed" and ERROR in report["findings"][0]["summary"]
    assert (loader["batches"], loader["gpu_idle"]) == (13, None)


@pytest.mark.slow
def test_a_job_that_never_meets_its_cuda_error_ends_as_it_would_have():
    assert run([*HOOKED, *script("fake_gpu.py", "failing", 0, "ends")]).stderr == ""
    report = dltop_json("report")
    assert (report["state"], report["ranks"][0]["loaders"][0]["batches"]) == ("finished", 15)


SIGNALLED = """
import signal, sys, dltop
sys.path.insert(0, sys.argv[1])
import fake_cuda
fake_cuda.install()
def handler(number, frame):
    raise RuntimeError("the job's own")
signal.signal(signal.SIGUSR1, handler)
fake_cuda.Event.query = lambda event: signal.raise_signal(signal.SIGUSR1)
list(dltop.watch(range(20)))
"""


def test_what_a_signal_handler_raises_inside_a_cuda_call_is_still_the_jobs():
    assert python(SIGNALLED, JOBS, status=1).stderr.endswith("RuntimeError: the job's own\n")


def test_the_stand_ins_sync_spins(spawn):
    child = spawn(script("fake_gpu.py", "hanging"))
    child.line("READY")
    process = psutil.Process(child.pid)
    before = process.cpu_times().user
    until(lambda: process.cpu_times().user > before + 0.3)
    assert process.status() == psutil.STATUS_RUNNING
