"""Plays a recording back, with pause and seek."""

from __future__ import annotations

import time
from bisect import bisect_right

from dltop.feed.base import Feed, Scope
from dltop.feed.replay_file import Recording
from dltop.snapshot.schema import ProcessDump, Snapshot


class ReplayFeed(Feed):
    def __init__(self, path: str) -> None:
        self.recording = Recording(path)
        self.length_s = self.recording.times[-1] - self.recording.times[0]
        self.paused = False
        self._offset_s, self._since = 0.0, time.monotonic()
        self._shown = 0, self.recording.snapshot(0)

    @property
    def elapsed_s(self) -> float:
        return min(self.length_s, self._offset_s + (0 if self.paused else time.monotonic() - self._since))

    def seek(self, seconds: float) -> None:
        self._offset_s, self._since = min(self.length_s, max(0.0, seconds)), time.monotonic()

    def toggle_pause(self) -> None:
        self.seek(self.elapsed_s)
        self.paused = not self.paused

    def snapshot(self) -> Snapshot:
        times = self.recording.times
        position = max(0, bisect_right(times, times[0] + self.elapsed_s + 1e-4) - 1)
        if position != self._shown[0]:
            self._shown = position, self.recording.with_history(position)
        return self._shown[1]

    def dump(self, scope: Scope, native: bool = False) -> list[ProcessDump]:
        return [dump for dump in self.recording.dump_at(self._shown[0]) if scope.holds(dump)]

    def close(self) -> None:
        self.recording.close()
