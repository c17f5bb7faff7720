"""Leaks and their look-alikes, as curves that go through the real trend and the real rules."""

import math
import random

import pytest
from cases import CASES, epoch
from snapshots import GIB, MIB, judged, loader, rank

from dltop.measure.series import Growth
from dltop.probes.descriptors import grouped
from dltop.record.gate import masked_text
from dltop.snapshot.schema import Descriptors, Failure, Timeline, Trend

FLOWING = Timeline((10,) * 180)


def alarms(curve, job, seconds=400, every_s=2):
    """The first finding at each moment that has one. `job` makes a rank from a moment, a value and its trend."""
    growth, found = Growth(0.9), {}
    for at in range(0, seconds, every_s):
        growth.add(at, value := curve(at))
        if findings := judged(job(at, value, growth.trend)).findings:
            found[at] = findings[0]
    return found


def in_main(at, value, trend):
    return rank(loader(timeline=FLOWING), main={"rss_trend": trend})


def in_workers(epoch_s, persistent=True):
    def job(at, value, trend):
        progress = at % epoch_s / epoch_s
        epoch = {"epoch": at // epoch_s + 1, "epoch_progress": progress, "epoch_left_s": (1 - progress) * epoch_s}
        if at % epoch_s < 4:  # its first batches give no pace
            epoch["epoch_left_s"] = None
        settings = {"persistent_workers": persistent, "length": 10 * epoch_s}
        return rank(loader(each={"rss_trend": trend}, settings=settings, **epoch))

    return job


def swing(seed, size):
    chance = random.Random(seed)
    return lambda: chance.random() * size


def test_growth_is_advice_until_memory_will_run_out_within_ten_times_what_was_seen():
    found = alarms(lambda at: GIB + at * 10 * MIB, in_main, 700)
    assert list(found) == list(range(50, 700, 2))
    assert "now by 10 MiB/s; the cgroup's 64 GiB is full in 96 min" in found[50].summary
    assert all(finding.code == ("memory-growing" if at < 574 else "main-leak") for at, finding in found.items())


def by_epoch(size, seconds=300, epoch_s=15):
    """The moments at which the history shows a leak."""
    history = [epoch(1 + at // epoch_s, GIB + int(size(at)), 5.0)._replace(began_at=at) for at in range(0, seconds, 5)]
    ranks = (rank(history=tuple(history[: count + 1])) for count in range(len(history)))
    return [5 * count for count, each in enumerate(ranks) if judged(each).state == "leak"]


@pytest.mark.parametrize(
    "size", [lambda at: at // 15 * 80 * MIB, lambda at: (at + 5) // 15 * 80 * MIB, lambda at: at * 5 * MIB]
)
def test_growth_through_three_epochs_is_a_leak_and_stays_one(size):
    assert by_epoch(size) == list(range(45, 300, 5))


@pytest.mark.parametrize(
    "size",
    [
        lambda at: min(at, 35) * 20 * MIB,
        lambda at: (1 - math.exp(-at / 20)) * GIB,
        lambda at: at % 15 * 40 * MIB,
        lambda at: GIB * (at > 100),
        lambda at: at * MIB // 10,
    ],
    ids=["a buffer", "an allocator", "given back", "one jump", "a trickle"],
)
def test_growth_that_ends_or_is_tiny_is_no_leak_by_the_epoch(size):
    assert not by_epoch(size)


def test_a_report_keeps_a_leak_without_making_it_the_state():
    snapshot = judged(CASES["main-leak"][0]._replace(status="finished"))
    assert (snapshot.state, [finding.code for finding in snapshot.findings]) == ("finished", ["main-leak"])


def test_a_leak_that_begins_late_is_found():
    assert 640 <= min(alarms(lambda at: GIB + max(0, at - 600) * 10 * MIB, in_main, 800)) <= 700


def test_a_leak_shows_through_the_swings_of_each_step():
    noise = swing(1, 500 * MIB)
    found = alarms(lambda at: GIB + at * 10 * MIB + noise(), in_main, 600)
    assert sum(at >= 300 for at in found) >= 0.95 * 150


def test_a_leak_of_one_step_an_epoch_is_found():
    found = alarms(lambda at: GIB + at // 60 * 200 * MIB, in_main, 1200, 4)
    assert sum(at >= 600 for at in found) >= 0.9 * 150


@pytest.mark.parametrize(
    "curve",
    [
        pytest.param(lambda at: 0, id="flat"),
        pytest.param(lambda at: min(at, 35) * 20 * MIB, id="a bounded cache"),
        pytest.param(lambda at: (1 - math.exp(-at / 25)) * GIB, id="a cache that is filled in random order"),
        pytest.param(lambda at: math.log1p(at) * 200 * MIB, id="an allocator that warms up"),
        pytest.param(lambda at: at % 40 * 20 * MIB, id="given back after each epoch"),
        pytest.param(lambda at: GIB * (at > 100), id="one jump"),
        pytest.param(lambda at: (min(at, 1) * 300 + min(at, 120) * 0.7) * MIB, id="kernels for each new shape"),
        pytest.param(lambda at: sum(at > peak for peak in (9, 70, 110, 150, 420)) * 90 * MIB, id="ever longer batches"),
    ],
)
@pytest.mark.parametrize("noise", [0, 500 * MIB])
def test_growth_that_ends_is_no_leak(curve, noise):
    jitter = swing(2, noise)
    assert not alarms(lambda at: GIB + curve(at) + jitter(), in_main, 600)


def test_growth_while_no_batch_flows_is_no_leak():
    compiled = loader(timeline=Timeline((10,) * 100 + (0,) * 70 + (10,) * 3))
    assert not judged(rank(compiled, main={"rss_trend": Trend(9 * MIB, 600 * MIB, 70, True)})).findings


@pytest.mark.parametrize(
    ("per_s", "code", "words"),
    [
        (512 * MIB, "worker-leak", "the cgroup's 64 GiB is full in 56 s"),
        (200 * MIB, "memory-growing", "a cache would be full in 70 s, after 27 GiB more"),
    ],
)
def test_growth_that_stops_with_the_epoch_is_a_leak_only_if_memory_runs_out_first(per_s, code, words):
    found = alarms(lambda at: at * per_s, in_workers(100), 40)
    assert min(found) == 30 and found[30].code == code and words in found[30].summary


def test_a_job_that_was_killed_as_it_grew_is_told_so():
    grown = {"rss_bytes": 60 * GIB, "rss_trend": Trend(9 * MIB, 900 * MIB, 100, True)}
    (finding,) = judged(rank(main=grown, status="died", ending=Failure("died", 0, exit_code=-9))).findings
    assert "it had grown to 60 GiB, lately by 9.0 MiB/s" in finding.summary


def holding(kind, limit=1024, **facts):
    """Two workers, each with 5 batches a second."""

    def job(at, value, trend):
        held = Descriptors(20 + int(value), limit, trend, "/data/x", int(value), kind)
        return rank(loader(each={"descriptors": held}, **facts))

    return job


@pytest.mark.parametrize("kind", ["copies", "files", "sockets", "pipes"])
@pytest.mark.parametrize("per_s", [3, 25, 100])
def test_a_leak_of_descriptors_is_named_well_before_the_limit(kind, per_s):
    seconds = 1000 // per_s
    found = alarms(lambda at: at * per_s, holding(kind), seconds, 1)
    assert list(found) == list(range(min(found), seconds))
    assert min(found) <= 0.51 * seconds


def test_a_high_limit_does_not_hide_a_file_for_each_sample():
    assert min(alarms(lambda at: at * 40, holding("files", 1 << 20), 60, 1)) == 12


@pytest.mark.parametrize(
    ("kind", "curve", "facts"),
    [
        ("files", lambda at: min(at * 2, 450), {}),
        ("files", lambda at: 380 * (1 - math.exp(-at / 20)), {}),
        ("files", lambda at: min(at, 3000), {"limit": 65536}),
        ("files", lambda at: 900, {}),
        ("sockets", lambda at: min(at * 4, 200), {}),
        ("copies", lambda at: at * 2, {"epoch_left_s": 30.0}),
    ],
)
def test_a_pool_that_fills_and_a_worker_that_ends_first_raise_no_alarm(kind, curve, facts):
    assert not alarms(curve, holding(kind, **facts), 300, 1)


def test_kept_batches_have_a_finding_of_their_own():
    trend = Trend(10, 600, 60, True)
    held = Descriptors(700, 1024, trend, "shared tensors", 650, "tensors")
    job = rank(main={"descriptors": held}, memory={"shared_tensor_trend": trend, "shared_tensors": 650})
    assert [finding.code for finding in judged(job).findings] == ["batches-retained"]


@pytest.mark.parametrize(
    ("targets", "group"),
    [
        (["/data/a.bin"] * 30 + ["/data/b.bin"], ("copies", "/data/a.bin", 30)),
        (["/tmp/x (deleted)"] * 9, ("copies", "/tmp/x", 9)),
        ([f"/data/{n % 3}/{n}.h5" for n in range(30)], ("files", "/data/*.h5, such as /data/0/0.h5", 30)),
        ([f"/cache/{n}.jpg?sig=a.{n}x" for n in range(9)], ("files", "/cache/*.jpg, such as /cache/0.jpg", 9)),
        ([f"socket:[{n}]" for n in range(30)], ("sockets", "sockets", 30)),
        ([f"/dev/shm/torch_1_{n} (deleted)" for n in range(30)], ("tensors", "shared tensors", 30)),
        (["anon_inode:[eventfd]"] * 30, ("other", "eventfd", 30)),
    ],
)
def test_what_most_descriptors_are(targets, group):
    kind, name, held = next(iter(grouped(["/dev/null", "pipe:[1]", "pipe:[2]", *targets]).values()))
    assert (kind, masked_text("commonest", name), held) == group
