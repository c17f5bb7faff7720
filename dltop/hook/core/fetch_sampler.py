"""Counts where a fetching thread is, by stage and by line, and notes the files of the samples that last."""

from __future__ import annotations

import inspect
from types import FrameType

from dltop.hook.core import variables
from dltop.hook.core.containment import optional
from dltop.hook.core.frames import HOOK_FOLDER
from dltop.hook.core.ticking import SECOND, Moment
from dltop.record.documents import FetchProfile, SlowFile, Spot
from dltop.record.fields import PHASE_BITS, PHASE_MASK, UNKNOWN, Phase, SampleKind
from dltop.record.format2 import FETCH, SLOWEST_KEPT
from dltop.record.notes import unpack_note
from dltop.record.writer import Region
from dltop.stacks import stages
from dltop.stacks.origins import FETCHER, is_in

MAX_SPOTS, MAX_CALLS = 48, 48
HALF_LIFE_NS = 20 * SECOND
SAVE_EVERY_NS = 2 * SECOND
LASTING_NS = 30_000_000  # a sample that has taken this long has its file looked for
FILES_OF_A_REDRAW = 3


def fetching_frames(frame: FrameType | None) -> list[FrameType]:
    """Innermost first, up to torch's `fetch`. None are fetching if that is not among them."""
    found = []
    while frame is not None:
        code = frame.f_code
        if not code.co_filename.startswith(HOOK_FOLDER):
            found.append(frame)
            if code.co_name == "fetch" and is_in(code.co_filename, FETCHER):
                return found
        frame = frame.f_back
    return []


def _call(frame: FrameType) -> stages.Call:
    code = frame.f_code
    named_by_class = code.co_name in stages.OBJECT_CALLS or code.co_name in stages.DATASET_CALLS
    owner = variables.owner_of(frame) if named_by_class else None
    owner = owner or stages.owner_in(getattr(code, "co_qualname", ""))
    line = frame.f_lineno or code.co_firstlineno
    return stages.Call(code.co_filename, line, code.co_name, owner, bool(code.co_flags & inspect.CO_GENERATOR))


class FetchSampler:
    def __init__(self, lane: Region, save_every_ns: int = SAVE_EVERY_NS) -> None:
        self._lane, self._save_every_ns = lane, save_every_ns
        # Each epoch's new worker goes on from the counts that the last one left: recent, late among those, and in all.
        before = unpack_note(FetchProfile, bytes(lane.spans["profile"])) or FetchProfile()
        self._counts = {Spot(*spot[:6]): [spot.recent, spot.blurred, spot.total] for spot in before.spots}
        self._slow, self._saved_at = {slow.file: slow for slow in before.files}, before.at
        self._changed = False
        self._phase = 0
        self._calls: list[stages.Call] | None = None
        self._looks = 0  # for the present sample's file
        self._files: set[str | None] = set()

    @optional
    def glance(self, innermost: FrameType | None) -> None:
        """This may lose the GIL at any moment, so it first takes hold of the frames, and soon lets them go."""
        self._phase, frames = self._lane.words[FETCH.state] & PHASE_MASK, fetching_frames(innermost)
        self._calls = [_call(frame) for frame in reversed(frames[-MAX_CALLS:])]

    @optional
    def sample(self, innermost: FrameType | None, moment: Moment) -> None:
        """Counts what a glance just before it saw or, with none, what it sees."""
        if self._calls is None:
            self.glance(innermost)
        phase, calls, self._calls = self._phase, self._calls, None
        if phase not in (Phase.FETCHING, Phase.COLLATING) or not calls:
            return
        found = stages.find(calls, phase == Phase.COLLATING)
        spot = Spot(*found[:3], found.at[:3], *found[4:])
        spot = Spot(stages.COLLECTING) if moment.collected else spot
        counts = self._counts.setdefault(spot, [0, 0, 0])
        counts[0] += moment.count
        counts[1] += moment.count * moment.is_blurred
        counts[2] += moment.count
        self._changed = True
        if self._lane.words[FETCH.state] & PHASE_MASK == Phase.FETCHING:
            self._note_file(innermost, moment.at)

    def _note_file(self, innermost: FrameType | None, now: int) -> None:
        words, room = self._lane.words, self._lane.spans["file"]
        state, sample = words[FETCH.state], words[FETCH.sample]
        age_ns, mark = now - max(state >> PHASE_BITS, words[FETCH.sample_began]), (state >> PHASE_BITS) + sample
        if age_ns < LASTING_NS or now - words[FETCH.resumed_at] < age_ns:
            return
        # One sample may read several files, so this looks again, but ever more rarely.
        self._looks = self._looks + 1 if words[FETCH.file_mark] == mark else 1
        if self._looks.bit_count() == 1 or not self._looks % 64:
            found = variables.file_in(fetching_frames(innermost))
            self._files = {found} if self._looks == 1 else self._files | {found}
            # A sample that goes from file to file only happens to be on this one.
            self._lane.write_text("file", found if found and len(self._files - {None}) < FILES_OF_A_REDRAW else "")
            words[FETCH.file_mark] = mark
        if file := bytes(room).rstrip(b"\0").decode(errors="replace"):
            index = sample if words[FETCH.sample_kind] == SampleKind.INDEX and sample != UNKNOWN else None
            if file not in self._slow or self._slow[file].seen_ns < age_ns:
                self._slow[file] = SlowFile(file, index, age_ns)

    @optional
    def save(self, now: int, at_once: bool = False) -> None:
        if not self._changed or (now - self._saved_at < self._save_every_ns and not at_once):
            return
        fading = 0.5 ** (min(now - self._saved_at, 2 * self._save_every_ns) / HALF_LIFE_NS)
        self._changed, self._saved_at = False, now
        files = sorted(self._slow.copy().values(), key=lambda slow: -slow.seen_ns)[: 2 * SLOWEST_KEPT]
        self._slow = {slow.file: slow for slow in files}
        for counts in list(self._counts.values()):
            counts[:2] = counts[0] * fading, counts[1] * fading
        kept = MAX_SPOTS
        while kept and not self._lane.write("profile", FetchProfile(now, self._largest(kept), tuple(files[:kept]))):
            kept //= 2

    def _largest(self, kept: int) -> tuple[Spot, ...]:
        """The lines that do not fit still count for their stage."""
        table = self._counts.copy()  # a worker that is leaving saves from its own thread
        for spot in sorted(table, key=lambda spot: -table[spot][0])[kept:]:
            moved = table.pop(spot)
            merged = table.setdefault(Spot(spot.stage, spot.package), [0, 0, 0])
            merged[:] = map(sum, zip(merged, moved, strict=True))
        self._counts = table.copy()
        return tuple(
            spot._replace(recent=round(recent, 2), blurred=round(blurred, 2), total=int(total))
            for spot, (recent, blurred, total) in table.items()
        )
