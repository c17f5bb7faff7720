"""The verdict on top of every screen: what is wrong with the job, and what to do about it."""

from __future__ import annotations

import os

from dltop.diagnose import deadlocks, incidents, progress
from dltop.snapshot import units
from dltop.snapshot.schema import HALTED, Finding, Frame, Rank, Snapshot
from dltop.stacks import frames
from dltop.view import hosts
from dltop.view.lines import STATE_STYLES, Line, clipped, wrapped

LONG_OUTSIDE_S = 10.0
# A finding whose age is within these is dated by the time of day.
DATED_FROM_S, DATED_UNTIL_S = 600.0, 12 * 3600.0
# Rules take up to this long to find what was already there when dltop attached.
FIRST_JUDGED_S = 60.0
WARNING = " WARNING "
DOING = {
    "code": "is running Python code that keeps changing",
    "io": "is reading or writing files",
    "memory": "is filling memory",
    "threads": "is waiting while other threads work",
    "children": "has a busy child process",
    "collectives": "is completing collectives",
    "prompt": "is at a prompt",
}


def subject(finding: Finding, snapshot: Snapshot) -> str:
    """The rank and loader to put before a summary, where the job has several."""
    rank = next((r for r in snapshot.ranks if (r.host, r.pid) == (finding.host, finding.pid)), None)
    parts = []
    names_ranks = finding.code.startswith(("rank-", "collective-")) or finding.rank is None
    if len(snapshot.ranks) > 1 and not names_ranks:
        parts.append(f"rank {finding.rank}" + (f" on {finding.host}" if snapshot.hosts else ""))
    if rank and len(rank.loaders) > 1 and finding.loader:
        parts.append(finding.loader)
    return f"{', '.join(parts)}: " if parts else ""


def summary_of(finding: Finding, snapshot: Snapshot) -> str:
    """With its subject, and with its file unless it names that already."""
    unnamed = finding.file and os.path.basename(finding.file.rstrip("/")) not in finding.summary
    return subject(finding, snapshot) + finding.summary + (f"; the file is {finding.file}" if unnamed else "")


def led_by(finding: Finding, snapshot: Snapshot) -> tuple[str, Frame] | None:
    """For a finding inside a library: the user's line that led there, and the words that go before it."""
    if finding.frame is None or frames.is_users(finding.frame):
        return None
    ranks = (rank for rank in snapshot.ranks if (rank.host, rank.pid) == (finding.host, finding.pid))
    loader = next((x for rank in ranks for x in rank.loaders if x.name == finding.loader), None)
    if loader is None:
        return None
    # The stages tell where fetching is slow. They say nothing of where it has hung or failed.
    stage = next(iter(loader.fetch_stages), None) if finding.state == "slow" else None
    for words, frame in (("from", stage and stage.frame), ("for the loop at", loader.settings.frame)):
        if frame and frames.is_users(frame):
            return words, frame
    return None


def place_of(finding: Finding, snapshot: Snapshot) -> str | None:
    led = led_by(finding, snapshot)
    return finding.frame and units.place(finding.frame) + (f", {led[0]} {units.place(led[1])}" if led else "")


def _is_of_copies(snapshot: Snapshot) -> bool:
    """Its ranks are out of sight, though no host has stopped answering."""
    unheard = any(host.status in ("lost", "connecting") for host in snapshot.hosts)
    return not unheard and any(rank.status == "lost" for rank in snapshot.ranks)


def sentences(snapshot: Snapshot, rank: Rank | None) -> tuple[str, str]:
    """The verdict's two sentences: what is happening, and what to do about it."""
    top = next((finding for finding in snapshot.findings if not finding.warning), None)
    if top and top.state != "healthy" and snapshot.state != "gone":
        place = f"{place_of(top, snapshot)}. " if top.frame else ""
        return summary_of(top, snapshot), place + top.fix
    rank = rank or max(snapshot.ranks, key=lambda rank: rank.wait_fraction or 0, default=None)
    if rank is None:
        return "waiting for the first snapshot", ""
    advice = f"Advice: {top.summary}. {top.fix}" if top else " ".join(rank.notes[:1])
    if snapshot.state == "gone":
        return _gone(snapshot, rank), advice
    if snapshot.state == "finished":
        return _finished(rank) + _incidents_cost(snapshot), "" if rank.hooked else advice
    if snapshot.state == "starting" and rank.status == "lost":
        copied = f"the job still ran on {rank.host} when its run file was last copied"
        return copied if _is_of_copies(snapshot) else "no host is answering, so nothing here is current", advice
    usual = (_starting if snapshot.state == "starting" else _healthy)(rank)
    if pause := _pause(snapshot, rank):
        return pause if snapshot.state == "healthy" else f"{usual}; {pause}", advice
    return usual, advice


def _pause(snapshot: Snapshot, rank: Rank) -> str | None:
    """What a job is doing, if some of it has had no batch for a while."""
    ranks = [each for each in snapshot.ranks if each.running and each.pause] if rank.world_size > 1 else [rank]
    paused = [
        each
        for each in ranks
        if each.pause and each.pause.for_s >= LONG_OUTSIDE_S and not progress.awaited_loader(each)
    ]
    if not paused:
        return None
    waiting = {
        each: call
        for each in paused
        if (call := deadlocks.call_of(each)) and progress.still_s(each) >= LONG_OUTSIDE_S / 2
    }
    working = min((each for each in ranks if each not in waiting), key=progress.still_s, default=None)
    if waiting and working:
        doing = _doing(working) if working in paused else "draws batches"
        return f"rank {working.rank} {doing}, and {deadlocks.wait_text(waiting)}"
    shown = working or rank
    if shown not in paused or shown.pause is None:
        return None
    missing = "step" if shown.optimizer_steps else "batch"
    return f"no {missing} for {units.seconds(shown.pause.for_s)}: the training thread {_doing(shown)}"


def _doing(rank: Rank) -> str:
    place = f", at {units.place(rank.main.frame)}" if rank.main.frame else ""
    still_s, witness = (rank.pause.still_s, rank.pause.witness) if rank.pause else (0.0, None)
    if rank.pause and rank.pause.helped and witness not in ("prompt", "io") and still_s >= LONG_OUTSIDE_S / 2:
        return f"waits beside a busy thread or child process{place}"
    if still_s >= LONG_OUTSIDE_S or (still_s and witness in (None, "batches")):
        return f"has done nothing new for {units.seconds(still_s)}{place}"
    return DOING.get(witness or "", "is waiting") + place


def _gone(snapshot: Snapshot, rank: Rank) -> str:
    """A signal or `os._exit` leaves no word, unless a process that outlives the job sees its status."""
    stalls = [past for past in snapshot.earlier if past.finding.state in HALTED]
    if stalls and incidents.reaches_the_end(rank, stalls[-1].last_at):
        return f"the job has ended, and how is not known; at the last, {stalls[-1].finding.summary}"
    return "the job has ended, and how is not known" + f", after {units.plural(rank.batches, 'batch')}" * bool(
        rank.batches
    )


def _finished(rank: Rank) -> str:
    loader, ended = rank.chief_loader, "was stopped by Ctrl-C" if rank.interrupted else None
    if loader is None or loader.estimated:
        return f"the job {ended or 'has ended'}"
    waited = rank.run_ledger.input if rank.run_ledger else loader.run.wait_fraction
    awaited = "input" if rank.run_ledger or len(rank.loaders) == 1 else loader.name
    return (
        f"the job {ended or 'ended'} after {units.plural(loader.batches or 0, 'batch')}; "
        f"the loop waited for {awaited} {units.percent(waited)} of the run"
    )


def _incidents_cost(snapshot: Snapshot) -> str:
    lost = [past.lost_s for past in snapshot.earlier if past.lost_s and past.finding.state != "healthy"]
    return f"; {units.plural(len(lost), 'incident')} cost {units.span(sum(lost))}" if lost else ""


def _starting(rank: Rank) -> str:
    loader = rank.chief_loader
    if loader is None:
        return "no DataLoader is in use yet" if rank.has_torch else "this process has not imported torch"
    if not loader.estimated and not loader.batches:
        return f"waiting for the first batch of {loader.name}"
    return "too early to tell"


def _healthy(rank: Rank) -> str:
    loader, main = rank.chief_loader, rank.main
    if main.phase == "outside" and (main.for_s or 0) >= LONG_OUTSIDE_S and rank.hooked:
        if rank.optimizer_steps and rank.pause and rank.pause.for_s < LONG_OUTSIDE_S:
            return f"the optimizer takes steps, with no new batch for {units.seconds(main.for_s)}"
        place = f", at {units.place(main.frame)}" if main.frame else ""
        return f"the training thread has been outside the loader for {units.seconds(main.for_s)}{place}"
    if loader and loader.background:
        return (
            f"a background thread drives {loader.name}, so its waits are "
            "not the trainer's; dltop.watch() can time those"
        )
    if loader is None and rank.optimizer_steps:
        return (
            f"{units.plural(rank.optimizer_steps, 'step')} so far; with no DataLoader, the wait for input is not known"
        )
    if loader is None or rank.wait_fraction is None:
        return "no hang or leak seen; without stacks or the hook, the wait for input is not known"
    share = units.percent(rank.ledger.input if rank.ledger else rank.wait_fraction)
    waits = f"the loop waits for input {'an estimated ' if loader.estimated else ''}{share} of the time"
    if loader.gpu_idle and loader.gpu_idle.fraction is not None:
        return f"{waits}, which leaves the GPU idle {units.percent(loader.gpu_idle.fraction)}"
    return waits


def _age(snapshot: Snapshot) -> str:
    """How long the first finding has held. One that was there on attaching may be older, so it gets no date."""
    top = next((finding for finding in snapshot.findings if not finding.warning), None)
    if top is None:
        return ""
    for_s = top.for_s
    if not for_s and top.state != "healthy":
        seen_s = next((snapshot.time - e.first_at for e in snapshot.earlier if e.finding == top), 0)
        watched_s = max((rank.observed_s for rank in snapshot.ranks), default=0)
        for_s = seen_s if seen_s >= FIRST_JUDGED_S and abs(watched_s - seen_s) > FIRST_JUDGED_S else None
    if for_s and DATED_FROM_S <= for_s < DATED_UNTIL_S:
        return f" since {units.time_of_day(snapshot.time - for_s)}"
    return f" {units.seconds(for_s)}" if for_s else ""


def verdict(snapshot: Snapshot, rank: Rank | None, width: int, most_lines: int | None) -> list[Line]:
    copied = snapshot.state == "starting" and _is_of_copies(snapshot)
    label = f" {'RUNNING' if copied else snapshot.state.upper()}{_age(snapshot)} "
    summary, fix = sentences(snapshot, rank)
    if more := sum(finding.state != "healthy" for finding in snapshot.findings[1:]):
        summary += f" (+{more} more)"
    indent = len(label) + 1
    said, advised = wrapped(summary, width, indent), wrapped(fix, width, indent)
    if most_lines is not None and len(said) + len(advised) > most_lines:
        kept = max(1, most_lines - max(1, min(len(advised), most_lines // 2)))
        said = _cut(said, kept, width)
        advised = _cut(wrapped(fix, width), most_lines - len(said), width)
    first = said[0][0][0][indent:] if said else ""
    style = f"{STATE_STYLES.get(snapshot.state, 'bold')} reverse"
    rest: list[Line] = [[(text, "bold") for text, _ in line] for line in said[1:]]
    return [
        [(label, style), (" " + first, "bold")],
        *rest,
        *advised,
        *_warnings(snapshot, width, most_lines),
        *hosts.unheard(snapshot, width),
    ]


def _warnings(snapshot: Snapshot, width: int, most_lines: int | None) -> list[Line]:
    """A screen has room for the first, and for its fix too if nothing else is wrong."""
    found, lines = [finding for finding in snapshot.findings if finding.warning], list[Line]()
    for finding in found[: 1 if most_lines else None]:
        more = f" (+{len(found) - 1} more)" * bool(most_lines and found[1:])
        said = wrapped(f"{finding.code}{more}: {summary_of(finding, snapshot)}. {finding.fix}", width, len(WARNING) + 1)
        said = _cut(said, most_lines if snapshot.findings[0].warning else 2, width) if most_lines else said
        lines += [[(WARNING, "warn reverse"), (said[0][0][0][len(WARNING) :], "")], *said[1:]]
    return lines


def _cut(lines: list[Line], count: int, width: int) -> list[Line]:
    if len(lines) <= count or count < 1:
        return lines[: max(0, count)]
    return [*lines[: count - 1], [(clipped(f"{lines[count - 1][0][0]} {lines[count][0][0].strip()} ", width), "")]]
