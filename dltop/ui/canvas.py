"""A screen without widgets: it shows lines, and sends the terminal only the cells that changed."""

from __future__ import annotations

import functools
import os
from itertools import zip_longest
from operator import ne

from rich.cells import cell_len
from rich.segment import Segment
from rich.style import Style
from textual.geometry import Region
from textual.screen import Screen
from textual.strip import Strip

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
    changed = bytes(map(ne, before, after))
    return changed.index(True), changed.rindex(True) + 1


class Canvas(Screen[None], inherit_bindings=False):
    ALLOW_SELECT = False
    AUTO_FOCUS = ""

    def __init__(self, ascii_only: bool) -> None:
        super().__init__()
        self._ascii_only = ascii_only
        self.shown: list[Line] = []
        self._strips: dict[int, Strip] = {}  # Textual asks again for every row between two that changed

    def show(self, lines: list[Line], width: int) -> None:
        old, self.shown = self.shown, [finish(line, width, self._ascii_only) for line in lines]
        regions = []
        for row, (before, after) in enumerate(zip_longest(old, self.shown, fillvalue=Line())):
            if before != after:
                start, end = _changed_cells(before, after, width)
                regions.append(Region(start, row, end - start, 1))
                self._strips.pop(row, None)
        if regions:
            self.refresh(*regions)

    def _strip(self, row: int, width: int) -> Strip:
        strip = self._strips.get(row)
        if strip is None or strip.cell_length != width:
            segments = (
                [Segment(text, _style(style)) for text, style in self.shown[row]] if row < len(self.shown) else []
            )
            strip = self._strips[row] = Strip(Segment.adjust_line_length(segments, width, _style("")), width)
        return strip

    def render_line(self, y: int) -> Strip:
        return self._strip(y, self.size.width)

    def render_lines(self, crop: Region) -> list[Strip]:
        # With no border, padding or background to add, Textual's style pass would only cost time.
        width = self.size.width
        return [self._strip(y, width).crop(crop.x, crop.right) for y in crop.line_range]
