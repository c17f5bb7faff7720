"""The whole run on the screen."""

import re
import time
from contextlib import closing

import pytest
from screens import drive
from snapshots import Scripted, judged
from weeks import DAY, DOWNLOAD, MadeUpRun, period

from dltop.collect.job import EndedJob
from dltop.feed.local import LocalFeed


@pytest.fixture
def three_days(monkeypatch):
    """From 2023-11-14 22:13:20, with five slow minutes after a day."""
    monkeypatch.setenv("TZ", "UTC")
    time.tzset()
    parts = [period(0, DAY), period(DAY, 300, 0.7, line=DOWNLOAD), period(DAY + 300, 2 * DAY)]
    with closing(LocalFeed(EndedJob([MadeUpRun().end(parts)]))) as feed:
        yield Scripted(feed.snapshot())
    monkeypatch.undo()
    time.tzset()


def row(screen, label):
    return next(line for line in screen.text.splitlines() if line.startswith(f" {label}"))


def test_an_incident_is_marked_where_it_was_and_can_be_zoomed_to(three_days):
    async def steps(screen):
        assert "▲" in row(screen, "Incidents")
        await screen.press("l")
        assert row(screen, "Incidents").index("▲") == 12 + 58 // 3 and "└11-16" in screen.text
        await screen.press("n")
        assert row(screen, "Incidents").count("▲") in (19, 20, 21) and "data.py:52 download" in screen.text
        assert "2023-11-15 22:13:20 to 22:18:20, 4 min lost" in screen.text
        axis = next(line for line in screen.text.splitlines() if "└" in line)
        assert re.findall(r"└(\d+:\d+)", axis) == ["22:10", "22:15", "22:20"]
        assert axis.index("└22:15") == 12 + int(58 * 400 / 900)
        await screen.press("+", "+")
        assert row(screen, "Incidents").count("▲") == 58 and "input 70%" in row(screen, "In view")
        await screen.press(*["right"] * 6)
        assert "▲" not in row(screen, "Incidents") and "decode 100%" in row(screen, "Fetch")
        await screen.press(*"-" * 20, "left")
        assert "2023-11-14 22:13:20 to 2023-11-17 22:18:20" in screen.text

    drive(three_days, steps)


def test_without_a_history_the_page_says_so():
    async def steps(screen):
        await screen.press("l", "+", "left", "n", "w")
        assert "no history of this run" in screen.text

    drive(Scripted(judged()), steps)
