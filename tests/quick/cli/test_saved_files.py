"""`report`, `replay` and `compare` take files as people save them, or say why not."""

import gzip
import io
import json
import lzma
import os
import tarfile
import threading

import pytest
from harness import FIXTURES
from snapshots import judged, loader, rank

from dltop.export.data import json_line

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
        (lzma.compress(RUN[:999]), "xz file: unpack it first"),
        (tarred(), "tar file: unpack it first"),
    ],
    ids=range(14),
)
@pytest.mark.parametrize("action", ["report", "replay"])
def test_what_cannot_be_read_gets_its_cause_under_its_own_name(command, saved, content, words, action):
    path = saved(content, through_a_pipe=True)
    (line,) = command(action, path, status=1).err.splitlines()
    assert words in line and line.startswith(f"dltop: {path} ")
