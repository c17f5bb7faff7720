import shutil

import pytest
import torch
from harness import HOOKED, JOBS, dltop_json, run, script, snapshot_where, told, watching


def loader_after(*arguments):
    done = run([*HOOKED, *script("fake_gpu.py", *arguments)])
    _, events, _, violations = done.stdout.splitlines()[-1].split()
    assert violations == "0" and "dltop" not in done.stderr
    return dltop_json("report")["ranks"][0]["loaders"][0], int(events)


def test_a_wait_with_nothing_queued_is_a_gap():
    loader, events = loader_after("exposed")
    assert loader["gpu_idle"]["run_fraction"] == pytest.approx(loader["run"]["wait_fraction"], abs=0.05)
    assert loader["gpu_idle"]["longest_s"] >= 0.03
    assert any(0.2 < (share or 0) < 0.8 for share in loader["timeline"]["gpu_idle"])
    assert events <= 6  # they are pooled


def test_a_wait_behind_queued_work_is_not():
    loader, _ = loader_after("hidden")
    assert loader["run"]["wait_fraction"] > 0.3 and loader["gpu_idle"]["run_fraction"] < 0.08


def test_the_wait_for_the_first_batch_is_no_gap():
    assert loader_after("slow_to_start")[0]["gpu_idle"]["longest_s"] < 1


def test_nothing_is_touched_during_graph_capture():
    assert loader_after("capturing")[0]["gpu_idle"] is not None


def test_no_context_is_made_for_the_events():
    loader, events = loader_after("no_context")
    assert (loader["gpu_idle"], events) == (None, 0)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="the stand-in for pinning fits newer torch")
@pytest.mark.parametrize("workers", [0, 2])
def test_pinning_is_timed(workers):
    loader, _ = loader_after("pinning", workers)
    assert loader["settings"]["pin_memory"] and 20 <= loader["stage_ms"]["pin"] < 60


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler for the fake NVML library")
def test_nvml_overrules_the_events_of_a_job_that_computes_on_a_side_stream(spawn, tmp_path, monkeypatch):
    def long_enough(snapshot):
        assert snapshot.state in ("starting", "healthy"), told(snapshot)
        return len(snapshot.ranks[0].history) >= 4

    run(["cc", "-shared", "-fPIC", "-DBUSY", "-o", tmp_path / "libnvidia-ml.so.1", JOBS / "fake_nvml.c"])
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    child = spawn([*HOOKED, *script("fake_gpu.py", "runs_ahead", "side")])
    child.line("READY")
    with watching(child.pid) as feed:
        snapshot_where(feed, long_enough)
    child.stop()
    report = dltop_json("report")
    (loader,) = report["ranks"][0]["loaders"]
    assert loader["wait_fraction"] > 0.3 and "slow" not in [past["finding"]["state"] for past in report["earlier"]]
    assert (loader["gpu_idle"]["source"], loader["gpu_idle"]["run_fraction"]) == ("nvml", pytest.approx(0.02, abs=1e-3))
