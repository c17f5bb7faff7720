"""Nothing that dltop stores, shows or sends holds a job's secrets."""

import gzip
import os
import re
import subprocess
import zlib
from contextlib import suppress
from pathlib import Path

from harness import DLTOP, HOOKED, dltop, scrape, script, snapshot_where, until, watching

from dltop.export import markdown, text
from dltop.export.data import json_line
from dltop.feed.base import Scope
from dltop.feed.replay_file import Recorder
from dltop.view.lines import plain
from dltop.view.stacks import stacks

SECRET = re.compile(r".{0,60}(s3cr3t|jane\.doe).{0,20}")


def expanded(path):
    """The file's bytes, and each compressed part of it."""
    raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    parts = [raw]
    for start in re.finditer(rb"\x78[\x01\x9c\xda]", raw):
        with suppress(zlib.error):
            parts.append(zlib.decompressobj().decompress(raw[start.start() :]))
    return b"\n".join(parts).decode("latin-1")


def all_is_seen(snapshot):
    workers = [worker for rank in snapshot.ranks for loader in rank.loaders for worker in loader.workers]
    return sum(bool(w.stalled and w.frame) for w in workers) == 3 and any("hooks." in str(w.file) for w in workers)


def test_no_output_holds_a_secret_and_each_keeps_the_diagnosis(spawn, command, runs, tmp_path, monkeypatch):
    monkeypatch.setenv("DLTOP_LOG", str(tmp_path / "log"))
    job = spawn([*HOOKED, *script("secretive.py", "--token", "s3cr3t")], stderr=subprocess.DEVNULL)
    job.line("READY")
    guard = spawn([*DLTOP, "guard", "--pid", job.pid, "--exec", f"cat >> {tmp_path / 'alert'}"])
    metrics = spawn([*DLTOP, "export", "--pid", job.pid, "--prometheus", 0], stderr=subprocess.PIPE)
    with watching(job.pid, 1) as feed, open(tmp_path / "recording", "wb") as file:
        snapshot, dumps = snapshot_where(feed, all_is_seen), feed.dump(Scope(with_locals=True))
        recorder = Recorder(file)
        recorder.add(snapshot)
        recorder.add_dump(snapshot.time, feed.dump(Scope()))
    live = expanded(next(runs.iterdir()))
    scraped = scrape(metrics.line("dltop: serving ", stream=metrics.popen.stderr))
    assert 'word = "s3cr3t"' in dltop("dump", "--pid", job.pid, "--locals", "--unmasked").stdout
    job.tell()
    assert job.popen.wait() == 1
    logged = guard.popen.stdout.read().decode()
    copy = until(lambda: next(Path(os.environ["XDG_STATE_HOME"]).rglob("*.gz"), None))
    command("export", copy, "--trace", tmp_path / "trace")
    outputs = [
        (live, "{'status': 403, 'anything': '...'}"),
        (expanded(next(runs.iterdir())), "no postgresql://db/... for ..."),
        (expanded(copy), "'--hf-token', '...'"),
        (json_line(snapshot), "https://hooks.example.org/..."),
        (plain(text.report(snapshot, 200)) + markdown.markdown(snapshot), "rows ..."),
        (plain(stacks(dumps, 200, True)), 'table = "/data/rows.csv"'),
        (expanded(tmp_path / "recording"), r"request(\"...\", password=\"...\")"),
        (scraped, 'loader="rows ..."'),
        (command("report").out + command("report", "--list").out, "ConnectionError"),
        (logged, "ALERT"),
        ((tmp_path / "alert").read_text(), "RuntimeError"),
        ((tmp_path / "trace").read_text(), "rows ...: loop"),
        ((tmp_path / "log").read_text(), "secretive.py"),
    ]
    for output, diagnosis in outputs:
        assert not SECRET.search(output)
        assert diagnosis in output
