"""The table of several runs: a sweep's trials, or all that are on record."""

from __future__ import annotations

from collections.abc import Sequence

from dltop.snapshot import units
from dltop.snapshot.schema import Trial
from dltop.view import hosts, table
from dltop.view.lines import STATE_STYLES, Line
from dltop.view.table import Column, text_or_dash


def title_of(trials: Sequence[Trial]) -> str:
    counts = (
        (sum(trial.state == state for trial in trials), word)
        for state, word in (("crashed", "failed"), ("running", "running"), ("gone", "gone"))
    )
    return ", ".join([units.plural(len(trials), "run"), *(f"{count} {word}" for count, word in counts if count)])


def columns_for(trials: Sequence[Trial]) -> list[Column]:
    short = hosts.short_names(frozenset(trial.host for trial in trials))
    columns = (
        Column("STATE", 0, lambda t: "FAILED" if t.state == "crashed" else t.state, str, "", True),
        Column("STARTED", 0, lambda t: t.started_at, units.moment, "", True),
        Column("RAN", 0, lambda t: t.seconds, units.span, ""),
        Column("HOST", 0, lambda t: short[t.host], str, "", True),
        Column("PID", 0, lambda t: t.pid, str, ""),
        Column("SLURM", 0, lambda t: t.slurm_job, text_or_dash, ""),
        Column("RANKS", 0, lambda t: t.ranks if t.ranks > 1 else None, lambda ranks: str(ranks or 1), ""),
        Column("INPUT", 0, lambda t: t.input, units.percent, ""),
        Column("SCRIPT", 0, lambda t: t.command[:24], str, "", True),
        Column("HOW IT ENDED", 0, lambda t: t.summary[:80] or None, lambda text: text or "", "", True),
    )
    return [
        column._replace(width=max(len(column.title), *(len(column.text(column.value(t))) for t in trials)))
        for column in columns
        if any(column.value(trial) is not None for trial in trials)
    ]


def rows(trials: Sequence[Trial]) -> list[Line]:
    return table.table(columns_for(trials), trials, lambda trial: STATE_STYLES.get(trial.state, ""), 999)
