"""While no batch comes, notes who stands still and where, so that a hang that has passed can still be told."""

from __future__ import annotations

import os
from collections.abc import Sequence

from dltop.hook.core import watchdog
from dltop.hook.core.slots import Slot
from dltop.hook.core.ticking import SECOND
from dltop.record.documents import Collective, SavedFrame, SavedStacks
from dltop.record.fields import PHASE_BITS, PHASE_MASK, Phase
from dltop.record.format2 import HEADER, INLINE_LANE, LOADER, WORKER_LANE
from dltop.record.lanes import FetchLane
from dltop.record.notes import unpack_note
from dltop.record.origins import is_third_party, package_of
from dltop.record.periods import Standstill
from dltop.record.writer import RunFile

SHORTEST_NS = 2 * SECOND
KEEPER_LATE_NS = 5 * SECOND
CLOCK_TICK_NS = SECOND // os.sysconf("SC_CLK_TCK")


class Standstills:
    def __init__(self, file: RunFile) -> None:
        self._file, self._words = file, file.header.words
        self._first: tuple[int, int, int] | None = None  # when it began, and the time and CPU time at the first look

    def look(self, slots: Sequence[Slot], now: int) -> Standstill | None:
        waiting = [slot for slot in slots if slot.waiting]
        fetches = (self._of_fetch(slot, now) for slot in waiting)
        found, cpu_ns = next(filter(None, fetches), None) or self._of_training_thread(waiting, now)
        # Only the keeper knows the signs of work.
        unknown = found.loader is None and now - self._words[HEADER.alive_at] > KEEPER_LATE_NS
        if unknown or now - found.began < SHORTEST_NS:
            return None
        if self._first is None or self._first[0] != found.began:
            self._first = found.began, now, cpu_ns
        _, then, cpu_then_ns = self._first
        return found._replace(cpu_share=(cpu_ns - cpu_then_ns) / (now - then) if now > then else None)

    def _of_fetch(self, slot: Slot, now: int) -> tuple[Standstill, int] | None:
        words = slot.region.words
        if slot.inline:
            lanes = [FetchLane(slot.inline.read, 0, INLINE_LANE)]
        else:
            owed = words[LOADER.next_worker]
            offsets = slot.worker_offsets[owed : owed + 1] if owed >= 0 else slot.worker_offsets[:1]
            lanes = [FetchLane(self._file.read, offset, WORKER_LANE) for offset in offsets]
        for lane in lanes:
            lane.update_state()
            if lane.words.state & PHASE_MASK in (Phase.STARTING, Phase.FETCHING, Phase.COLLATING):
                saved = None if slot.inline else lane.current_stacks()
                stack = saved.threads[0].frames if saved and saved.threads else ()
                found = Standstill(
                    max(words[LOADER.state] >> PHASE_BITS, lane.progress_at, self._words[HEADER.resumed_at]),
                    now,
                    words[LOADER.longest_wait_ns] if words[LOADER.batches] else None,
                    frame=_users_frame(self._stack(words[LOADER.thread_id]) if slot.inline else stack),
                    loader=slot.settings.name,
                    worker=None if slot.inline else lane.words.worker,
                    sample=lane.sample()[0],
                    file=lane.file(),
                )
                # A worker that holds its GIL cannot note its own CPU time.
                return found, words[LOADER.thread_cpu_ns] if slot.inline else _cpu_ns(lane.words.pid)
        return None

    def _of_training_thread(self, waiting: list[Slot], now: int) -> tuple[Standstill, int]:
        words, thread_id = self._words, self._words[HEADER.thread_id]
        stack = self._stack(thread_id)
        collective = unpack_note(Collective, bytes(self._file.header.spans["collective"]))
        pending = collective is not None and collective.pending and collective.at > words[HEADER.batch_at]
        found = Standstill(
            max(words[HEADER.still_since], words[HEADER.batch_at]),
            now,
            max([words[HEADER.longest_still_ns], *(slot.region.words[LOADER.longest_wait_ns] for slot in waiting)]),
            frame=_users_frame(stack),
            in_collective=pending or any(file.endswith("/distributed_c10d.py") for file, _, _ in stack),
        )
        return found, watchdog.thread_cpu_ns(thread_id) or 0

    def _stack(self, thread_id: int) -> Sequence[SavedFrame]:
        saved = unpack_note(SavedStacks, bytes(self._file.header.spans["stacks"]))
        threads = saved.threads if saved and saved.at >= self._words[HEADER.batch_at] else ()
        return next((thread.frames for thread in threads if thread.thread_id == thread_id), ())


def _users_frame(stack: Sequence[SavedFrame]) -> SavedFrame | None:
    own = (frame for frame in stack if package_of(frame[0]) is None)
    return next(own, None) or next((frame for frame in stack if is_third_party(frame[0])), None)


def _cpu_ns(pid: int) -> int:
    """With that of the children that it has waited for."""
    return sum(map(int, watchdog.read(f"/proc/{pid}/stat").rpartition(b")")[2].split()[11:15])) * CLOCK_TICK_NS
