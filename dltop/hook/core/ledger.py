"""Keeps the running totals of how the training thread's time divides, and the lines that it is spent on.

Waits for input are timed by the taps. The other parts are sampled, and the step is what remains.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from math import inf
from threading import Thread
from types import FrameType

from dltop.hook.core import step_places
from dltop.hook.core.contention import Contention
from dltop.hook.core.slots import Slot
from dltop.hook.core.spells import Mark, Spell, Spells
from dltop.hook.core.step_places import Place, Sign
from dltop.hook.core.step_sampler import Booking, Gap, StepSampler
from dltop.hook.core.ticking import SECOND, SLICE_NS, Moment
from dltop.record.documents import Rival, SavedLine, SavedStep, StepProfile
from dltop.record.fields import PHASE_BITS, PHASE_MASK, Phase, Totals, Witness
from dltop.record.format2 import HEADER, LOADER
from dltop.record.writer import Region

TOTALS_EVERY_NS, PROFILE_EVERY_NS = 900_000_000, 1_900_000_000
HALF_LIFE_NS = 20 * SECOND
LINES_KEPT, LINES_SAVED = 64, 24


class Ledger:
    def __init__(self, header: Region) -> None:
        self._header, self._words = header, header.words
        self._steps, self._contention, self._spells = StepSampler(), Contention(), Spells()
        self.among_ranks = False
        self.began = self._suspended_before = self._input_ns = 0
        self._ticked_at = self._totals_at = self._profile_at = 0
        self._waited: dict[Slot, int] = {}
        self._inner: set[Slot] = set()  # loaders that another one draws from, whose waits are part of that one's
        self._lines: dict[Booking, list[float]] = {}  # recent samples, and all
        self._recent_samples = 0.0
        self._new_waits: Counter[Slot] = Counter()  # these two since the history last took them
        self._new_lines: Counter[Booking] = Counter()

    @property
    def core_wait_ns(self) -> int:
        return self._contention.core_wait_ns

    @property
    def rival(self) -> Rival | None:
        return self._contention.rival

    def training(self, slots: Sequence[Slot]) -> list[Slot]:
        """The loaders whose batches are the loop's steps."""
        return [slot for slot in _training(slots) if slot not in self._inner]

    def take_waits_and_lines(self) -> tuple[Counter[Slot], Counter[Booking]]:
        taken, (self._new_waits, self._new_lines) = (self._new_waits, self._new_lines), (Counter(), Counter())
        return taken

    def sample(self, slots: Sequence[Slot], frames: dict[int, FrameType], ident: int | None, moment: Moment) -> None:
        """`ident` is that of the training thread."""
        if not self.began or ident is None or ident not in frames:
            return
        self._contention.sample(frames, moment)
        trainer = self._words[HEADER.thread_id]
        waiting = [slot for slot in slots if slot.waiting]
        if own := [slot for slot in waiting if slot.region.words[LOADER.thread_id] == trainer]:
            self._inner.difference_update(own)
            self._inner.update(_nested(own))
            return
        if self._words[HEADER.witness] == Witness.PROMPT:
            self._steps.ns["prompt"] += moment.count * SLICE_NS
            return
        place, signs = step_places.place_of(frames.pop(ident))
        frames.clear()  # booking may give up the GIL, and a frame that ends meanwhile must not be freed on this thread
        if waiting and Sign.QUEUE in signs:  # it waits for a prefetching thread, which waits for its loader
            self._input_ns += moment.count * SLICE_NS
            return
        last = max(slots, key=lambda slot: slot.region.words[LOADER.left_at])
        validating = last.in_epoch and not last.is_spent and last not in _training(slots)
        gap = Gap(last.region.words[LOADER.left_at], validating, self.among_ranks, self._contention.is_on)
        self._steps.book(place, signs, trainer, gap, moment)

    def tick(self, slots: Sequence[Slot], threads: Iterable[tuple[int, Thread]], own_delay_ns: int, now: int) -> None:
        waited_ns = self._new_waits_ns(slots, now)
        if not self.began:
            # Start-up says nothing of the steady state, so the ledger begins with the first batch.
            self._new_waits.clear()
            if any(slot.region.words[LOADER.batches] for slot in slots):
                self.began, self._suspended_before = now, self._words[HEADER.suspended_ns]
                self._ticked_at = self._profile_at = now
            return
        self._input_ns += min(waited_ns, now - self._ticked_at)
        self._ticked_at = now
        self._contention.tick(threads, self._words[HEADER.thread_id], own_delay_ns, now)
        totals = self.totals(now)
        self._take_samples()
        self._spells.add(self._mark(slots, totals))
        if now - self._totals_at >= TOTALS_EVERY_NS:
            self._totals_at = now
            self._header.append("totals", *totals)
        if now - self._profile_at >= PROFILE_EVERY_NS:
            self._save_profile(now)

    def _new_waits_ns(self, slots: Sequence[Slot], now: int) -> int:
        before, self._waited, new_ns = self._waited, {}, 0
        own = [slot for slot in slots if slot.region.words[LOADER.thread_id] == self._words[HEADER.thread_id]]
        self._inner.update(_nested(own))
        for slot in slots:
            words = slot.region.words
            since = max(words[LOADER.state] >> PHASE_BITS, self._words[HEADER.resumed_at])
            waited_ns = words[LOADER.wait_ns] + (max(0, now - since) if slot.waiting else 0)
            self._waited[slot] = max(waited_ns, before.get(slot, 0))
            if slot in own and slot not in self._inner:
                new_ns += self._waited[slot] - before.get(slot, 0)
                self._new_waits[slot] += self._waited[slot] - before.get(slot, 0)
        self._inner.intersection_update(slots)
        return new_ns

    def totals(self, now: int) -> Totals:
        sampled = self._steps.ns
        return Totals(
            at=now,
            span_ns=now - self.began,
            input_ns=self._input_ns,
            pause_ns=sampled["pause"] + sampled["prompt"],
            excused_ns=sampled["validation"] + sampled["prompt"],
            gc_ns=sampled["gc"],
            ranks_ns=sampled["ranks"],
            suspended_ns=self._words[HEADER.suspended_ns] - self._suspended_before,
            gil_ns=self._contention.lost_ns,
            pauses=self._steps.pauses,
        )

    def _mark(self, slots: Sequence[Slot], totals: Totals) -> Mark:
        batches: Counter[object] = Counter()
        for slot in self.training(slots):
            batches[slot.settings.dataset, slot.settings.batch_size] += slot.region.words[LOADER.batches]
        other_ns = totals.input_ns + totals.pause_ns + totals.gc_ns + totals.ranks_ns + totals.suspended_ns
        at = totals.at if any(slot.waiting for slot in slots) else max(s.region.words[LOADER.left_at] for s in slots)
        return Mark(at, batches, other_ns, self._contention.core_wait_ns)

    def _take_samples(self) -> None:
        for booking, count in self._steps.counts.items():
            counts = self._lines.setdefault(booking, [0, 0])
            counts[:] = counts[0] + count, counts[1] + count
            if booking.part == "step":
                self._spells.places[booking.place] += count
        self._new_lines.update(self._steps.counts)
        self._steps.counts.clear()

    def _save_profile(self, now: int) -> None:
        fading = 0.5 ** ((now - self._profile_at) / HALF_LIFE_NS)
        self._recent_samples += (now - self._profile_at) / SLICE_NS
        samples, whole = self._recent_samples, (now - self.began) / SLICE_NS
        ranked = sorted(self._lines.items(), key=lambda item: -max(item[1][0] / samples, item[1][1] / whole))
        # The middle one of the latest spells is the present step, so a single long step does not count.
        latest, quick = self._spells.latest[len(self._spells.latest) // 2 :][:1], self._spells.quick
        lines = [
            SavedLine(*place, part, waits_on, recent / samples, total / whole, *self._step_ms(place, latest, quick))
            for (place, part, waits_on), (recent, total) in ranked[:LINES_SAVED]
        ]
        profile = StepProfile(
            latest=_saved(latest[0]) if latest else None,
            quick=_saved(quick[-1]) if quick else None,
            rival=self._contention.rival,
            longest_gc_ns=self._steps.longest_gc_ns,
        )
        while not self._header.write("step", profile._replace(lines=tuple(lines))) and lines:
            del lines[len(lines) // 2 :]
        self._lines = {booking: [recent * fading, total] for booking, (recent, total) in ranked[:LINES_KEPT]}
        self._profile_at, self._recent_samples = now, samples * fading

    @staticmethod
    def _step_ms(place: Place, *groups: Sequence[Spell]) -> list[float | None]:
        """The line's time for each batch, in each group of spells."""
        return [
            sum(s.places.get(place, 0) for s in spells) * SLICE_NS / sum(s.batches for s in spells) / 1e6
            if spells
            else None
            for spells in groups
        ]


def _nested(slots: Sequence[Slot]) -> list[Slot]:
    """Of one thread's loaders, those whose last wait began inside the last wait of another."""
    asked = {slot: _asked_at(slot) for slot in slots}
    # The thread runs on meanwhile. Read in this order, a later wait may hide a nesting, but cannot make one up.
    waits = [(slot.region.words[LOADER.state], _asked_at(slot)) for slot in slots]
    spans = [(began, state >> PHASE_BITS if state & PHASE_MASK <= Phase.OUTSIDE else inf) for state, began in waits]
    return [slot for slot, at in asked.items() if any(began < at < ended for began, ended in spans)]


def _asked_at(slot: Slot) -> float:
    tap = slot.tap()
    return (tap and tap.asked_at) or inf


def _training(slots: Sequence[Slot]) -> Sequence[Slot]:
    """In a job that only evaluates, that is its step."""
    return [slot for slot in slots if slot.settings.role != "validation"] or slots


def _saved(spell: Spell) -> SavedStep:
    return SavedStep(spell.ended, int(spell.step_ns), int(spell.core_wait_ns))
