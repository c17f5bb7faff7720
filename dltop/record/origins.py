"""Tells from a file's name whose code it is. The hook and the viewer both sort frames by this."""

from __future__ import annotations

import functools
import re

_INSTALLED = re.compile(r"/(?:site|dist)-packages/([^/.]+)")
_STANDARD = re.compile(r"/lib(?:64)?/python3\.\d+t?/([^/.]*)|^<(?:frozen (\w+))?")
_MACHINERY = re.compile(r"/(torch(?:data)?)/|/(dltop)/(?:hook/|keeper/|probes/|record/|tune/|gc_gate)")


@functools.lru_cache(maxsize=2048)
def package_of(file: str) -> str | None:
    """None for the user's own code."""
    if file in ("<string>", "<stdin>") or file.startswith("<ipython"):
        return None
    found = _INSTALLED.search(file) or _MACHINERY.search(file) or _STANDARD.search(file)
    return next(filter(None, found.groups()), "python") if found else None


def is_third_party(file: str) -> bool:
    """Installed, and neither torch nor dltop."""
    return bool(_INSTALLED.search(file)) and not _MACHINERY.search(file)
