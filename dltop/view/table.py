"""Tables whose columns are data: each knows its title, meaning, value and format."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dltop.view.lines import Line, clipped, padded


class Column(NamedTuple):
    title: str
    width: int
    value: Callable[[Any], Any]  # what it sorts by; None if not measured
    text: Callable[[Any], str]  # of the value
    meaning: str
    left: bool = False
    descending: bool = True


class Order(NamedTuple):
    column: int = 0
    flipped: bool = False


def fitting(columns: Sequence[Column], width: int) -> list[Column]:
    shown: list[Column] = []
    used = 1
    for column in columns:
        used += column.width + 1
        if used > width and shown:
            break
        shown.append(column)
    return shown


def sort(rows: Sequence[Any], columns: Sequence[Column], order: Order) -> list[Any]:
    """Rows that lack the value go last, whichever way it is sorted."""
    column = columns[order.column % len(columns)]
    known = [row for row in rows if column.value(row) is not None]
    known.sort(key=column.value, reverse=column.descending != order.flipped)
    return known + [row for row in rows if column.value(row) is None]


def _cells(columns: Sequence[Column], texts: Sequence[str]) -> str:
    cells = (clipped(text, column.width) for column, text in zip(columns, texts, strict=True))
    return "".join(
        " " + (cell.ljust(c.width) if c.left else cell.rjust(c.width)) for c, cell in zip(columns, cells, strict=True)
    )


def table(
    columns: Sequence[Column],
    rows: Sequence[Any],
    style_of: Callable[[Any], str],
    width: int,
    height: int | None = None,
    order: Order | None = None,
    selected: int | None = None,
) -> list[Line]:
    """A heading and up to `height` rows, scrolled to keep the selected one in view."""
    shown = fitting(columns, width)
    heading: Line = [(" ", "")]
    for position, column in enumerate(shown):
        sorted_here = order is not None and order != Order() and position == order.column % len(columns)
        heading.append((_cells([column], [column.title]), "bold reverse" if sorted_here else "bold"))
    count = len(rows) if height is None else max(1, height)
    first = min(max(0, (selected or 0) - count // 2), max(0, len(rows) - count))
    lines = [heading]
    for position, row in enumerate(rows[first : first + count], first):
        text = _cells(shown, [column.text(column.value(row)) for column in shown])
        line: Line = [("▸" if position == selected else " ", "bold"), (text, style_of(row))]
        lines.append(padded(line, width) if height else line)
    return lines
