"""A stand-in for ssh, behind which each host repeats what a dltop there would have sent."""

import json

from dltop.feed.summary import Summariser
from dltop.record.codec import encode_sparsely
from dltop.snapshot.schema import SCHEMA

SSH = """#!/bin/bash
while [ "$1" != -- ]; do shift; done
cd "${0%/*}/$2" || exit 255
[[ $3 =~ --interval\\ ([0-9]+) ]] || exit 2
for ((turn = 0; ; turn++)); do
    if [ -n "$asked" ]; then
        cat "full.$asked" || exit
    else
        printf '%s\\n' "$(< "brief.$((turn % 2))")"
    fi
    read -r -t "$((${#asked} ? 1 : BASH_REMATCH[1]))" pid _ && asked=$pid
done
"""


def summary_line(snapshot, in_full=()):
    return json.dumps({"schema": SCHEMA, **encode_sparsely(Summariser().of(snapshot, in_full))}, separators=(",", ":"))


def stage(folder, hosts):
    """`hosts` gives each one's name and two of its snapshots."""
    (folder / "ssh").write_text(SSH)
    (folder / "ssh").chmod(0o755)
    for name, snapshots in hosts:
        (folder / name).mkdir()
        for turn, snapshot in enumerate(snapshots):
            (folder / name / f"brief.{turn}").write_text(summary_line(snapshot) + "\n")
        for rank in snapshot.ranks:
            (folder / name / f"full.{rank.pid}").write_text(summary_line(snapshot, [rank.pid]) + "\n")
