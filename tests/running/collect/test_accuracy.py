"""dltop's figures against those that a job of known timing measures for itself."""

import json

import pytest
from harness import HOOKED, chief, script, snapshot_where, until, watching

pytestmark = pytest.mark.alone


@pytest.mark.parametrize(
    "timing",
    [(2, 0.02, 0.004, 0.015), (0, 0.004, 0.002, 0.03), (2, 0.002, 0.002, 0.04)],
    ids=["starved", "inline", "fed"],
)
def test_the_figures_agree(spawn, timing):
    child = spawn([*HOOKED, *script("self_timed.py", *timing)])
    child.line("READY")
    with watching(child.pid) as feed:
        feed.job.profile_from = 2
        snapshot_where(feed, lambda snapshot: chief(snapshot) and chief(snapshot).window_s > 5)
        child.tell("hold")
        loader = chief(feed.snapshot())
        own = json.loads(child.line("FIGURES"))
        assert loader.wait_fraction == pytest.approx(own["wait_fraction"], abs=0.03)
        assert loader.batches_per_s == pytest.approx(own["batches_per_s"], rel=0.04)
        assert loader.samples_per_s == pytest.approx(4 * own["batches_per_s"], rel=0.04)
        assert loader.fetch_ms.p50 == pytest.approx(own["fetch_p50_ms"], rel=0.05, abs=0.5)
        # Two starved workers make long and short waits in turn, so the median may be either.
        assert timing[1] == 0.02 or loader.wait_ms.p50 == pytest.approx(own["wait_p50_ms"], rel=0.1, abs=0.5)
        assert loader.run.fetch_ms.p50 == pytest.approx(own["fetch_p50_ms"], rel=0.2)
        for worker in loader.fetchers:
            assert worker.cpu_percent == pytest.approx(own["cpu_percent"][str(worker.pid)], abs=4)
            assert worker.rss_bytes == pytest.approx(own["rss_bytes"][str(worker.pid)], rel=0.02)
        if workers := timing[0]:
            fill = [value for value in loader.timeline.queue_ready if value is not None]
            assert fill and (min(fill[1:]) > 3 if own["wait_fraction"] < 0.1 else max(fill) < 1.5)
            # With the loop held, the workers fill the queue.
            until(lambda: int(child.line("READY_BATCHES")) == 2 * workers or child.tell())
            queue = chief(snapshot_where(feed, lambda s: all(w.state == "idle" for w in chief(s).workers))).queue
            assert (queue.ready, queue.capacity, queue.owed_by) == (2 * workers, 2 * workers, None)


@pytest.mark.slow
def test_the_wait_share_is_estimated_without_the_hook(spawn):
    child = spawn(script("self_timed.py", 1, 0.02, 0, 0.03))
    child.line("READY")
    with watching(child.pid) as feed:
        snapshot = snapshot_where(feed, lambda s: s.state == "slow" and chief(s).window_s > 9)
    child.tell()
    assert chief(snapshot).wait_fraction == pytest.approx(json.loads(child.line("FIGURES"))["wait_fraction"], abs=0.17)
    assert chief(snapshot).estimated and "an estimated" in snapshot.findings[0].summary
    assert chief(snapshot).batches is None and "dltop hook" in snapshot.ranks[0].notes[0]
