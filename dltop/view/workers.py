"""The table of workers, with their child processes."""

from __future__ import annotations

from collections.abc import Sequence

from rich.cells import cell_len

from dltop.snapshot import units
from dltop.snapshot.schema import Loader, Process, Rank, Worker
from dltop.view import table
from dltop.view.lines import clipped_path
from dltop.view.table import Cells, Column, text_or_dash

ALARMING = ("blocked", "spinning", "stopped", "dead")
CHILDREN_LISTED = 3
# The SAMPLE column takes the first of these that holds its texts. Few steps keep the columns after it still.
SAMPLE_WIDTHS = (8, 12, 25, 44)
WIDE = 150


def _sample(worker: Worker) -> tuple[int, str, str] | None:
    """Its index to sort by, its name, and its file."""
    name = worker.sample_text or "" if worker.sample is None else str(worker.sample)
    file = worker.file if worker.file and worker.file not in name else ""
    return (-1 if worker.sample is None else worker.sample, name, file) if name or file else None


def _sample_text(sample: tuple[int, str, str] | None, width: int = SAMPLE_WIDTHS[-1]) -> str:
    if sample is None:
        return units.DASH
    _, name, file = sample
    if not file:
        return clipped_path(name, width) if "/" in name else name
    return f"{name} {clipped_path(file, max(12, width - cell_len(name) - bool(name)))}".lstrip()


def _state(worker: Worker) -> tuple[bool, str] | None:
    return (worker.state not in ALARMING, worker.state) if worker.state else None


def _state_text(state: tuple[bool, str] | None) -> str:
    return units.DASH if state is None else state[1] if state[0] else state[1].upper()


def _whole(value: float | None) -> str:
    return units.DASH if value is None else f"{value:.0f}"


def private_bytes(worker: Worker) -> int | None:
    """It is part of RSS. It is also read less often, so in a recording it may be from before memory was freed."""
    return worker.uss_bytes and min(worker.uss_bytes, worker.rss_bytes or worker.uss_bytes)


COLUMNS = (
    Column(
        "#", 3, lambda w: w.id, text_or_dash, "torch's worker id; a dash for the training process", descending=False
    ),
    Column("PID", 7, lambda w: w.pid, text_or_dash, "its process, as seen from here", descending=False),
    Column(
        "STATE",
        9,
        _state,
        _state_text,
        "starting, fetching, collating, idle, no data or exited; BLOCKED, SPINNING, STOPPED or DEAD. "
        "A child process has its name here",
        True,
        False,
    ),
    Column(
        "FOR",
        7,
        lambda w: w.for_s,
        units.seconds,
        "time on this sample, or in this state; a lower bound without the hook",
    ),
    Column("CPU%", 4, lambda w: w.cpu_percent, _whole, "of one core, over the last 3 s, with its subprocesses"),
    Column("RSS", 8, lambda w: w.rss_bytes, units.size, "resident memory, counting pages shared with other processes"),
    Column(
        "PRIVATE", 8, private_bytes, units.size, "the part of RSS that is its alone: what one more worker would cost"
    ),
    Column(
        "SAMPLE",
        SAMPLE_WIDTHS[0],
        _sample,
        _sample_text,
        "its index in the dataset, its key, or which item of the worker's stream it is; and its file, once it lasts",
        True,
    ),
    Column(
        "READ/s",
        8,
        lambda w: w.read_bytes_per_s,
        units.size,
        "bytes read from files and pipes, cached or not; mapped files are not counted",
    ),
    Column("FETCH", 7, lambda w: w.fetch_ms.p50, units.milliseconds, "median time to fetch and collate a batch"),
    Column("p99", 7, lambda w: w.fetch_ms.p99, units.milliseconds, "its 99th percentile"),
    Column(
        "FETCH%",
        6,
        lambda w: w.busy_fraction,
        units.percent,
        "share of the recent window spent on batches, whether computing or waiting for storage",
    ),
    Column("BATCHES", 8, lambda w: w.batches, text_or_dash, "finished in the whole run"),
    Column("DISK/s", 8, lambda w: w.disk_bytes_per_s, units.size, "bytes that came from local storage"),
    Column("THR", 4, lambda w: w.threads, text_or_dash, "threads in its process"),
    Column(
        "AT",
        36,
        lambda w: w.frame and units.place(w.frame),
        text_or_dash,
        "its line, once a phase has run long",
        True,
        False,
    ),
)


def _sample_width(rows: Sequence[Worker], children: bool, width: int) -> int:
    texts = [_sample_text(_sample(worker)) for worker in rows]
    texts += [child.file or "" for worker in rows for child in worker.children if children]
    longest = max(map(len, texts), default=0)
    widths = SAMPLE_WIDTHS if width >= WIDE else SAMPLE_WIDTHS[:-1]
    return next((each for each in widths if each >= longest), widths[-1])


def columns_for(rows: Sequence[Worker], children: bool, width: int) -> list[Column]:
    """SAMPLE is as wide as these rows need."""
    room = _sample_width(rows, children, width)
    return [
        column._replace(width=room, text=lambda sample: _sample_text(sample, room))
        if column.title == "SAMPLE"
        else column
        for column in COLUMNS
    ]


def _child_cells(child: Process, last: bool, sample_width: int) -> Cells:
    return {
        "#": "└" if last else "├",
        "PID": str(child.pid),
        "STATE": child.name,
        "CPU%": _whole(child.cpu_percent),
        "RSS": units.size(child.rss_bytes),
        "SAMPLE": clipped_path(child.file or "", sample_width),
    }


def children_of(worker: Worker, columns: Sequence[Column]) -> list[Cells]:
    children = worker.children
    if not children:
        return []
    shown = children if len(children) <= CHILDREN_LISTED else children[: CHILDREN_LISTED - 1]
    room = next(column.width for column in columns if column.title == "SAMPLE")
    rows = [_child_cells(child, child is children[-1], room) for child in shown]
    return rows + [{"#": "└", "STATE": f"{len(children) - len(shown)} more"}] * (len(shown) < len(children))


def filtered(rows: Sequence[Worker], wanted: str) -> Sequence[Worker]:
    def facts(w: Worker) -> list[object]:
        own = [w.id, w.pid, w.state, w.sample, w.sample_text, w.file, w.thread, w.frame and units.place(w.frame)]
        return [*own, *(fact for child in w.children for fact in (child.pid, child.name, child.file))]

    return [worker for worker in rows if table.matches(facts(worker), wanted)] if wanted else rows


def style_of(worker: Worker) -> str:
    return "bad" if worker.state in ALARMING else "dim" if worker.state in ("exited", "no data") else ""


def rows_of(rank: Rank, loader: Loader | None) -> Sequence[Worker]:
    return (loader.fetchers or rank.producers) if loader else (rank.main, *rank.producers)


def title_of(rank: Rank, loader: Loader | None) -> str:
    if loader is None or not loader.fetchers:
        return "Threads and processes" if rank.producers else "Process"
    if loader.inline:
        return "Fetching in the training process"
    return "Producer threads" if any(worker.thread for worker in loader.workers) else "Workers"


def settings_of(loader: Loader) -> str:
    """With no batch size of its own, as when the dataset makes the batches, a loader has the measured one."""
    settings = loader.settings
    count = settings.batch_size or loader.samples_per_batch
    batch = [units.plural(round(count), "sample")] if count else []
    batch += [units.size(loader.batch_bytes)] if loader.batch_bytes else []
    facts = [
        f"batches of {' and '.join(batch)}" if batch else "",
        f"prefetch {settings.prefetch_factor}" if settings.prefetch_factor and settings.num_workers else "",
        units.plural(settings.shards, "shard") if settings.shards else "",
        "pinned" if settings.pin_memory else "",
    ]
    return ", ".join(filter(None, facts))
