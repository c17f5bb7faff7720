"""`report`, `replay` and `compare` take files as people save them, or say why not."""

import gzip
import io
import itertools
import json
import lzma
import os
import tarfile
import tempfile
import threading
from contextlib import suppress

import pytest
from harness import FIXTURES
from snapshots import judged, loader, rank

from dltop.cli import files
from dltop.export.data import json_line
from dltop.feed import unpacking
from dltop.record import reader

RUN = gzip.decompress((FIXTURES / "format-2.dltop.gz").read_bytes())
RECORDING = (FIXTURES / "format-1.dlrec").read_bytes()
LINES = [json_line(judged(rank(loader(batches=count)), time=1e9 + count)) for count in (100, 200, 300)]
STREAM, VALUES = "".join(LINES), list(map(json.loads, LINES))
FORMS = {
    "as printed": STREAM,
    "under nohup": "nohup: ignoring input\n" + STREAM + "Terminated\n",
    "among a log's lines": "".join(f"{{'loss': 0.3}}\n{line}{{\"epoch\": 1}}\n" for line in LINES),
    "labelled by srun": "".join(f"0: {line}" for line in LINES),
    "through jq": "".join(json.dumps(value, indent=2) + "\n" for value in VALUES),
    "with sorted keys": "".join(json.dumps(value, indent=4, sort_keys=True) + "\n" for value in VALUES),
    "with no indent": "".join(json.dumps(value, indent=0) + "\n" for value in VALUES),
    "with every number a float": json.dumps(json.loads(json.dumps(VALUES), parse_int=float)),
    "in a list": json.dumps(VALUES),
    "in a pretty list": json.dumps(VALUES, indent=1),
    "from Windows": STREAM.replace("\n", "\r\n").encode("utf-16"),
    "with a mark of its encoding": STREAM.encode("utf-8-sig"),
    "gzipped": gzip.compress(STREAM.encode()),
    "from Windows, and gzipped": gzip.compress(STREAM.encode("utf-16")),
    "gzipped a line at a time": b"".join(gzip.compress(line.encode()) for line in LINES),
}


@pytest.fixture
def saved(tmp_path):
    def save(content, through_a_pipe=False):
        path, content = tmp_path / "saved", content.encode() if isinstance(content, str) else content
        path.unlink(missing_ok=True)
        if through_a_pipe:
            os.mkfifo(path)
            threading.Thread(target=path.write_bytes, args=(content,), daemon=True).start()
        else:
            path.write_bytes(content)
        return path

    return save


def batches(printed):
    return [json.loads(line)["ranks"][0]["loaders"][0]["batches"] for line in printed.out.splitlines()]


@pytest.mark.parametrize("form", FORMS)
def test_a_saved_stream_gives_the_same_however_it_was_saved(command, saved, form):
    path = saved(FORMS[form])
    report, replay = command("report", path, "--json"), command("replay", path, "--json")
    assert [json.loads(line) for line in (replay.out + report.out).splitlines()] == [*VALUES, VALUES[-1]]
    assert not report.err and not replay.err
    assert "The same speed" in command("compare", path, path).out


@pytest.mark.parametrize("content", [RUN, RECORDING, STREAM.encode()], ids=["a run file", "a recording", "JSON"])
@pytest.mark.parametrize("action", ["report", "replay"])
def test_anything_may_be_gzipped_or_come_through_a_pipe(command, saved, content, action):
    plain = command(action, saved(content), "--json").out
    assert command(action, saved(gzip.compress(content)), "--json").out == plain
    assert command(action, saved(content, True), "--json").out == plain
    assert command(action, saved(gzip.compress(content), True), "--json").out == plain


def test_a_folder_stands_for_its_run(command, tmp_path):
    (tmp_path / "run-7-0123abcd.dltop.gz").write_bytes(gzip.compress(RUN))
    assert batches(command("report", tmp_path, "--json")) == batches(command("replay", tmp_path, "--json")) == [19]
    assert "The same speed" in command("compare", tmp_path, tmp_path).out


@pytest.mark.parametrize("form", ["as printed", "through jq", "gzipped"])
def test_a_stream_that_is_cut_off_gives_its_whole_snapshots_and_says_so(command, saved, form):
    path = saved(FORMS[form][:-40])
    report, replay = command("report", path, "--json"), command("replay", path, "--json")
    assert batches(report) == batches(replay)[-1:] != [300] and "cut off" in report.err and "cut off" in replay.err


def tarred():
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        archive.add(FIXTURES / "format-1.dlrec", "run")
    return packed.getvalue()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (LINES[0][:900], "is cut off at line 1"),
        (
            "nohup: ignoring input\n" + LINES[0].replace('"state":', '"state"', 1),
            "not valid JSON (expecting ':' delimiter) at line 2",
        ),
        (LINES[0].replace('"schema":1', '"schema":2'), "schema 2 and this dltop reads 1: upgrade"),
        (LINES[0].replace('"pid":1001', '"pid":"x"'), "ranks: loaders: workers: pid: expected a finite int, found 'x'"),
        (LINES[0].rstrip()[:-1] + ",}", "not valid JSON"),
        ('{"schema": 2, "job": {}}', "upgrade dltop"),
        ('{"schema": 1, "processes": []}', "save one with `dltop report --json`"),
        ("nohup: ignoring input\n", "not a dltop run file, a recording or saved --json output"),
        ("", "is empty"),
        (gzip.compress(RUN)[:200], "cut off"),
        (gzip.compress(STREAM.encode())[:12], "gzip file that is cut off"),
        (gzip.compress(STREAM.encode())[:-8] + bytes(8), "gzip file that is damaged"),
        (lzma.compress(RUN[:999]), "if it is an archive, unpack it first"),
        (tarred(), "if it is an archive, unpack it first"),
    ],
    ids=range(14),
)
@pytest.mark.parametrize("action", ["report", "replay"])
def test_what_cannot_be_read_gets_its_cause_under_its_own_name(command, saved, content, words, action):
    path = saved(content, through_a_pipe=True)
    (line,) = command(action, path, status=1).err.splitlines()
    assert words in line and line.startswith(f"dltop: {path} ")


@pytest.mark.parametrize(("unit", "factor"), [("milliseconds", 1e3), ("microseconds", 1e6), ("nanoseconds", 1e9)])
@pytest.mark.parametrize("field", ["time", "started_at"])
@pytest.mark.parametrize("action", ["report", "replay"])
def test_times_in_a_finer_unit_are_refused(command, saved, unit, factor, field, action):
    value = json.loads(LINES[0])
    (value if field == "time" else value["ranks"][0])[field] = int(1.8e9 * factor)
    assert f"times in {unit} ({field} is 18" in command(action, saved(json.dumps(value)), status=1).err


@pytest.fixture
def endless(tmp_path, monkeypatch):
    """A pipe that never ends, so that only a limit can end the test. The limits are lowered to save time."""
    monkeypatch.setattr(unpacking, "MOST_WITHOUT_A_SNAPSHOT", 16 << 20)
    monkeypatch.setattr(unpacking, "ANY_RATIO_UP_TO", 1 << 19)
    monkeypatch.setattr(files, "MAX_UNPACKED_BYTES", 2 << 20)
    os.mkfifo(path := tmp_path / "endless")

    def pour(start, filling):
        with suppress(BrokenPipeError), open(path, "wb") as pipe:
            pipe.writelines(itertools.chain([start], itertools.repeat(filling)))

    def begin(start, filling, packed):
        parts = start, filling * ((1 << 20) // len(filling))
        threading.Thread(target=pour, args=tuple(map(gzip.compress, parts)) if packed else parts, daemon=True).start()
        return path

    return begin


@pytest.mark.parametrize(
    ("start", "filling", "packed", "words"),
    [
        (b"", b"y\n", False, "with no dltop snapshot"),
        (STREAM.encode(), b"\0", False, "with no dltop snapshot"),
        (b"", os.urandom(1 << 16).hex().encode(), True, "with no dltop snapshot"),
        (b"", b"\0", True, "times its size"),
        (STREAM.encode(), b'"ranks"', True, "times its size"),
        (RUN, b"\0", False, "which no dltop run file does"),
        (RUN, b"\0", True, "which no dltop run file does"),
    ],
    ids=range(7),
)
@pytest.mark.parametrize("action", ["report", "replay"])
def test_what_goes_on_for_ever_is_refused(command, endless, start, filling, packed, words, action):
    path = endless(start, filling, packed)
    (line,) = command(action, path, status=1).err.splitlines()
    assert words in line and line.startswith(f"dltop: {path} ")


@pytest.mark.parametrize("packed", [False, True])
def test_a_recording_is_read_no_further_than_its_first_damage(command, endless, packed):
    read = command("replay", endless(RECORDING, b"\0", packed), "--json")
    assert read.out == command("replay", FIXTURES / "format-1.dlrec", "--json").out and "intact part" in read.err


def test_a_gzipped_run_file_beyond_the_limit_is_refused(command, saved, monkeypatch):
    monkeypatch.setattr(reader, "MAX_UNPACKED_BYTES", len(RUN))
    command("report", saved(gzip.compress(RUN)))
    assert "which no dltop run file does" in command("report", saved(gzip.compress(RUN + b"\0")), status=1).err


def test_a_night_in_which_only_the_time_changed_is_within_the_limits(command, saved, monkeypatch):
    monkeypatch.setattr(unpacking, "MOST_WITHOUT_A_SNAPSHOT", 1 << 18)
    monkeypatch.setattr(unpacking, "ANY_RATIO_UP_TO", 1 << 18)
    night = "".join(json.dumps({**VALUES[0], "time": 1e9 + second}) + "\n" for second in range(1000))
    assert json.loads(command("report", saved(gzip.compress(night.encode())), "--json").out)["time"] == 1e9 + 999


@pytest.mark.parametrize("content", [RUN, RECORDING, STREAM.encode()], ids=["a run file", "a recording", "JSON"])
def test_what_is_unpacked_has_no_name_that_a_kill_could_leave_behind(saved, tmp_path, monkeypatch, content):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    with files.opened(str(saved(gzip.compress(content), True))) as file, files.as_recording(file) as path:
        assert os.readlink(path).startswith(str(scratch)) and not os.listdir(scratch)
