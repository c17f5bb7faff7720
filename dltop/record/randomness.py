"""Tells the words that a machine drew at random from those that a person chose, whoever issued them."""

from __future__ import annotations

import re

SHORTEST, FEWEST_ODD_PIECES, ODD_SHARE = 10, 4, 0.45
LONG_RUN = re.compile(r"[A-Za-z0-9]{16,}")
HASH = re.compile(r"[0-9a-f]+|[0-9A-F]+")

_NUMBERS = re.compile(r"0x[0-9a-fA-F]{1,16}|\d+(x\d+)+|\d{1,20}")
_NEVER_CHOSEN = re.compile(r"[A-Z0-9]{16}|[0-9a-f]{16}|[a-z0-9]{24}|(?:\w{4}-){3}[0-9a-f]{12}")
_PIECE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SPOKEN = re.compile(r"(?i:(?=.*[aeiouy])(?!.*([^aeiouy]{5}|q[^u]|[jvz][^aeiouy]))[a-z]{3,})|[A-Z]{3,5}|To|In|Of|Is")


def looks_random(word: str) -> bool:
    """A name falls into syllables and acronyms where its case changes, as `Wav2Vec2ForCTC` does. A token does not."""
    if len(word) < SHORTEST or _NUMBERS.fullmatch(word):
        return False
    pieces = _PIECE.findall(word)
    odd = [piece for piece in pieces if not _SPOKEN.fullmatch(piece[:32])]
    letters = sum(map(len, pieces))
    # Separators make short pieces too, as in `q_k_v_0`, so only those that touch another count.
    joints = len(re.findall(r"(?=[a-z][A-Z\d]|\d[A-Za-z]|[A-Z]\d|[A-Z]{2}[a-z])", word))
    share = ODD_SHARE if letters < 24 else ODD_SHARE * 2 / 3
    scattered = min(len(odd), joints) >= FEWEST_ODD_PIECES and sum(map(len, odd)) >= share * letters
    if scattered or any(map(_is_choppy, LONG_RUN.findall(word))):
        return True
    return any(not _NUMBERS.fullmatch(found[0]) for found in _NEVER_CHOSEN.finditer(word))


def _is_choppy(run: str) -> bool:
    numbers = len(re.findall(r"\d+", run))
    pieces = len(_PIECE.findall(run)) + numbers
    shortest_mean = 3.0 if len(run) < 32 else 3.75
    return not _NUMBERS.fullmatch(run) and (len(run) < shortest_mean * pieces or (run.islower() and numbers >= 3))
