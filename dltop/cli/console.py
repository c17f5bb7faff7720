"""Printing, and the files that commands write."""

from __future__ import annotations

import os
import shutil
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from dltop.errors import DltopError
from dltop.view.lines import Line, plain

ALARM = 3
PIPED_WIDTH, NARROWEST = 110, 80


def interactive() -> bool:
    return sys.stdout.isatty() and sys.stdin.isatty() and os.environ.get("TERM") != "dumb"


def ascii_only(options: Namespace) -> bool:
    return bool(getattr(options, "ascii", False)) or "utf" not in sys.stdout.encoding.lower()


def width() -> int:
    return max(NARROWEST, shutil.get_terminal_size((PIPED_WIDTH, 0)).columns)


def write(text: str) -> None:
    try:
        sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "backslashreplace"))
        sys.stdout.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        raise DltopError(f"cannot write the output: {error.strerror}") from None


def show(lines: list[Line], options: Namespace) -> None:
    write(plain(lines, ascii_only(options)))


def say(message: str) -> None:
    sys.stderr.write(plain([[(f"dltop: {message}", "")]]))


@contextmanager
def created(path: str, replace: bool) -> Iterator[BinaryIO]:
    """A file that only its owner can read: it names paths, hosts and error messages."""
    try:
        with open(path, "wb" if replace else "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            yield file
    except FileExistsError:
        raise DltopError(f"{path} exists: remove it, or name another file") from None
    except OSError as error:
        raise DltopError(f"cannot write {path}: {error.strerror}") from None
