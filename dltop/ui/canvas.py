"""The one widget: it shows lines, and sends the terminal only the cells that changed."""

from __future__ import annotations

import functools
import os

from rich.cells import cell_len
from rich.segment import Segment
from rich.style import Style
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from dltop.view.lines import Line, finish

# The terminal's own sixteen colours, so that any theme stays readable.
STYLES = {"good": "green", "warn": "yellow", "bad": "bold red", "accent": "cyan"}


@functools.cache
def _style(name: str) -> Style:
    style = Style.parse(" ".join(STYLES.get(word, word) for word in name.split()) or "none")
    return style.without_color if os.environ.get("NO_COLOR") else style


def _changed_cells(old: Line, new: Line, width: int) -> tuple[int, int]:
    """The first column that differs, and the one after the last."""
    before, after = ("".join(text for text, _ in line) for line in (old, new))
    same_spans = [(len(text), style) for text, style in old] == [(len(text), style) for text, style in new]
    if not same_spans or cell_len(before) != len(before) or cell_len(after) != len(after):
        return 0, min(width, max(cell_len(before), cell_len(after)))
    changed = [column for column, (was, now) in enumerate(zip(before, after, strict=True)) if was != now]
    return changed[0], changed[-1] + 1


class Canvas(Widget):
    DEFAULT_CSS = "Canvas { width: 1fr; height: 1fr; }"
    ALLOW_SELECT = False

    def __init__(self, ascii_only: bool) -> None:
        super().__init__()
        self._ascii_only = ascii_only
        self.shown: list[Line] = []

    def show(self, lines: list[Line], width: int) -> None:
        old, self.shown = self.shown, [finish(line, width, self._ascii_only) for line in lines]
        regions = []
        for row in range(max(len(old), len(self.shown))):
            before, after = (page[row] if row < len(page) else [] for page in (old, self.shown))
            if before != after:
                start, end = _changed_cells(before, after, width)
                regions.append(Region(start, row, end - start, 1))
        if regions:
            self.refresh(*regions)

    def render_line(self, y: int) -> Strip:
        line = self.shown[y] if y < len(self.shown) else []
        return Strip([Segment(text, _style(style)) for text, style in line]).adjust_cell_length(
            self.size.width, _style("")
        )

    def render_lines(self, crop: Region) -> list[Strip]:
        # With no border, padding or background to add, Textual's style pass would only cost time.
        return [self.render_line(y).crop(crop.x, crop.right) for y in crop.line_range]
