"""Joins what the loop and the workers each recorded about a batch into that batch's path."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from itertools import compress
from operator import sub
from statistics import median
from typing import Any, NamedTuple

from dltop.model.series import mean_ms
from dltop.model.snapshot import Outliers, Restarts, SlowSample, Stages
from dltop.record.layout import BATCHES, Batch, Epoch, Fetch, Send
from dltop.record.reader import FetchLane

# An outlier is a batch this many times slower than usual, with at least this share in one sample.
OUTLIER_FACTOR, OUTLIER_SAMPLE_SHARE = 4.0, 0.5
OUTLIER_MIN_BATCHES = 8
MAX_UNDELIVERED = 8192


class Path(NamedTuple):
    batch: Batch
    worker: int | None = None
    fetch: Fetch | None = None
    send: Send | None = None


class Joiner:
    def __init__(self) -> None:
        self.paths: deque[Path] = deque(maxlen=BATCHES.capacity)
        self.fresh: list[Path] = []
        self.undelivered: dict[tuple[int, int], tuple[int | None, Fetch]] = {}
        self._sends: dict[tuple[int, int], Send] = {}

    def update(self, batches: Iterable[Batch], lanes: Iterable[FetchLane], epoch: int) -> None:
        for lane in lanes:
            worker = lane.words.worker if lane.words.worker >= 0 else None
            for fetch in lane.fetches.fresh:
                if fetch.began <= fetch.collating <= fetch.done:
                    self.undelivered[fetch[:2]] = worker, fetch
            for send in lane.sends.fresh:
                self._sends[send[:2]] = send
        self.fresh = [self._join(batch) for batch in batches if batch.asked <= batch.got]
        self.paths.extend(self.fresh)
        for waiting in (self.undelivered, self._sends):
            for key in [key for key in waiting if key[0] < epoch] + sorted(waiting)[:-MAX_UNDELIVERED]:
                waiting.pop(key, None)

    def _join(self, batch: Batch) -> Path:
        worker, fetch = self.undelivered.pop(batch[:2], (None, None))
        return Path(batch, worker, fetch, self._sends.pop(batch[:2], None))

    def forget_before(self, epoch: int, task: int) -> None:
        """Drop what the loop took while nobody was reading."""
        self.undelivered = {key: value for key, value in self.undelivered.items() if key >= (epoch, task)}
        self._sends = {key: value for key, value in self._sends.items() if key >= (epoch, task)}


class Columns:
    """Some paths, transposed once, so that every statistic runs over a flat tuple."""

    def __init__(self, paths: Sequence[Path]) -> None:
        batches, _, fetches, sends = _transposed(paths, Path._fields).values()
        self.batch = _transposed(batches, Batch._fields)
        self.fetch = _transposed(list(filter(None, fetches)), Fetch._fields)
        self.waits = sorted(map(sub, self.batch["got"], self.batch["asked"]))
        self.durations = sorted(map(sub, self.fetch["done"], self.fetch["began"]))
        self._pickling = [send.pickle_ns for send in sends if send]

    @property
    def stages(self) -> Stages:
        batch, fetch = self.batch, self.fetch
        return Stages(
            sampler=mean_ms(batch["sampler_ns"]),
            fetch=mean_ms(list(map(sub, fetch["collating"], fetch["began"]))),
            collate=mean_ms(list(map(sub, fetch["done"], fetch["collating"]))),
            send=mean_ms(self._pickling),
            receive=mean_ms(batch["receive_ns"]),
            pin=mean_ms(batch["pin_ns"]),
            wait=mean_ms(self.waits),
            outside=mean_ms(batch["outside_ns"]),
        )

    def fetch_mean(self, field: str) -> float | None:
        mean = mean_ms(self.fetch[field])
        return mean and round(mean * 1e6, 3)

    @property
    def cpu_fraction(self) -> float | None:
        """The share of the timed fetches that was spent on a core."""
        cpu, timed = self.fetch["thread_cpu_ns"], [each >= 0 for each in self.fetch["thread_cpu_ns"]]
        wall = sum(compress(self.fetch["done"], timed)) - sum(compress(self.fetch["began"], timed))
        return min(1.0, sum(compress(cpu, timed)) / wall) if wall > 0 else None


def _transposed(rows: Sequence[Any], fields: tuple[str, ...]) -> dict[str, tuple[Any, ...]]:
    return dict(zip(fields, zip(*rows, strict=True), strict=True)) if rows else dict.fromkeys(fields, ())


def outliers_of(paths: Sequence[Path]) -> Outliers | None:
    fetched = [(path, path.fetch) for path in paths if path.fetch]
    if len(fetched) < OUTLIER_MIN_BATCHES:
        return None
    usual = median([fetch.done - fetch.began for _, fetch in fetched])
    slow = [
        (path, fetch)
        for path, fetch in fetched
        if (took := fetch.done - fetch.began) >= OUTLIER_FACTOR * usual
        and fetch.slowest_ns >= OUTLIER_SAMPLE_SHARE * (took - usual)
    ]
    waited = sum(path.batch.got - path.batch.asked for path, _ in fetched)
    if not slow or not waited:
        return None
    path, worst = max(slow, key=lambda pair: pair[1].slowest_ns)
    return Outliers(
        batches=len(slow),
        wait_share=sum(path.batch.got - path.batch.asked for path, _ in slow) / waited,
        usual_sample_ms=usual / max(1, median([fetch.samples for _, fetch in fetched])) / 1e6,
        worst=SlowSample(
            worst.slowest_sample if worst.slowest_sample >= 0 else None, worst.slowest_ns / 1e6, path.worker
        ),
    )


def restarts_of(epochs: Sequence[Epoch], usual_fetch_ns: float, waited_ns: float, epoch_ns: int) -> Restarts | None:
    """`waited_ns` is all the loop's waiting over the window that these epochs began in."""
    if not epochs or waited_ns <= 0:
        return None
    costs = [max(0.0, epoch.first_at - epoch.began - usual_fetch_ns) + epoch.closing_ns for epoch in epochs]
    return Restarts(
        epochs=len(epochs),
        mean_s=sum(costs) / len(costs) / 1e9,
        epoch_s=epoch_ns / 1e9,
        wait_share=min(1.0, sum(costs) / waited_ns),
    )
