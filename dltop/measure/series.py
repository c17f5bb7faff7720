"""Small statistics: percentiles, histograms, rates and trends."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Sequence
from itertools import accumulate, pairwise
from operator import sub

from dltop.record.fields import BUCKETS_PER_OCTAVE, bucket_of
from dltop.snapshot.schema import Histogram, Percentiles, Trend

TREND_POINTS = 90
TREND_MIN_POINTS = 6
RECENT_TREND_S, CLOSELY_KEPT_S = 45.0, 90.0
SHORTER_SPAN = 0.75  # of the spans that are tried for steady growth, each is this share of the one before
# Growth is steady if no third of the span grew at less than this share of the fastest third's rate.
STEADY_SHARE = 0.3
# The swing is what this share of the readings stay within, above the level that is kept. Each third must outgrow it.
USUAL_SWING, SWINGS_A_THIRD = 0.85, 2.0
# A rise of this many times the usual is a leap, and no one leap may make up more than this share of steady growth.
LEAP, LEAP_SHARE = 2.5, 0.22

Point = tuple[float, float]  # a time and a value


def known(values: Sequence[float]) -> Sequence[float]:
    """Those that were measured."""
    return values if min(values, default=0) >= 0 else [value for value in values if value >= 0]


def mean_ms(durations_ns: Sequence[float]) -> float | None:
    measured = known(durations_ns)
    return sum(measured) / len(measured) / 1e6 if measured else None


def percentiles_ms(ordered_ns: Sequence[float]) -> Percentiles:
    if not ordered_ns:
        return Percentiles()
    return Percentiles(ordered_ns[len(ordered_ns) // 2] / 1e6, ordered_ns[len(ordered_ns) * 99 // 100] / 1e6)


def histogram_of(ordered_ns: Sequence[float]) -> Histogram:
    if not ordered_ns:
        return Histogram()
    first, last = bucket_of(ordered_ns[0]), bucket_of(ordered_ns[-1])
    edges = [bisect_left(ordered_ns, bucket_ms(bucket) * 1e6 - 1) for bucket in range(first + 1, last + 1)]
    return Histogram(first, tuple(end - start for start, end in pairwise([0, *edges, len(ordered_ns)])))


def trimmed(counts: Sequence[int]) -> Histogram:
    used = [bucket for bucket, count in enumerate(counts) if count > 0]
    if not used:
        return Histogram()
    return Histogram(used[0], tuple(max(0, count) for count in counts[used[0] : used[-1] + 1]))


def bucket_ms(bucket: float) -> float:
    return float(2 ** (bucket / BUCKETS_PER_OCTAVE)) / 1e6


def histogram_percentiles(histogram: Histogram) -> Percentiles:
    def at(share: float) -> float | None:
        left = sum(histogram.counts) * share
        for bucket, count in enumerate(histogram.counts, histogram.first):
            if count and left <= count:
                return bucket_ms(bucket + left / count)
            left -= count
        return None

    return Percentiles(at(0.5), at(0.99))


class Rate:
    """The rate of some counters over the last few seconds. One that is missing or falls has none."""

    def __init__(self, window_s: float) -> None:
        self._window_s = window_s
        self._readings: deque[tuple[float, Sequence[float | None]]] = deque()

    def add(self, at: float, values: Sequence[float | None]) -> None:
        self._readings.append((at, values))
        while len(self._readings) > 2 and at - self._readings[1][0] >= self._window_s:
            self._readings.popleft()

    def per_s(self, column: int, min_span_s: float = 0.2) -> float | None:
        if not self._readings:
            return None
        (began, first), (ended, last) = self._readings[0], self._readings[-1]
        before, after = first[column], last[column]
        if before is None or after is None or after < before or ended - began < min_span_s:
            return None
        return (after - before) / (ended - began)


class Growth:
    """Follows one quantity in bounded memory: closely over the last minutes, and thinned out over all the time seen."""

    def __init__(self, closest_s: float = 1.5) -> None:
        self._closest_s = closest_s
        self._recent: deque[Point] = deque()
        self._all: list[Point] = []
        self._spacing_s = 2.0
        self._rises: deque[float] = deque(maxlen=8)  # when it last rose
        self._trend: Trend | None = None
        self._trend_is_stale = False
        self.latest_per_s: float | None = None

    def add(self, at: float, value: float) -> None:
        if self._recent and at - self._recent[-1][0] < self._closest_s:
            return
        if len(self._recent) > 1:
            self.latest_per_s = (value - self._recent[-2][1]) / (at - self._recent[-2][0])
        if self._recent and value > self._recent[-1][1]:
            self._rises.append(at)
        self._recent.append((at, value))
        while len(self._recent) > TREND_MIN_POINTS and at - self._recent[0][0] > CLOSELY_KEPT_S:
            self._recent.popleft()
        if not self._all or at - self._all[-1][0] >= self._spacing_s:
            self._all.append((at, value))
            if len(self._all) > TREND_POINTS:
                self._all, self._spacing_s = self._all[::2], self._spacing_s * 2
        self._trend_is_stale = True

    @property
    def trend(self) -> Trend | None:
        """Over the longest span in which it has grown steadily or, if there is none, lately."""
        if self._trend_is_stale:
            self._trend_is_stale = False
            recent = list(self._recent)
            lately = recent[:-TREND_MIN_POINTS][bisect_left(recent, (recent[-1][0] - RECENT_TREND_S,)) :]
            self._trend = self._longest_steady(recent) or _trend(lately + recent[-TREND_MIN_POINTS:])
        return self._trend

    def _longest_steady(self, recent: list[Point]) -> Trend | None:
        """Growth may have begun at any time, so ever shorter spans are tried."""
        now = recent[-1][0]
        # A quantity that rises in steps, such as one an epoch, is flat in between.
        longest_step_s = max((later - earlier for earlier, later in pairwise(self._rises)), default=0.0)
        if not self._rises or now - self._rises[-1] > max(RECENT_TREND_S / 3, 2 * longest_step_s):
            return None
        points = self._all[: bisect_left(self._all, recent[0][:1])] + recent
        while len(points) >= TREND_MIN_POINTS and (span_s := now - points[0][0]) > RECENT_TREND_S:
            if _may_rise(points) and (trend := _trend(points)) and trend.steady:
                return trend
            points = points[bisect_left(points, (now - span_s * SHORTER_SPAN,)) :]
        return None


def _may_rise(points: Sequence[Point]) -> bool:
    """A quick look, which spares most spans of a sound job the full one."""
    marks = (0, len(points) // 2 - 1, len(points) - 2)
    early, middle, late = (min(points[mark][1], points[mark + 1][1]) for mark in marks)
    return early < middle < late


def _trend(points: Sequence[Point]) -> Trend | None:
    if len(points) < TREND_MIN_POINTS:
        return None
    times, values = zip(*points, strict=True)
    last, span_s = len(points) - 1, times[-1] - times[0]
    # Readings are not evenly spaced, so the thirds and the last sixth go by time.
    first, second, late = (bisect_right(times, times[0] + span_s * share) - 1 for share in (0.35, 0.68, 0.84))
    first = min(max(1, first), last - 2)
    second, late = min(max(first + 1, second), last - 1), min(late, last - 2)
    thirds = list(pairwise((0, first, second, last)))

    def rates(series: Sequence[float], spans: Sequence[tuple[int, int]]) -> list[float]:
        return [(series[end] - series[start]) / (times[end] - times[start]) for start, end in spans]

    per_s, steady = rates(values, thirds), False
    if values[last] > values[0]:
        # Only what is never given back counts: a training step takes and frees far more than a leak adds.
        kept = list(accumulate(reversed(values), min))[::-1]
        swing = sorted(map(sub, values, kept))[int(last * USUAL_SWING)]
        # How much of the last reading will be given back is still to be seen, so a leap there does not count yet.
        usual_rise = (kept[last - 1] - kept[first]) * (times[last] - times[last - 1]) / (span_s / 2)
        rise = values[last] - swing - kept[last - 1]
        kept[last] = kept[last - 1] + (rise if 0 < rise <= LEAP * usual_rise else 0)
        since_first = kept[last] - kept[first]
        mean_per_s = since_first / (times[last] - times[first])
        largest_leap = max(kept[n + 1] - kept[n] - mean_per_s * (times[n + 1] - times[n]) for n in range(first, last))
        *kept_per_s, late_per_s = rates(kept, [*thirds, (late, last)])
        steady = (
            # The first third may hold start-up's own growth, so it sets no pace for the others.
            min(kept_per_s) >= STEADY_SHARE * max(kept_per_s[1:])
            # A cache that has just filled up is flat at the very end.
            and late_per_s >= STEADY_SHARE * kept_per_s[2]
            # Readings that only swing can rise by chance, but not this far.
            and min(kept_per_s) * span_s / 3 > SWINGS_A_THIRD * swing
            # An allocator leaps to a new peak now and then, as for the longest batch so far.
            and largest_leap <= LEAP_SHARE * since_first
        )
        per_s = kept_per_s if steady else per_s
    return Trend(per_s[2], values[last] - values[0], span_s, steady, per_s[1])
