"""What a rule returns, and the phrases that rules share."""

from __future__ import annotations

from typing import NamedTuple

from dltop.snapshot.schema import Failure, Frame, Loader, Rank, Worker


class Evidence(NamedTuple):
    """With its cause's code and state, and the rank and loader that the rule was given, this becomes a finding."""

    summary: str  # what was measured
    fix: str  # its first sentence says what to do, since a narrow screen may have room for no more
    worker: int | None = None
    sample: int | None = None
    frame: Frame | None = None
    for_s: float | None = None
    loader: Loader | None = None  # for a rule that was given none, and can name one
    rank: Rank | None = None  # the same, for a rule about the whole job
    file: str | None = None  # the sample's
    proof: bool = False  # of a hang: a fact that waiting cannot change
    more: str = ""  # further evidence, which the summary has no room for
    excused_s: float = 0.0  # of `for_s`, beyond what the rank's earlier pauses excuse


def sentence(phrase: str) -> str:
    return f"{phrase[:1].upper()}{phrase[1:]}." if phrase else ""


def message_of(error: Failure) -> str:
    """Its first line, to follow the exception's type, or nothing."""
    message = (error.message or "").partition("\n")[0]
    return f": {message}" * bool(message)


def who(worker: Worker) -> str:
    if worker.thread:
        return f"producer thread {worker.thread}"
    return f"the worker with PID {worker.pid}" if worker.id is None else f"worker {worker.id}"


def doing(work: Worker | Failure) -> str:
    """A phrase to follow a verb, such as " on sample 413", or nothing."""
    return _sample(work) + (f" ({work.file})" if work.file else "")


def _sample(work: Worker | Failure) -> str:
    if work.sample is not None:
        return f" on sample {work.sample}"
    if work.sample_text:
        kind = (
            "samples " if work.sample_text.startswith("[") else "" if work.sample_text.startswith("item") else "sample "
        )
        return f" on {kind}{work.sample_text}"
    return {"collating": " in collate_fn", "starting": " while starting up"}.get(work.phase or "", "")
