"""Reads a signal from an exit code."""

from __future__ import annotations


def is_by(number: int, exit_code: int | None) -> bool:
    """A process that handles a signal, and a shell around one, exit with 128 more than its number."""
    return exit_code in (-number, 128 + number)
