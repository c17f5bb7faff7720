"""A screen without widgets: it shows lines, and sends the terminal only the cells that changed."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterator
from itertools import zip_longest
from operator import ne

from rich.cells import cell_len
from rich.color import ColorSystem
from rich.segment import Segment
from rich.style import Style
from textual.geometry import Region
from textual.screen import Screen
from textual.strip import Strip

from dltop.view.lines import Line, finish

# The terminal's own sixteen colours, so that any theme stays readable.
STYLES = {"good": "green", "warn": "yellow", "bad": "bold red", "accent": "cyan"}
# Changed cells, with the gaps that take fewer bytes to write again than to jump.
_RUN = re.compile(rb"\x01(?:\x00{0,6}\x01)*")


@functools.cache
def _style(name: str) -> Style:
    style = Style.parse(" ".join(STYLES.get(word, word) for word in name.split()) or "none")
    return style.without_color if os.environ.get("NO_COLOR") else style


def _styled(text: str, style: str) -> str:
    return _style(style).render(text, color_system=ColorSystem.STANDARD)


def _shape(line: Line) -> list[tuple[int, str]]:
    return [(len(text), style) for text, style in line]


def _changes(old: Line, new: Line) -> Iterator[tuple[int, str]]:
    """What to write, and at which column, to turn one row into the other."""
    before, after = ("".join(text for text, _ in line) for line in (old, new))
    if _shape(old) != _shape(new) or cell_len(before) != len(before) or cell_len(after) != len(after):
        yield 0, "".join(_styled(*span) for span in new) + " " * (cell_len(before) - cell_len(after))
        return
    column = 0
    for (earlier, _), (text, style) in zip(old, new, strict=True):
        if earlier != text:
            for run in _RUN.finditer(bytes(map(ne, earlier, text))):
                yield column + run.start(), _styled(text[run.start() : run.end()], style)
        column += len(text)


class Canvas(Screen[None], inherit_bindings=False):
    ALLOW_SELECT = False
    AUTO_FOCUS = ""

    def __init__(self, ascii_only: bool) -> None:
        super().__init__()
        self._ascii_only = ascii_only
        self._shown: list[Line] = []

    def show(self, lines: list[Line], width: int, afresh: bool) -> None:
        """`afresh` says that the terminal may no longer hold what was shown last."""
        old, self._shown = self._shown, [finish(line, width, self._ascii_only) for line in lines]
        if afresh:
            self.refresh()
        elif self.is_active and (driver := self.app._driver):
            # Textual's own partial update would send each row from the leftmost change on the whole screen.
            moves = [
                f"\x1b[{row};{column + 1}H{text}"
                for row, (before, after) in enumerate(zip_longest(old, self._shown, fillvalue=Line()), 1)
                if before != after
                for column, text in _changes(before, after)
            ]
            if moves:
                driver.write("".join(moves))

    def render_line(self, y: int) -> Strip:
        return self._strip(y, self.size.width)

    def render_lines(self, crop: Region) -> list[Strip]:
        # With no border, padding or background to add, Textual's style pass would only cost time.
        # Rows fill the crop, not our size: during a resize the two differ, and a short row crashes Textual.
        return [self._strip(y, crop.right).crop(crop.x) for y in crop.line_range]

    def _strip(self, y: int, width: int) -> Strip:
        line = self._shown[y] if y < len(self._shown) else []
        segments = [Segment(text, _style(style)) for text, style in line]
        return Strip(Segment.adjust_line_length(segments, width, _style("")), width)
