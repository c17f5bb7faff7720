"""Turns counted samples of fetching, the hook's or py-spy's, into the shares of its stages and lines."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from dltop.record.documents import Spot
from dltop.snapshot.schema import Frame, HotLine, Stage
from dltop.stacks.origins import package_of

MIN_SAMPLES = 10
STAGES_LISTED, LINES_LISTED = 12, 12
WHOLE_SHARE = 0.9  # a function with this much of the fetch is only a wrapper, if it calls others of the user's
BLURRED_SHARE = 0.25


def _past_a_wrapper(spots: Sequence[Spot]) -> Sequence[Spot]:
    total = sum(spot.recent for spot in spots)
    wrapper = max(spots, key=lambda spot: spot.recent).stage
    inside = [spot for spot in spots if spot.stage == wrapper]
    passed_on = sum(spot.recent for spot in inside if spot.inner)
    if sum(spot.recent for spot in inside) < WHOLE_SHARE * total or passed_on < total / 2:
        return spots
    return [spot._replace(stage=spot.inner) if spot.stage == wrapper and spot.inner else spot for spot in spots]


def stages_of(spots: Sequence[Spot], whole_run: bool = False) -> tuple[Stage, ...]:
    if whole_run:
        spots = [s._replace(recent=s.total, blurred=s.total * s.blurred / (s.recent or 1)) for s in spots]
    total = sum(spot.recent for spot in spots)
    if total < MIN_SAMPLES:
        return ()
    by_stage: dict[tuple[str, str | None], list[Spot]] = defaultdict(list)
    for spot in _past_a_wrapper(spots):
        if spot.recent > 0:
            by_stage[spot.stage, spot.package].append(spot)
    stages = []
    for (name, package), own in by_stage.items():
        count, lines = sum(spot.recent for spot in own), _lines(own)
        users = (frame for (frame, _, _), _ in lines.most_common() if package_of(frame.file) is None)
        doubt = sum(spot.blurred for spot in own)
        stages.append(
            Stage(name, count / total, package, next(users, None), doubt >= BLURRED_SHARE * count, doubt / total)
        )
    return tuple(sorted(stages, key=lambda stage: -stage.share)[:STAGES_LISTED])


def _lines(spots: Sequence[Spot]) -> Counter[tuple[Frame, str | None, str | None]]:
    counts: Counter[tuple[Frame, str | None, str | None]] = Counter()
    for spot in spots:
        if spot.frame:
            counts[Frame(*spot.frame), spot.calling, spot.calling_package] += spot.recent  # type: ignore[assignment]
    return counts


def hot_lines_of(spots: Sequence[Spot]) -> tuple[HotLine, ...]:
    total = sum(spot.recent for spot in spots)
    return tuple(
        HotLine(frame, count / total, round(count), calling, package)
        for (frame, calling, package), count in (
            _lines(spots).most_common(LINES_LISTED) if total >= MIN_SAMPLES else ()
        )
        if count >= 0.5
    )
