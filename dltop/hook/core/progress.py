"""While no batch reaches a loop, looks for other signs that the job is at work, and keeps the last in the header.

Burning CPU is no such sign, because that is how CUDA and NCCL wait.
"""

from __future__ import annotations

import os
import resource
import threading
from typing import NamedTuple

from dltop.hook.core import watchdog
from dltop.hook.core.collectives import CollectiveReader
from dltop.hook.core.frames import StackSaver
from dltop.hook.core.slots import Slot
from dltop.hook.core.watchdog import SECOND
from dltop.record.fields import Witness
from dltop.record.format2 import HEADER, LOADER
from dltop.record.stillness import Stillness
from dltop.record.writer import Region

PAUSE_NS = SECOND
READING_ENTRIES_NS = 3 * SECOND
IO_BYTES_PER_S = 32 << 10
MEMORY_STEP_BYTES = 4 << 20
BUSY_SHARE, SPINNING_SHARE = 0.1, 0.5  # of a core
# If the main thread runs less than once in 8 of this many batches, it is not the thread that trains.
BATCHES_TO_TELL, BATCHES_PER_TURN = 32, 8


class _Usage(NamedTuple):
    at: int
    thread_ns: int  # that the training thread ran or wanted to
    thread_bytes: int
    process_bytes: int  # without this thread's, whose reads of the run file are no work of the job's
    others_ns: dict[int, int]  # that each other Python thread ran or wanted to
    children_s: float  # the CPU time of those that have ended


class Progress:
    def __init__(self, header: Region, stacks: StackSaver) -> None:
        self._words, self._stacks = header.words, stacks
        self._collectives = CollectiveReader(header)
        self._words[HEADER.thread_id] = self._trainer = os.getpid()
        self._batches = self._memory = self._longest_ns = 0
        self._turns_before = 0, 0  # batches, and the main thread's turns on a core
        self._stillness = Stillness(self._words[HEADER.still_since])
        self._usage: _Usage | None = None

    def resumed(self, suspended_ns: int, now: int) -> None:
        words = self._words
        words[HEADER.suspended_ns] += suspended_ns
        words[HEADER.resumed_at] = now
        words[HEADER.still_since] = min(now, words[HEADER.still_since] + suspended_ns)
        words[HEADER.batch_at] = min(now, words[HEADER.batch_at] + suspended_ns)

    def tick(self, slots: list[Slot], batches: int, now: int) -> None:
        words = self._words
        if batches != self._batches:
            self._moved(slots, batches, now)
        elif now - words[HEADER.batch_at] >= PAUSE_NS:
            if self._collectives.have_moved(now, words[HEADER.batch_at], words[HEADER.still_since]):
                self._saw(Witness.COLLECTIVES, now)
            if witness := self._witness(slots, now):
                self._saw(witness, now)
            if not any(slot.waiting for slot in slots) and words[HEADER.witness] != Witness.PROMPT:
                self._longest_ns = max(self._longest_ns, now - words[HEADER.still_since])
            self._look_at_stack(now)

    def _moved(self, slots: list[Slot], batches: int, now: int) -> None:
        words = self._words
        # A call that held the GIL has kept this thread from seeing how long it took.
        unseen_ns = min(now - words[HEADER.heartbeat], now - words[HEADER.still_since])
        if self._batches:  # start-up says nothing of how long this job's pauses are
            words[HEADER.longest_still_ns] = max(words[HEADER.longest_still_ns], self._longest_ns, unseen_ns)
        self._batches, self._longest_ns, self._usage = batches, 0, None
        self._stillness = Stillness(now)
        self._saw(Witness.BATCHES, now)
        words[HEADER.batch_at] = now
        if batches - self._turns_before[0] >= BATCHES_TO_TELL:
            self._find_training_thread(slots, batches)
        words[HEADER.thread_id] = self._trainer

    def _find_training_thread(self, slots: list[Slot], batches: int) -> None:
        """A thread that iterates a loader is the trainer if the main thread sleeps, and otherwise a prefetcher."""
        turns = watchdog.schedule(os.getpid())[2]
        (batches_before, turns_before), self._turns_before = self._turns_before, (batches, turns)
        lanes = [slot.region.words for slot in slots]
        asleep = turns_before and (turns - turns_before) * BATCHES_PER_TURN < batches - batches_before
        if asleep and all(words[LOADER.background] for words in lanes):
            self._trainer = max(lanes, key=lambda words: words[LOADER.left_at])[LOADER.thread_id]
        else:
            self._trainer = os.getpid()

    def _saw(self, witness: Witness, at: int) -> None:
        self._words[HEADER.still_since], self._words[HEADER.witness] = at, witness

    def _witness(self, slots: list[Slot], now: int) -> Witness | None:
        thread_id, memory = self._words[HEADER.thread_id], watchdog.memory()[1]
        others = (t.native_id for t in self._stacks.threads().values() if type(t).__name__ != "_DummyThread")
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        before, self._usage = (
            self._usage,
            _Usage(
                now,
                sum(watchdog.schedule(thread_id)[:2]),
                watchdog.transferred(thread_id),
                watchdog.transferred(None) - watchdog.transferred(threading.get_native_id()),
                {other: sum(watchdog.schedule(other)[:2]) for other in others if other and other != thread_id},
                children.ru_utime + children.ru_stime,
            ),
        )
        usage = self._usage
        if before is None:
            self._memory = memory
            return None
        span_ns = max(1, now - before.at)
        # A thread that sleeps may be waiting for the others. One that spins is not helped by what they do.
        sleeps = usage.thread_ns - before.thread_ns < SPINNING_SHARE * span_ns
        moved = usage.process_bytes - before.process_bytes if sleeps else usage.thread_bytes - before.thread_bytes
        others_ns = {other: ran - before.others_ns.get(other, 0) for other, ran in usage.others_ns.items()}
        trainers = {os.getpid(), *(slot.region.words[LOADER.thread_id] for slot in slots if not slot.waiting)}
        busy = [other for other in trainers if others_ns.get(other, 0) >= SPINNING_SHARE * span_ns]
        # One of these may be the real trainer, which must not vouch for itself. So it is followed while it is busy.
        if sleeps and (followed := busy[0] if busy else self._trainer) != thread_id:
            self._words[HEADER.thread_id], self._usage = followed, None
            return None
        if moved * SECOND >= IO_BYTES_PER_S * span_ns:
            return Witness.IO
        if now - self._collectives.entries_at < READING_ENTRIES_NS:
            self._memory = memory  # the growth is the hook's own
        if memory >= self._memory + MEMORY_STEP_BYTES:
            self._memory = memory
            return Witness.MEMORY
        if (usage.children_s - before.children_s) * SECOND >= SPINNING_SHARE * span_ns:
            return Witness.CHILDREN
        return Witness.THREADS if sleeps and sum(others_ns.values()) >= BUSY_SHARE * span_ns else None

    def _look_at_stack(self, now: int) -> None:
        words, stillness = self._words, self._stillness
        idents = [ident for ident, each in self._stacks.threads().items() if each.native_id == words[HEADER.thread_id]]
        if not idents:  # the thread that trained has ended
            words[HEADER.thread_id] = self._trainer = os.getpid()
            return
        place, prompt, in_model = self._stacks.place(idents[0])
        stillness.since = words[HEADER.still_since]
        stillness.see(place, now, in_model)
        if prompt:
            self._saw(Witness.PROMPT, now)
        elif stillness.since > words[HEADER.still_since]:
            self._saw(Witness.CODE, int(stillness.since))
        words[HEADER.places] = stillness.places
