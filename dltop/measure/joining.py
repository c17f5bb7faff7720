"""Joins what the loop and the workers each recorded about a batch into one record."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from statistics import median
from typing import NamedTuple

from dltop.record.fields import Batch, Epoch, Fetch, Send
from dltop.record.lanes import FetchLane
from dltop.snapshot.schema import Restarts

BATCHES_KEPT = 1024
MAX_UNDELIVERED = 8192
LATEST_EPOCHS, MOSTLY = 20, 0.75


class Joined(NamedTuple):
    batch: Batch
    worker: int | None = None
    fetch: Fetch | None = None
    send: Send | None = None


class Joiner:
    def __init__(self) -> None:
        self.joined: deque[Joined] = deque(maxlen=BATCHES_KEPT)
        self.fresh: list[Joined] = []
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
        self.joined.extend(self.fresh)
        for waiting in (self.undelivered, self._sends):
            for key in [key for key in waiting if key[0] < epoch] + sorted(waiting)[:-MAX_UNDELIVERED]:
                waiting.pop(key, None)

    def _join(self, batch: Batch) -> Joined:
        key = batch[:2]
        worker, fetch = self.undelivered.pop(key, (None, None))
        return Joined(batch, worker, fetch, self._sends.pop(key, None))

    def forget_before(self, epoch: int, task: int) -> None:
        """Drop what the loop took while nobody was reading."""
        self.undelivered = {key: value for key, value in self.undelivered.items() if key >= (epoch, task)}
        self._sends = {key: value for key, value in self._sends.items() if key >= (epoch, task)}


def pinnable_bytes(lanes: Iterable[FetchLane]) -> int | None:
    sized = (lane.words.pinnable_bytes for lane in lanes if lane.words.fetches)
    return min((size for size in sized if size >= 0), default=None)


def restarts_of(
    epochs: Sequence[Epoch], usual_fetch_ns: float, waited_ns: float, epoch_ns: int, new_loader_epoch: int = 0
) -> Restarts | None:
    """`waited_ns` is all the loop's waiting over the window that these epochs began in."""
    if not epochs or waited_ns <= 0:
        return None
    costs = [max(0.0, epoch.first_at - epoch.began - usual_fetch_ns) + epoch.closing_ns for epoch in epochs]
    latest = [epoch for epoch in epochs if epoch.batches][-LATEST_EPOCHS:]  # the open one has no count yet
    dropped = [epoch.batches for epoch in latest if not epoch.complete]
    return Restarts(
        epochs=len(epochs),
        mean_s=sum(costs) / len(costs) / 1e9,
        epoch_s=epoch_ns / 1e9,
        wait_share=min(1.0, sum(costs) / waited_ns),
        dropped_after=median(dropped) if len(dropped) >= MOSTLY * len(latest) > 0 else None,
        new_loaders=new_loader_epoch >= max(2, epochs[-1].epoch - 1),
    )
