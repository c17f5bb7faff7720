"""Real training stacks: `make test-frameworks`."""

import subprocess
import sys
import time
from contextlib import ExitStack

import pytest
from harness import JOBS, TORCHRUN, chief, diagnosed, python, script, snapshot_where, told, watching

pytestmark = pytest.mark.frameworks
LOADERS = ["lightning", "trainer", "accelerate", "stateful", "webdataset", "streaming"]
WATCHED = ["tensorflow", "ray"]


@pytest.fixture
def start(launch):
    return lambda command: watching(launch(command, stdout=subprocess.DEVNULL).pid)


@pytest.mark.parametrize("name", LOADERS + WATCHED)
def test_a_fed_job_is_healthy(start, name):
    def settled(snapshot):
        assert snapshot.state in ("starting", "healthy"), told(snapshot)
        return chief(snapshot) and (chief(snapshot).window_s or 0) >= 12

    with start(script("stacks.py", name, 0.002)) as feed:
        snapshot = snapshot_where(feed, settled, 120)
    assert snapshot.state == "healthy" and chief(snapshot).wait_fraction < 0.08


@pytest.mark.parametrize("name", LOADERS + WATCHED)
def test_a_starved_job_has_the_right_wait_share(start, name):
    """100 ms of loading overlaps a 50 ms step, so the loop waits half the time, less the framework's own."""
    with start(script("stacks.py", name, 0.025)) as feed:
        diagnosed(feed, "too-few-workers" if name in LOADERS else "input-wait", 120)
        loader = chief(snapshot_where(feed, lambda s: chief(s).window_s >= 12))
    assert loader.batches_per_s == pytest.approx(10, rel=0.1)
    assert loader.wait_fraction == pytest.approx(1 - 0.05 * loader.batches_per_s, abs=0.05)
    if name in LOADERS:
        assert loader.workers[0].fetch_ms.p50 == pytest.approx(100, rel=0.1) and loader.queue.capacity == 2


@pytest.mark.parametrize("name", LOADERS + WATCHED)
def test_a_hang_is_named(start, name):
    with start(script("stacks.py", name, 0.002, 200)) as feed:
        finding = diagnosed(feed, "worker-blocked", 120, function="load" if name in LOADERS else None)
        assert len(feed.latest.findings) == 1
    assert finding.summary.startswith("worker 0" if name in LOADERS else "the source")


@pytest.mark.parametrize(
    "command",
    [
        script("stacks.py", "lightning_ranks", 0.002),
        [
            sys.executable,
            "-m",
            "accelerate.commands.launch",
            "--multi_gpu",
            "--num_processes=2",
            "--main_process_port=29641",
            JOBS / "stacks.py",
            "accelerate",
            0.002,
        ],
    ],
    ids=["lightning", "accelerate launch"],
)
def test_a_launchers_ranks_are_one_job(start, command):
    with start(command) as feed:
        snapshot = snapshot_where(feed, lambda s: len(s.ranks) == 2 and s.state == "healthy", 150)
    assert [(rank.rank, rank.hooked) for rank in snapshot.ranks] == [(0, True), (1, True)]
    with watching(snapshot.ranks[1].pid) as feed:
        assert len(feed.snapshot().ranks) == 2


@pytest.mark.timeout(600)
def test_real_jobs_run_for_five_minutes_each_with_no_alarm(start):
    commands = {name: [*TORCHRUN, JOBS / "real_training.py", name] for name in ("ddp", "fsdp", "dispatched")}
    commands |= {name: script("real_training.py", name) for name in ("compiled", "lightning")}
    with ExitStack() as stack:
        feeds = {name: stack.enter_context(start(command)) for name, command in commands.items()}
        first_batch_at = {}
        while len(first_batch_at) < len(feeds) or time.monotonic() - max(first_batch_at.values()) < 300:
            for name, feed in feeds.items():
                snapshot = feed.snapshot()
                assert snapshot.state in ("starting", "healthy"), (name, told(snapshot))
                if any(rank.batches for rank in snapshot.ranks):
                    first_batch_at.setdefault(name, time.monotonic())
            time.sleep(1)
    for name, feed in feeds.items():
        assert (feed.latest.state, len(feed.latest.ranks)) == ("healthy", 1 if name == "compiled" else 2), name
        assert feed.latest.ranks[0].batches > 100, name
        assert not [past for past in feed.latest.earlier if past.finding.state != "healthy" or past.finding.warning], (
            name
        )


def test_torch_compile_gets_no_new_graph_breaks():
    code = """
import torch
from torch._dynamo.utils import counters
@torch.compile(backend="eager")
def step(batches):
    return next(batches).sin().sum()
@torch.compile(backend="eager")
def epoch(loader):
    total = torch.zeros(())
    for batch in loader:
        total = total + batch.cos().sum()
    return total
for workers in (0, 1):
    loader = torch.utils.data.DataLoader(torch.arange(12.0), 2, num_workers=workers)
    batches = iter(loader)
    print([step(batches).item() for _ in range(3)], epoch(loader).item())
print(sum(counters["graph_break"].values()), counters["stats"]["unique_graphs"])
"""
    hooked = python(code)
    assert hooked.stdout == python(code, hooked=False).stdout and "dltop" not in hooked.stderr


@pytest.mark.parametrize("name", ["ddp", "fsdp", "lightning"])
def test_a_planted_straggler_is_named_with_its_line(start, monkeypatch, name):
    monkeypatch.setenv("STRAGGLER", "1")
    command = script("real_training.py", name)
    with start(command if name == "lightning" else [*TORCHRUN, *command[1:]]) as feed:
        assert diagnosed(feed, "rank-straggler", 120, function="straggle").rank == 1


def test_a_pipeline_of_nodes_is_a_loader_and_its_slow_function_is_named(start):
    with start(script("own_loops.py", "nodes")) as feed:
        finding = diagnosed(feed, "input-wait", 120, function="read_rows")
        (rank,) = feed.latest.ranks
    assert finding.loader == "Prefetcher" and rank.wait_fraction == pytest.approx(0.75, abs=0.05)
    assert "read_rows" in [each.frame.function for each in rank.producers if each.frame]
