"""What must be remembered about one fetch lane from one snapshot to the next."""

from __future__ import annotations

from array import array
from bisect import bisect_right
from itertools import islice

from dltop.measure.series import percentiles_ms
from dltop.record.fields import PHASE_BITS, PHASE_MASK, Fetch, Phase
from dltop.record.lanes import FetchLane
from dltop.snapshot.schema import Percentiles

MIN_FETCHES_FOR_PERCENTILES = 5
MAX_FETCHES = 64


class LanePast:
    def __init__(self) -> None:
        self.missing_pid: int | None = None  # a process that the lane named, and that was not there
        self.seeded = False  # its record of its memory has been taken over
        self._mark: tuple[int, int] | None = None
        self._mark_changed_at = 0
        self._done, self._took = array("q"), array("d")  # of its latest fetches
        self._latest: Fetch | None = None

    def progress_at(self, lane: FetchLane, now: int) -> int:
        """Cheap samples are marked but not timed, so a changed mark is progress too."""
        words = lane.words
        mark = words.state, words.sample
        earlier, self._mark = self._mark or mark, mark
        if earlier[0] != mark[0]:
            self._mark_changed_at = 0
        elif earlier != mark and words.sample_began < words.state >> PHASE_BITS:
            self._mark_changed_at = now
        return max(lane.progress_at, self._mark_changed_at)

    def recent_work(self, lane: FetchLane, start: int, now: int) -> tuple[Percentiles, float | None]:
        """The times of its fetches since `start`, and the share of that span spent on them."""
        self._take_in(lane)
        done, took, state = self._done, self._took, lane.words.state
        if len(done) == MAX_FETCHES:
            start = max(start, done[0] - int(took[0]))
        first = bisect_right(done, start)
        busy_ns = min(took[first], done[first] - start) + sum(took[first + 1 :]) if first < len(done) else 0
        if state & PHASE_MASK in (Phase.FETCHING, Phase.COLLATING):
            busy_ns += now - max(start, state >> PHASE_BITS)
        durations = sorted(took[-max(len(done) - first, MIN_FETCHES_FOR_PERCENTILES) :])
        return percentiles_ms(durations), min(1.0, max(0.0, busy_ns / (now - start))) if now > start else None

    def _take_in(self, lane: FetchLane) -> None:
        fresh = []
        for fetch in islice(reversed(lane.fetches.entries), MAX_FETCHES):
            if fetch is self._latest:
                break
            fresh.append(fetch)
        for fetch in reversed(fresh):
            self._done.append(fetch.done)
            self._took.append(fetch.done - fetch.began)
            self._latest = fetch
        del self._done[:-MAX_FETCHES], self._took[:-MAX_FETCHES]
