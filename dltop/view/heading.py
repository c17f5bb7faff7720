"""The top row of the screen: which job this is, and how far it has come."""

from __future__ import annotations

from dltop.snapshot import units
from dltop.snapshot.schema import STOPPED, Loader, Rank, Snapshot
from dltop.view import loaders
from dltop.view.lines import Line, clipped, length_of

Fact = tuple[str, int]  # its text, with the gap before it, and its priority


def _progress(loader: Loader, label: str | None, moving: bool) -> list[Fact]:
    facts: list[Fact] = []
    if loader.epoch:
        facts.append((f"  {f'{label}: ' if label else ''}epoch {loader.epoch:,}", 7))
        if loader.epoch_progress is not None:
            facts.append((f", {units.progress(loader.epoch_progress)}", 6))
        if loader.epoch_left_s is not None and moving:
            facts.append((f", {units.span(loader.epoch_left_s)} left", 5))
    return [*facts, (f"  step {loader.batches:,}", 2)] if loader.batches is not None else facts


def _about_loader(rank: Rank | None, loader: Loader, moving: bool) -> list[Fact]:
    name, role = clipped(loaders.short_name(loader), loaders.LONGEST_NAME), loader.settings.role
    named_for_role = role is not None and loaders.role_of(loader) is None and bool(loader.epoch)
    progress = _progress(loader, name if named_for_role else role, moving)
    if rank is None:
        return progress
    several = len(rank.loaders) > 1
    place = f" {[x.name for x in rank.loaders].index(loader.name) + 1}/{len(rank.loaders)}" * several
    if named_for_role:
        return [(f"  loader{place}", 4)] * several + progress
    # A role says nearly as much as the name does, unless several loaders have that role.
    told_by_role = role is not None and sum(x.settings.role == role for x in rank.loaders) == 1
    priority = (5 if several else 1) if told_by_role else 9 if several else 3
    return [(f"  loader{place} {name}", priority), *progress]


def _fitting(facts: list[Fact], width: int) -> str:
    kept: set[int] = set()
    for position in sorted(range(len(facts)), key=lambda position: -facts[position][1]):
        text = facts[position][0]
        follows_on = not text.startswith(",") or position - 1 in kept
        if follows_on and (length := length_of([(text, "")])) <= width:
            kept.add(position)
            width -= length
    return "".join(facts[position][0] for position in sorted(kept))


def heading(snapshot: Snapshot, rank: Rank | None, loader: Loader | None, mode: str, width: int) -> Line:
    """The facts of the lowest priority are dropped when the row is too narrow."""
    shown = rank or next(iter(snapshot.ranks), None)
    facts = [(f"  {clipped(shown.command, 28)}", 8), (f"  up {units.clock(shown.uptime_s)}", 3)] if shown else []
    if rank is None:
        facts.insert(1, (f"  {units.plural(len(snapshot.ranks), 'rank')}", 7))
        loader = loaders.leading(shown) if shown else None
    else:
        facts.insert(1, (f"  pid {rank.pid}", 4))
        facts += [(f"  rank {rank.rank}", 10)] * (rank.world_size > 1)
    if unhooked := [each for each in ([rank] if rank else snapshot.ranks) if not each.hooked]:
        facts += [("  no hook", 10)] + [(", `dltop hook` adds it", 6)] * any(each.running for each in unhooked)
    if loader and not loader.estimated:
        facts += _about_loader(rank, loader, not snapshot.ended and snapshot.state not in STOPPED)
    if shown and shown.hooked_at:
        facts.append((f"  hooked {units.moment(shown.hooked_at)}", 8))
    return [
        (" dltop", "bold"),
        (_fitting(facts, width - len(mode) - 8), ""),
        (f"  {mode}", "dim" if mode == "live" else "bold"),
    ]
