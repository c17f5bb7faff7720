import fcntl
import os
from contextlib import closing

import pytest

from dltop.record import folder, layout
from dltop.record.documents import Settings
from dltop.record.layout import BATCHES, LOADER
from dltop.record.reader import RunReader
from dltop.record.writer import RunFile


@pytest.fixture
def lane():
    file = RunFile()
    region = file.map(file.add_lane(layout.LOADER_LANE), layout.LOADER_LANE)
    with closing(RunReader(file.path)) as reader:
        yield region, reader


def append(region, tasks):
    for task in tasks:
        region.append(BATCHES, LOADER.batches, *layout.Batch(1, task, 0, 0, 0, 0, 0, 0))


def test_each_entry_is_read_once_and_overwritten_ones_are_counted(lane):
    region, reader = lane
    append(region, range(10))
    reader.update()
    append(region, range(10, 3000))
    reader.update()
    ring = reader.loaders[0].batches
    assert [batch.task for batch in ring.fresh] == list(range(3001 - BATCHES.capacity, 3000))
    assert ring.skipped == 3000 - 10 - len(ring.fresh)


def test_a_torn_entry_is_skipped_and_counted(lane):
    region, reader = lane
    append(region, range(3))
    region.words[(BATCHES.offset + 2 * BATCHES.entry.size) // 8 - 1] = 0
    reader.update()
    ring = reader.loaders[0].batches
    assert ([batch.task for batch in ring.entries], ring.skipped) == ([0, 2], 1)


def test_a_half_written_note_leaves_the_last_whole_one(lane):
    region, reader = lane
    region.write(layout.SETTINGS, {"name": "first"})
    reader.update()
    region.write(layout.SETTINGS, {"name": "second"})
    region.raw[layout.SETTINGS.offset + 12] ^= 1
    reader.update()
    assert reader.loaders[0].settings.value == Settings("first")


def test_only_old_dead_runs_are_removed(runs):
    runs.mkdir()
    paths = [runs / f"run-{number}-00000000.dltop" for number in range(40)]
    for age, path in enumerate([*paths, runs / "notes.txt"]):
        path.touch()
        os.utime(path, (1e9 - age, 1e9 - age))
    with open(paths[-1]) as running:
        fcntl.flock(running, fcntl.LOCK_SH)
        folder.prune(str(runs))
    assert set(runs.iterdir()) == {*paths[: folder.DEAD_RUNS_KEPT], paths[-1], runs / "notes.txt"}


def test_a_planted_symlink_is_passed_over_for_the_next_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("DLTOP_DIR")
    monkeypatch.setattr(folder, "folders", lambda: [str(tmp_path / "planted"), str(tmp_path / "next")])
    (tmp_path / "target").mkdir()
    (tmp_path / "planted").symlink_to(tmp_path / "target")
    assert os.path.dirname(RunFile().path) == str(tmp_path / "next")
    assert not list((tmp_path / "target").iterdir())


def test_the_words_fit_before_the_histogram_and_a_worker_takes_32_kib():
    assert max(len(layout.LOADER), len(layout.FETCH)) <= layout.HISTOGRAM_WORD
    assert layout.LANE_BYTES[layout.WORKER_LANE] == 32 << 10
