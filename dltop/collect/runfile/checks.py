"""Lays the evidence about a loader's data side by side, worker by worker."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import combinations

from dltop.record.documents import FetchChecks, GeneratorUse, LoopChecks, MovedFile
from dltop.record.lanes import FetchLane, LoaderLane
from dltop.snapshot.schema import BatchPrint, CopiedGenerator, DataChecks, SharedFile

GENERATORS_LISTED, FILES_LISTED, WORKERS_COMPARED = 4, 4, 64


class Checks:
    """They change a few times an epoch, so what follows from them is kept until then."""

    def __init__(self) -> None:
        self._saved: object = None
        self._checks: DataChecks | None = None

    def of(self, loader: LoaderLane, lanes: Sequence[FetchLane]) -> DataChecks | None:
        saved = [(lane.words.worker, lane.checks.value) for lane in lanes if lane.checks.value][:WORKERS_COMPARED]
        if (loader.checks.value, saved) != self._saved:
            self._saved = loader.checks.value, saved
            self._checks = (
                _side_by_side(loader.checks.value or LoopChecks(), saved) if saved or loader.checks.value else None
            )
        return self._checks


def _side_by_side(loop: LoopChecks, saved: Sequence[tuple[int, FetchChecks]]) -> DataChecks:
    return DataChecks(
        prints=tuple(BatchPrint(max(0, worker), *each) for worker, checks in saved for each in checks.prints),
        same_first_batches=next((checks.same_firsts for worker, checks in saved if worker <= 0 and checks.varied), 0),
        generators=_copied([use for _, checks in saved for use in checks.generators]),
        files=_moved([file for _, checks in saved for file in checks.files]),
        repeating=next((name for _, checks in saved if (name := _repeating(checks.generators))), None),
        **loop._asdict(),
    )


def _repeating(uses: Sequence[GeneratorUse]) -> str | None:
    """Of one worker's. One that is seeded anew for each sample does not go on from its first state."""
    starts = Counter((use.name, use.states[0]) for use in uses if use.unseeded and use.states)
    return next((name for (name, _), epochs in starts.items() if epochs > 1), None)


def _draw_alike(one: GeneratorUse, other: GeneratorUse) -> bool:
    """They began the same. Either neither was seeded anew, or they have gone through the same states."""
    common = min(len(one.states), len(other.states))
    return one.states[:common] == other.states[:common] or (
        one.states[0] == other.states[0] and one.unseeded and other.unseeded
    )


def _copied(uses: Sequence[GeneratorUse]) -> tuple[CopiedGenerator, ...]:
    together: dict[tuple[str, int], list[GeneratorUse]] = defaultdict(list)
    for use in sorted(uses, key=lambda use: use.epoch):
        together[use.name, use.epoch].append(use)
    latest: dict[str, CopiedGenerator] = {}
    for (name, _), same in together.items():
        if len(same) > 1:
            alike = {
                n for pair in combinations(range(len(same)), 2) if _draw_alike(*(same[n] for n in pair)) for n in pair
            }
            latest[name] = CopiedGenerator(name, len(alike), same[0].is_global, same[0].package)
    return tuple(generator for generator in latest.values() if generator.workers)[:GENERATORS_LISTED]


def _moved(files: Sequence[MovedFile]) -> tuple[SharedFile, ...]:
    by_path: dict[str, list[MovedFile]] = defaultdict(list)
    for file in files:
        by_path[file.path].append(file)
    found = (
        SharedFile(
            path,
            seen[0].holder,
            seen[0].among_many,
            workers=len(seen),
            first_fetches=sum(file.in_first for file in seen),
            moves=max(file.moves for file in seen),
            in_every_fetch=any(file.moves == file.fetches for file in seen),
            back=any(file.back for file in seen),
        )
        for path, seen in by_path.items()
    )
    return tuple(sorted(found, key=lambda file: (-file.workers, -file.moves))[:FILES_LISTED])
