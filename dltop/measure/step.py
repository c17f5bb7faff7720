"""How long the step took in some periods, against earlier ones with batches of the same size."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

from dltop.snapshot.schema import Period, Step, StepLine

FEW_BATCHES, NO_STEP_MS = 4, 1.0  # quicker steps skip batches, as a resume does
LATEST = 3
SAMPLED_ENOUGH_MS = 500  # a period that is nearly all waiting has too few samples of the step to compare others with
MOST_OVERRUN = 0.25  # the ends of a long call are known only roughly, which would swamp the few steps beside it
# A change that has lasted for nine tenths of the run has become the usual.
QUICK_SHARE, QUICK_WITHIN, QUICK_FOR_S = 0.1, 1.25, 4.0
SAME_SIZE_FACTOR = 1.25


def step_ms(period: Period) -> float | None:
    """For each batch. One long call between two batches is not the step."""
    ledger = period.ledger
    if period.overrun > MOST_OVERRUN:
        return None
    share = ledger.step - max(0.0, period.overrun - ledger.pause - ledger.gc - ledger.ranks)
    ms = share * ledger.seconds * 1000 / period.cycles if period.cycles >= FEW_BATCHES else 0
    return ms if ms >= NO_STEP_MS else None


def quantile(weighted: Iterable[tuple[float, float]], share: float) -> float | None:
    ordered = sorted(weighted)
    enough = share * sum(weight for _, weight in ordered)
    reached = accumulate(weight for _, weight in ordered)
    return next((value for (value, _), so_far in zip(ordered, reached, strict=True) if so_far >= enough), None)


def _are_alike(one: Period, other: Period) -> bool:
    if one.batch_elements and other.batch_elements:
        return 1 / SAME_SIZE_FACTOR <= one.batch_elements / other.batch_elements <= SAME_SIZE_FACTOR
    return (one.fetching and one.fetching.loader) == (other.fetching and other.fetching.loader)


def _kept_pace(earlier: Period, earlier_ms: float, later: Period, later_ms: float) -> bool:
    """The step has doubled, but the loop is hardly slower: its time has only moved there from a wait or a pause."""
    then, now = (each.ledger.seconds * 1000 / each.cycles for each in (earlier, later))
    return later_ms >= 2 * earlier_ms and now - then < (later_ms - earlier_ms) / 2


def _ms_by_line(periods: Sequence[Period]) -> dict[object, float]:
    seconds: dict[object, float] = defaultdict(float)
    for period in periods:
        for line in period.lines:
            seconds[line.frame[:3], line.calling, line.part] += line.share * period.ledger.seconds
    return {line: total * 1000 / sum(period.cycles for period in periods) for line, total in seconds.items()}


def _longest_stretch_s(periods: Sequence[Period]) -> float:
    stretches = [periods[0].ledger.seconds]
    for before, period in pairwise(periods):
        follows = period.began_at - before.ended_at < 1
        stretches.append(period.ledger.seconds + follows * stretches[-1])
    return max(stretches)


class Steps:
    def __init__(self, history: Sequence[Period]) -> None:
        self._timed = [(period, ms) for period in history if (ms := step_ms(period))]
        self._sure = [(period, ms) for period, ms in self._timed if ms * period.cycles >= SAMPLED_ENOUGH_MS]
        self.quickest_ms = min((ms for _, ms in self._sure), default=None)

    def lately(self, step: Step) -> Step:
        """The middle one of the latest periods is the present step, so a single long one does not count."""
        latest = [pair for pair in self._timed[-LATEST:] if _are_alike(pair[0], self._timed[-1][0])]
        if not latest:
            return step
        middle = sorted(latest, key=lambda pair: pair[1])[len(latest) // 2][0]
        return self.of(middle, step, compared=len(latest) == LATEST)

    def of(self, period: Period, step: Step, compared: bool = True) -> Step:
        """Adds the period's times to `step`, and to its lines."""
        if (ms := step_ms(period)) is None:
            return step
        alike = [pair for pair in self._sure if compared and _are_alike(pair[0], period)]
        # A long period that is nearly all waiting says little of the step.
        usual_ms = quantile(((x_ms, x.ledger.seconds * (1 - x.ledger.input)) for x, x_ms in alike), QUICK_SHARE)
        # A job that begins slowly, as while it compiles, has not slowed down.
        before = [
            (x, x_ms) for x, x_ms in alike if x.began_at < period.began_at and not _kept_pace(x, x_ms, period, ms)
        ]
        quick = [x for x, x_ms in before if usual_ms and x_ms <= QUICK_WITHIN * usual_ms]
        quick = quick if sum(each.ledger.seconds for each in quick) >= QUICK_FOR_S else []
        now, earlier = _ms_by_line([period]), _ms_by_line(quick)

        def timed(line: StepLine) -> StepLine:
            key = line.frame[:3], line.calling, line.part
            return (
                line._replace(ms=now[key], earlier_ms=earlier.get(key, 0.0) if quick else None) if key in now else line
            )

        return step._replace(
            ms=ms,
            core_wait_ms=min(ms, period.core_wait * period.ledger.seconds * 1000 / period.cycles),
            earlier_ms=usual_ms if quick else None,
            earlier_ago_s=period.ended_at - quick[-1].ended_at if quick else None,
            earlier_for_s=_longest_stretch_s(quick) if quick else None,
            lines=tuple(map(timed, step.lines)),
        )
