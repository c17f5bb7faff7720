"""Follows a job's snapshots, and says when an incident has lasted long enough for an alert, and when it is over."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, NamedTuple

from dltop.snapshot.schema import Finding, Snapshot

# A hang that ends in a crash is one incident, and so is a crash that leaves the other ranks hanging.
STOPPED = ("hung", "crashed")
# A verdict may waver. A job that had stopped has recovered with its next batch; anything else must stay away this long.
CLEAR_FOR_S = 20.0


class Event(NamedTuple):
    kind: Literal["alert", "changed", "recovered"]
    state: str
    finding: Finding | None
    lasted_s: float


@dataclass
class _Incident:
    since: float
    seen_at: float
    state: str
    progress: object
    alerted: bool = False


def _progress(snapshot: Snapshot) -> object:
    return [(rank.pid, rank.batches) for rank in snapshot.ranks if rank.running and rank.batches]


class Alerts:
    def __init__(self, on: Collection[str], after_s: float) -> None:
        self._on, self._after_s = on, after_s
        self._open: dict[str, _Incident] = {}

    def _present(self, snapshot: Snapshot) -> dict[str, tuple[str, Finding | None]]:
        """By what makes them one incident."""
        present: dict[str, tuple[str, Finding | None]] = {}
        for finding in snapshot.findings:
            if finding.state == "healthy" and finding.code in self._on:
                present.setdefault(finding.code, (finding.code, finding))
            elif finding.state != "healthy" and (finding.code in self._on or finding.state in self._on):
                present.setdefault("stopped" if finding.state in STOPPED else finding.state, (finding.state, finding))
        if snapshot.state in self._on:
            present.setdefault("stopped" if snapshot.state in STOPPED else snapshot.state, (snapshot.state, None))
        return present

    def see(self, snapshot: Snapshot, now: float) -> list[Event]:
        events, present = [], self._present(snapshot)
        for key, (state, finding) in present.items():
            incident = self._open.setdefault(key, _Incident(now, now, state, None))
            # How a job has ended lasts for ever.
            if not incident.alerted and (now - incident.since >= self._after_s or snapshot.ended):
                incident.alerted = True
                events.append(Event("alert", state, finding, now - incident.since))
            elif incident.alerted and state != incident.state:
                events.append(Event("changed", state, finding, now - incident.since))
            incident.seen_at, incident.state, incident.progress = now, state, _progress(snapshot)
        for key, incident in list(self._open.items()):
            if key not in present and self._is_over(key, incident, snapshot, now):
                del self._open[key]
                events += [
                    Event("recovered", incident.state, None, incident.seen_at - incident.since)
                ] * incident.alerted
        return events

    @staticmethod
    def _is_over(key: str, incident: _Incident, snapshot: Snapshot, now: float) -> bool:
        """A host that is lost, or a worse state, only hides an incident."""
        if snapshot.state in STOPPED or any(host.status in ("lost", "connecting") for host in snapshot.hosts):
            return False
        progress = _progress(snapshot)
        if key == "stopped" and progress and any(rank.hooked for rank in snapshot.ranks):
            return progress != incident.progress or now - incident.seen_at >= CLEAR_FOR_S
        return not snapshot.ended and now - incident.seen_at >= CLEAR_FOR_S
