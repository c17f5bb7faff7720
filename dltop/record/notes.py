"""Encodes the small JSON documents of a run file."""

from __future__ import annotations

import json
import zlib
from typing import Any

MAX_EXPANDED_BYTES = 256 * 1024


def pack_note(content: dict[str, Any]) -> bytes:
    body = zlib.compress(json.dumps(content, separators=(",", ":")).encode(), 1)
    return len(body).to_bytes(4, "little") + body


def unpack_note(raw: bytes) -> dict[str, Any] | None:
    """The note's content, or None if it is empty, half written or damaged."""
    length = int.from_bytes(raw[:4], "little")
    if not length:
        return None
    inflater = zlib.decompressobj()
    try:
        content = json.loads(inflater.decompress(raw[4 : 4 + length], MAX_EXPANDED_BYTES))
    except (zlib.error, ValueError, RecursionError):
        return None
    return content if inflater.eof and isinstance(content, dict) else None
