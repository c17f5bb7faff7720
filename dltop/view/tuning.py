"""The answers of `tune` and `bench`, as plots with a recommendation."""

from __future__ import annotations

from dltop.snapshot import units
from dltop.tune.bench_results import BenchReport, Result
from dltop.tune.predictor import Prediction
from dltop.tune.remarks import nothing_helps
from dltop.tune.what_if import Tuning, arguments
from dltop.view import fetching, plots, table
from dltop.view.lines import Line, rule, wrapped
from dltop.view.table import Column, text_or_dash

EVERY_ROW_UP_TO = 24


def _yes_no(value: bool | None) -> str:
    return units.DASH if value is None else "yes" if value else "no"


def _rows(tuning: Tuning) -> list[Prediction]:
    """A search has too many results to list. Of those, keep the ones that differ from the best only in workers."""
    if len(tuning.predictions) <= EVERY_ROW_UP_TO:
        rows = list(tuning.predictions)
    else:
        family = tuning.recommended if tuning.recommended.num_workers else tuning.predictions[1]
        rows = [p for p in tuning.predictions if p.setting[1:] == family.setting[1:]]
    return sorted(dict.fromkeys([tuning.current, *rows, tuning.recommended]), key=lambda p: p.num_workers)


def tuning_page(tuning: Tuning, width: int) -> list[Line]:
    if nothing_helps(tuning.current, tuning.recommended, tuning.gain):
        return wrapped(tuning.verdict, width)
    rows = _rows(tuning)
    fastest = max(row.batches_per_s for row in rows)
    marks = {tuning.current: "now", tuning.recommended: "best"}
    bar_width = max(4, min(40, width - 66))
    columns = (
        Column("WORKERS", 7, lambda p: p.num_workers, str, ""),
        Column("PREFETCH", 8, lambda p: p.prefetch_factor, text_or_dash, ""),
        Column("ORDER", 5, lambda p: p.in_order, _yes_no, ""),
        Column("PERSIST", 7, lambda p: p.persistent_workers, _yes_no, ""),
        Column("BATCHES/s", 9, lambda p: p.batches_per_s, units.number, ""),
        Column("", bar_width, lambda p: p.batches_per_s, lambda speed: plots.bar(speed, fastest, bar_width), "", True),
        Column("WAIT", 4, lambda p: p.wait_fraction, units.percent, ""),
        Column("MEMORY", 8, lambda p: p.memory_bytes, units.size, ""),
        Column("", 7, lambda p: marks.get(p, "" if p.fits else "too big"), str, "", True),
    )
    basis = (
        f"{tuning.loader}: {tuning.batches_replayed} batches replayed on {units.plural(round(tuning.cores, 1), 'core')}"
    )
    return [
        [(" Use: ", "bold"), (arguments(tuning.recommended.setting), "good")],
        *wrapped(tuning.verdict, width, 6),
        rule(basis, width),
        *table.table(columns, rows, lambda p: "good" if p == tuning.recommended else "" if p.fits else "dim", width),
        *(line for caveat in tuning.caveats for line in wrapped(caveat, width, style="dim")),
    ]


def bench_page(report: BenchReport, width: int) -> list[Line]:
    fastest = max((result.samples_per_s or 0 for result in report.results), default=0)

    def pair(first: float | None, second: float | None) -> str:
        return f"{units.number(first)}/{units.number(second)}"

    setting = [
        Column("WORKERS", 7, lambda r: r.num_workers, str, ""),
        Column("BATCH", 5, lambda r: r.batch_size, text_or_dash, ""),
        Column("PREFETCH", 8, lambda r: r.prefetch_factor, text_or_dash, ""),
        Column("PIN", 3, lambda r: r.pin_memory, _yes_no, ""),
    ]
    speed = [
        Column("SAMPLES/s", 10, lambda r: r.samples_per_s, units.number, ""),
        Column("", 5, lambda r: r.spread, lambda spread: "" if spread is None else f"±{spread:.0%}", "", True),
        Column(
            "",
            24,
            lambda r: r,
            lambda r: "FAILED" if r.problem else plots.bar(r.samples_per_s or 0, fastest, 24),
            "",
            True,
        ),
    ]
    costs = [
        Column("WAIT ms", 11, lambda r: pair(r.wait_p50_ms, r.wait_p99_ms), str, ""),
        Column("FETCH ms", 11, lambda r: pair(r.fetch_p50_ms, r.fetch_p99_ms), str, ""),
        Column("FIRST", 6, lambda r: r.first_batch_s, units.seconds, ""),
        Column("CORES", 5, lambda r: r.cpu_cores, lambda cores: units.DASH if cores is None else f"{cores:.1f}", ""),
        Column("PEAK", 7, lambda r: r.peak_memory_bytes, units.size, ""),
        *[Column("COPY", 7, lambda r: r.copy_ms, units.milliseconds, "")] * any(r.copy_ms for r in report.results),
    ]

    def style_of(result: Result) -> str:
        return "bad" if result.problem else "good" if result == report.recommended else ""

    lines = [rule(f"Speed of {report.target}", width), *table.table(setting + speed, report.results, style_of, 999)]
    lines += [
        rule("Latency (p50/p99) and cost", width),
        *table.table(setting + costs, [r for r in report.results if r.runs], style_of, 999),
    ]
    if report.hot_lines:
        lines += fetching.hot_lines(report.hot_lines[:5], width)
    lines.append(rule("Verdict", width))
    for result in report.results:
        if result.problem:
            lines += wrapped(f"{result.combination.label} {result.problem}", width, style="bad")
    for warning in report.warnings:
        settings = f"num_workers={', '.join(map(str, warning.num_workers))}"
        lines += wrapped(
            f"WARNING {warning.code}, with {settings}: {warning.summary}. {warning.fix}", width, style="warn"
        )
    if best := report.recommended:
        lines.append(
            [
                (" Use: ", "bold"),
                (best.combination.label, "good"),
                (f" ({units.number(best.samples_per_s)} samples/s)", ""),
            ]
        )
    return lines + [line for note in report.notes for line in wrapped(note, width, style="dim")]
