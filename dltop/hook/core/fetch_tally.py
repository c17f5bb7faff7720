"""Says what a loader's fetchers did in a period, from the running totals in their lanes."""

from __future__ import annotations

import os
import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dltop import gc_gate
from dltop.hook.core.slots import Slot
from dltop.hook.core.ticking import SLICE_NS, Moment
from dltop.record import periods
from dltop.record.documents import FetchProfile
from dltop.record.fields import PHASE_BITS, PHASE_MASK, FetchWords, Phase
from dltop.record.format2 import FETCH, LOADER, WORKER_LANE
from dltop.record.notes import unpack_note
from dltop.record.periods import Fetching, Place
from dltop.record.writer import RunFile

# Each reading gives up the GIL, and each decoding takes a fraction of a millisecond.
LANES_READ, PROFILES_DECODED = 16, 2
WAITING_SHARE = 0.1  # below this, one worker's profile stands for all
_WORDS = struct.Struct(f"{len(FetchWords._fields)}q")
_PROFILE, _FOOTPRINTS = WORKER_LANE.span("profile"), WORKER_LANE.ring("footprints")
_FOOTPRINT = struct.Struct(f"{_FOOTPRINTS.entry_words}q")


class _Reading(NamedTuple):
    busy_ns: int
    cpu_ns: int
    core_wait_ns: int
    fetches: int
    rss: int
    anonymous: int
    profile: bytes


class FetchTally:
    def __init__(self, file: RunFile) -> None:
        self._file = file
        self._waits: Counter[tuple[Slot, str]] = Counter()  # what the loop was found waiting for
        self._before: tuple[Slot | None, int, list[_Reading]] = None, 0, []

    def sample(self, slots: Sequence[Slot], moment: Moment) -> None:
        for slot in slots:
            if slot.waiting:
                self._waits[slot, _awaited(slot)] += moment.count * SLICE_NS

    def take(self, slot: Slot, waits: Mapping[Slot, int], now: int) -> tuple[Fetching, int | None, int | None]:
        """Since the last call. Also gives the RSS and the anonymous memory of the largest worker."""
        sampled, self._waits = self._waits, Counter()
        readings, (last_slot, then, earlier) = self._read(slot, now), self._before
        self._before = slot, now, readings
        fetching = Fetching(
            slot.settings.name,
            slot.settings.num_workers,
            waits.get(slot) or sum(ns for (each, _), ns in sampled.items() if each is slot),
            starting_ns=sampled[slot, "starting"],
            sampler_ns=sampled[slot, "sampler"],
            receiving_ns=sampled[slot, "receiving"],
        )
        if last_slot is slot and readings and len(earlier) == len(readings):
            fetching = _with_work(fetching, list(zip(earlier, readings, strict=True)), now - then)
        sizes = [(reading.rss, reading.anonymous) for reading in readings]
        rss, anonymous = (max((each[column] for each in sizes), default=0) or None for column in (0, 1))
        return fetching, rss, anonymous

    def _read(self, slot: Slot, now: int) -> list[_Reading]:
        if slot.inline:
            words, state = slot.inline.words, slot.inline.words[FETCH.state]
            unfinished_ns = now - (state >> PHASE_BITS) if state & PHASE_MASK == Phase.FETCHING else 0
            delay_ns, profile = slot.region.words[LOADER.thread_delay_ns], bytes(slot.inline.spans["profile"])
            return [_Reading(words[FETCH.busy_ns] + unfinished_ns, 0, delay_ns, words[FETCH.fetches], 0, 0, profile)]
        descriptor, readings = self._file.address.checked(), []
        for offset in slot.worker_offsets[:LANES_READ]:
            raw = gc_gate.blocking(os.pread, descriptor, _FOOTPRINTS.end, offset)
            lane = FetchWords._make(_WORDS.unpack_from(raw))
            counts = lane.busy_at_delay_ns, lane.thread_cpu_ns, lane.thread_delay_ns, lane.fetches
            latest = _FOOTPRINTS.offset + (lane.footprints - 1) % _FOOTPRINTS.capacity * _FOOTPRINT.size
            anonymous = max(0, _FOOTPRINT.unpack_from(raw, latest)[2])
            readings.append(_Reading(*counts, max(0, lane.rss), anonymous, raw[_PROFILE.offset : _PROFILE.end]))
        return readings


def _awaited(slot: Slot) -> str:
    phase = slot.region.words[LOADER.state] & PHASE_MASK
    fetches = slot.inline is not None and slot.inline.words[FETCH.state] & PHASE_MASK != Phase.IDLE
    if phase == Phase.SAMPLING or (slot.inline and phase == Phase.WAITING and not fetches):
        return "sampler"
    if phase in (Phase.OPENING, Phase.CLOSING) or not (slot.drawn or fetches):
        return "starting"
    return "receiving" if phase == Phase.RECEIVING else "fetching"


def _with_work(fetching: Fetching, pairs: list[tuple[_Reading, _Reading]], span_ns: int) -> Fetching:
    def mean(column: int) -> float:
        # A new epoch's worker counts its CPU time from zero.
        grown = ((old[:4][column], new[:4][column]) for old, new in pairs)
        return sum(new - old if new >= old else new * (column == 1) for old, new in grown) / len(pairs)

    busiest = sorted(pairs, key=lambda pair: (pair[0].profile == pair[1].profile, pair[0].busy_ns - pair[1].busy_ns))
    decoded = PROFILES_DECODED if fetching.wait_ns >= WAITING_SHARE * span_ns else 1
    counts = sum((_totals(new.profile) - _totals(old.profile) for old, new in busiest[:decoded]), Counter[Place]())
    samples = counts.total()
    return fetching._replace(
        span_ns=span_ns,
        busy_ns=int(mean(0)),
        cpu_ns=int(mean(1)),
        core_wait_ns=int(mean(2)),
        fetches=mean(3),
        staged_ns=span_ns if samples else 0,
        stages=periods.largest(place._replace(ns=span_ns * count // samples) for place, count in counts.items()),
    )


def _totals(profile: bytes) -> Counter[Place]:
    counts: Counter[Place] = Counter()
    for spot in (unpack_note(FetchProfile, profile) or FetchProfile()).spots:
        counts[Place(spot.stage, spot.package, spot.frame, "fetch", 0)] += spot.total
    return counts
