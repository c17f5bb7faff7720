"""Traces, metrics, Markdown and comparisons."""

import itertools
import json
import shutil
import subprocess

import pytest
from harness import DLTOP, HOOKED, ROOT, dltop, dltop_json, refusal, run, scrape, script, until
from prometheus_client.parser import text_string_to_metric_families


def test_a_trace_has_a_track_for_the_loop_each_worker_and_the_gpu(tmp_path):
    run([*HOOKED, *script("fake_gpu.py", "exposed", 20, 2)])
    pid = dltop_json("report")["ranks"][0]["pid"]
    for _ in range(2):
        dltop("export", "--trace", tmp_path / "trace.json", "--pid", pid)
    (tmp_path / "train.py").write_text("print(1)")
    assert "exists" in refusal("export", "--trace", tmp_path / "train.py", "--pid", pid)
    assert (tmp_path / "train.py").read_text() == "print(1)"
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    assert list(names.values()) == [f"Samples: {name}" for name in ("loop", "worker 0", "worker 1", "GPU gaps")]
    for track in names:
        slices = [event for event in events if event["ph"] == "X" and event["tid"] == track]
        assert all(one["ts"] + one["dur"] <= other["ts"] for one, other in itertools.pairwise(slices))
    ends = {(e["name"], e["args"]["batch"]): e["ts"] + e["dur"] for e in events if e["name"] in ("fetch", "wait")}
    assert all(ends["fetch", batch] <= ends["wait", batch] for batch in range(20))
    assert "Python" in (markdown := dltop("report", "--markdown").stdout) and "num\\_workers=2" in markdown


def test_metrics_are_served_on_loopback(job, spawn):
    server = spawn([*DLTOP, "export", "--prometheus", "0", "--pid", job("pipe_hang").pid], stderr=subprocess.PIPE)
    url = server.line("dltop: serving", stream=server.popen.stderr)
    assert url.startswith("http://127.0.0.1:")
    until(lambda: 'dltop_state{state="stalled"} 1' in scrape(url), every=0.5)
    text = scrape(url)
    values = {
        (s.name, s.labels.get("worker")): s.value
        for family in text_string_to_metric_families(text)
        for s in family.samples
    }
    assert (values["dltop_loader_batches_total", None], values["dltop_worker_stalled", "1"]) == (19, 1)
    assert "gpu" not in text  # not measured, so not zero
    assert "Address already in use" in refusal(
        "export", "--prometheus", url.split(":")[2].split("/")[0], "--pid", server.popen.args[-1]
    )
    if shutil.which("promtool"):
        assert subprocess.run(["promtool", "check", "metrics"], input=text, text=True).returncode == 0


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
def test_the_example_alerts_fire():
    assert "SUCCESS" in run(["promtool", "check", "rules", ROOT / "docs/alerts.yml"]).stdout
    assert "SUCCESS" in run(["promtool", "test", "rules", ROOT / "tests/fixtures/alerts-test.yml"]).stdout


@pytest.mark.slow
def test_two_real_runs_are_compared(runs):
    paths = []
    for workers in (1, 4):
        run([*HOOKED, *script("catalogue.py", "latency_bound", workers, 40)])
        paths += set(runs.iterdir()) - set(paths)
    text = dltop("compare", *paths, "--fail-if-slower", "5").stdout
    assert "faster" in text and "num_workers: 1 -> 4" in text
    assert dltop_json("compare", *paths[::-1], "--fail-if-slower", "5%", status=3)["speed_change_percent"] < -50
