"""Runs the real app without a terminal, and the snapshots that screen tests share."""

import asyncio
import time

from snapshots import LINE, judged, loader, rank, starved, worker

from dltop.diagnose.verdict import diagnose
from dltop.feed.replay_file import Recorder
from dltop.snapshot.schema import Gpu, GpuIdle
from dltop.ui.app import Monitor


class Screen:
    def __init__(self, pilot):
        self.app, self.pilot, self.press = pilot.app, pilot, pilot.press

    @property
    def rows(self):
        page = self.app.screen
        return [row for part in (page.body, page.footer) for row in part.render_lines(part.size.region)]

    @property
    def text(self):
        return "\n".join(row.text.rstrip() for row in self.rows)

    @property
    def scrollbar(self):
        """One character a row, with # for the handle. It is empty if there is no scrollbar."""
        body = self.app.screen.body
        bar = body.vertical_scrollbar
        rows = bar.render_lines(bar.size.region) if body.show_vertical_scrollbar else []
        return "".join(cell.text.replace(" ", "#" if cell.style.reverse else " ") for row in rows for cell in row)

    async def until(self, condition):
        deadline = time.monotonic() + 40
        while not condition():
            assert time.monotonic() < deadline, self.text
            await self.pilot.pause()

    async def shows(self, words):
        await self.until(lambda: words in self.text)

    def place_of(self, words):
        return next((row.text.index(words), y) for y, row in enumerate(self.rows) if words in row.text)

    async def click(self, words):
        await self.pilot.click(offset=self.place_of(words))


def drive(feed, steps, size=(80, 24), **options):
    """Runs `steps`, and raises the error that ended the app, if one did."""

    async def main():
        app = Monitor(feed, 0.05, **options)
        async with app.run_test(size=size) as pilot:
            await steps(Screen(pilot))
        if app.return_value:
            raise app.return_value

    asyncio.run(main())


def recorded(path, *snapshots, dumps=()):
    with open(path, "wb") as file:
        recorder = Recorder(file)
        for snapshot in snapshots:
            recorder.add(snapshot)
        if dumps:
            recorder.add_dump(snapshots[-1].time, dumps)
    return str(path)


def stalled(**facts):
    workers = (*map(worker, range(3)), worker(3, state="blocked", for_s=42.0, sample=48113, frame=LINE))
    stuck = loader(4, workers=workers, phase="waiting", for_s=42.0, gpu_idle=GpuIdle(0.1, 0.07, 1), **facts)
    return judged(rank(stuck, gpu=Gpu(0, "GPU-1", "NVIDIA H100", 0, 61 << 30, 80 << 30, 92)))


def hung(**facts):
    return diagnose(stalled(**facts)._replace(hung_after_s=30))


def several_ranks():
    return judged(*(rank(starved() if n == 1 else loader(), number=n, world_size=4) for n in range(4)))
