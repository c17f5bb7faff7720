"""Cuts the run into periods of a few seconds, and keeps them in the file. `record/periods.py` bounds their number."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from operator import sub

from dltop.hook.core import watchdog
from dltop.hook.core.fetch_tally import FetchTally
from dltop.hook.core.ledger import Ledger
from dltop.hook.core.slots import Slot
from dltop.hook.core.standstills import Standstills
from dltop.hook.core.ticking import SECOND, SLICE_NS
from dltop.record import periods
from dltop.record.format2 import HEADER, HISTORY, HISTORY_LANE, LOADER, PERIOD_BYTES
from dltop.record.notes import pack_note
from dltop.record.periods import Period, Periods, Place, Spent
from dltop.record.writer import Region, RunFile

# While batches stay away, the record is brought up to date more often, since the job may be killed at any moment.
PERIOD_NS, STILL_PERIOD_NS, STILL_AFTER_NS = 4_800_000_000, 900_000_000, 2 * SECOND
OVERDUE_CYCLES = 10
_COUNTED = (LOADER.batches, LOADER.gpu_idle_ns, LOADER.gpu_span_ns)


class PeriodWriter:
    def __init__(self, lane: Region) -> None:
        self._lane, self.periods = lane, Periods()
        lane.words[HISTORY.slot_bytes] = PERIOD_BYTES

    def add(self, period: Period) -> None:
        for slot, changed in self.periods.add(period):
            packed = _fitted(changed)
            self._lane.spans["periods"][slot * PERIOD_BYTES :][: len(packed)] = packed
        self._lane.words[HISTORY.changes] += 1


def _fitted(period: Period) -> bytes:
    """With long paths, the smallest stages and lines are left out."""
    for kept in range(periods.PLACES_KEPT, -1, -1):
        fetching = period.fetching and period.fetching._replace(stages=period.fetching.stages[:kept])
        packed = pack_note(period._replace(fetching=fetching, lines=period.lines[:kept]))
        if len(packed) <= PERIOD_BYTES:
            return packed
    return pack_note(period._replace(fetching=None, lines=(), standstill=None))


def _epochs_begun(slot: Slot) -> int:
    """An iterator that is dropped before its end, as one that is made for each step, has gone through no epoch."""
    settings, words = slot.settings, slot.region.words
    if settings.length:
        return max(0, words[LOADER.batches] - 1) // settings.length + 1
    return words[LOADER.epoch] + settings.extra_epochs


class History:
    def __init__(self, file: RunFile, ledger: Ledger) -> None:
        self._words, self._ledger = file.header.words, ledger
        self._writer = PeriodWriter(file.address.map(file.add_lane(HISTORY_LANE), HISTORY_LANE))
        self.fetching, self._standstills = FetchTally(file), Standstills(file)
        self._began = self._ticked_at = self._overrun_ns = self._cycle_ns = 0
        self._spent = Spent()
        self._counts: dict[Slot, list[int]] = {}

    def tick(self, slots: Sequence[Slot], now: int) -> None:
        if not self._ledger.began:
            return
        if not self._began:
            self._began = self._ticked_at = now
            self._close(slots, now)  # only to take the first readings
            return
        # A call that held the GIL has kept this thread from seeing that no batch came.
        without_batch_ns = now - min(self._words[HEADER.batch_at], self._ticked_at)
        waiting = any(slot.waiting for slot in slots)
        overdue = without_batch_ns > max(STILL_AFTER_NS, 0 if waiting else OVERDUE_CYCLES * self._cycle_ns)
        if overdue and not waiting:
            self._overrun_ns += now - self._ticked_at
        self._ticked_at = now
        if now - self._began >= (STILL_PERIOD_NS if overdue else PERIOD_NS):
            period = self._close(slots, now)
            if overdue:
                period = period._replace(standstill=self._standstills.look(slots, now))
            self._writer.add(period)
            if not periods.is_open(latest := self._writer.periods.all[-1]) and latest.batches and not overdue:
                self._cycle_ns = (latest.ended - latest.began - latest.spent.overrun_ns) // latest.batches

    def _close(self, slots: Sequence[Slot], now: int) -> Period:
        ledger, before = self._ledger, self._counts
        self._counts = {slot: [slot.region.words[word] for word in _COUNTED] for slot in slots}
        new = {slot: list(map(sub, counts, before.get(slot, (0, 0, 0)))) for slot, counts in self._counts.items()}
        waits, bookings = ledger.take_waits_and_lines()
        training, totals = ledger.training(slots), ledger.totals(now)
        so_far = Spent(**{name: ns for name, ns in totals._asdict().items() if name in Spent._fields})
        so_far = so_far._replace(core_wait_ns=ledger.core_wait_ns)
        spent = Spent(*(max(0, ns) for ns in map(sub, so_far, self._spent)))._replace(
            validation_input_ns=sum(ns for slot, ns in waits.items() if slot not in training),
            overrun_ns=self._overrun_ns,
            gpu_idle_ns=sum(max(0, new[slot][1]) for slot in training),
            gpu_span_ns=sum(max(0, new[slot][2]) for slot in training),
        )
        lines = [
            Place(place.calling, place.package, place.frame, part, count * SLICE_NS)
            for (place, part, _), count in bookings.items()
        ]
        if spent.gil_ns and (rival := ledger.rival):
            lines.append(Place(rival.name, None, rival.frame, "gil", spent.gil_ns))
        # The loop may wait for a thread that prefetches, and so for a loader that it does not call itself.
        awaited = +waits or Counter({slot: counts[0] for slot, counts in new.items()})
        fetching, worker_rss, worker_anonymous = self.fetching.take(max(awaited, key=awaited.__getitem__), waits, now)
        period = Period(
            self._began,
            now,
            sum(new[slot][0] for slot in training),
            spent,
            max(0, self._words[HEADER.rss]) or None,
            worker_rss,
            fetching,
            periods.largest(lines),
            anonymous=max(0, watchdog.memory()[1]) or None,
            worker_anonymous=worker_anonymous,
            epochs=max(map(_epochs_begun, training), default=None),
        )
        self._began, self._spent, self._overrun_ns = now, so_far, 0
        return period
