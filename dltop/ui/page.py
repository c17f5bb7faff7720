"""What all screens share: a line of keys, and for long pages a scroll position."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, ClassVar, TypeVar, cast

from textual.binding import Binding, BindingType

from dltop.errors import DltopError
from dltop.ui.canvas import Canvas
from dltop.view.lines import Line, length_of

if TYPE_CHECKING:
    from dltop.ui.app import Monitor

T = TypeVar("T")


class Page(Canvas):
    @property
    def monitor(self) -> Monitor:
        return cast("Monitor", self.app)

    def on_resize(self) -> None:
        self.redraw(afresh=True)

    def on_screen_resume(self) -> None:
        self.redraw(afresh=True)

    def draw(self, width: int, height: int) -> list[Line]:
        raise NotImplementedError

    def keys(self) -> list[str]:
        """Each is a key and what it does. Those at the end are dropped first."""
        return ["q quit", "esc back"]

    def redraw(self, afresh: bool = False) -> None:
        width, height = self.size if all(self.size) else self.app.size
        footer: Line = []
        for key, _, action in (entry.partition(" ") for entry in self.keys()):
            entry = [(f" {key}", "bold"), (f" {action} ", "dim")]
            footer += entry if length_of(footer + entry) <= width + 1 else []
        body = self.draw(width, height - 1)[: height - 1]
        self.show([*body, *[[]] * (height - 1 - len(body)), footer], width, afresh)

    def in_background(self, work: Callable[[], T], done: Callable[[T | DltopError], None]) -> None:
        """A daemon thread, so that quitting never waits for py-spy or a host."""
        app = self.monitor

        def run() -> None:
            try:
                result: T | DltopError = work()
            except DltopError as error:
                result = error
            except Exception as error:
                app.fail(error)
                return
            with suppress(RuntimeError):  # the app has gone
                app.call_from_thread(done, result)

        threading.Thread(target=run, daemon=True).start()


class ScrollingPage(Page):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "scroll_by(-1)"),
        Binding("down,j", "scroll_by(1)"),
        Binding("pageup", "scroll_by(-15)"),
        Binding("pagedown", "scroll_by(15)"),
        Binding("home", "scroll_by(-1000000)"),
        Binding("end", "scroll_by(1000000)"),
    ]
    _top = 0

    def content(self, width: int) -> list[Line]:
        raise NotImplementedError

    def draw(self, width: int, height: int) -> list[Line]:
        lines = self.content(width)
        self._top = max(0, min(self._top, len(lines) - height))
        shown = lines[self._top : self._top + height]
        if (below := len(lines) - self._top - height) > 0 and shown:
            shown[-1] = [(f" ▼ {below + 1} more lines", "dim")]
        return shown

    def action_scroll_by(self, rows: int) -> None:
        self._top += rows
        self.redraw()
