"""Saves the screen of a slow job as SVG, for the README: `python demo/screenshot.py PID FILE`.

`python demo/train.py --fault slow-read --fault-after 20 --workers 1` is such a job. The picture shows its paths, so
run a copy of the demo from a neutral folder.
"""

import asyncio
import re
import sys
from contextlib import closing
from pathlib import Path

from dltop.collect.job import LiveJob
from dltop.feed.local import LocalFeed
from dltop.snapshot.schema import Snapshot
from dltop.ui.app import Monitor

SLOW_FOR_S = 35


def is_telling(snapshot: Snapshot) -> bool:
    """The job has been slow for a while, and this machine's other processes would not show in the picture."""
    since = min((episode.first_at for episode in snapshot.earlier), default=snapshot.time)
    alone = not any(rank.cpu.others or (rank.cpu.free or 0) < 1 for rank in snapshot.ranks)
    starved = [finding.code for finding in snapshot.findings[:1]] == ["too-few-workers"]
    return starved and snapshot.time - since >= SLOW_FOR_S and alone


async def capture(pid: int) -> str:
    with closing(LocalFeed(LiveJob(pid))) as feed:
        app = Monitor(feed)
        async with app.run_test(size=(100, 28)) as pilot:
            while not is_telling(app.session.snapshot):
                await pilot.pause(0.5)
            return app.export_screenshot(title="dltop")


if __name__ == "__main__":
    picture = asyncio.run(capture(int(sys.argv[1])))
    picture = picture.replace("<svg ", '<svg xml:space="preserve" ', 1)
    # The web font would be fetched from elsewhere; any monospace font will do.
    Path(sys.argv[2]).write_text(re.sub(r"@font-face \{.*?\}", "", picture, flags=re.DOTALL))
