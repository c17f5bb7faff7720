"""Where /proc/stat holds zeros, as under gVisor, nobody knows how many cores are free."""

import pytest
from cases import CASES
from snapshots import judged, rank, starved

from dltop.diagnose.causes import STATE_OF

UNMEASURED = {"free": None, "idle_on_machine": None}


@pytest.mark.parametrize("code", [code for code in CASES if STATE_OF[code] == "slow" and code != "cpu-restricted"])
def test_the_cause_is_still_named(code):
    # Whatever was not free, the rank itself used.
    ranks = [r._replace(cpu=r.cpu._replace(**UNMEASURED, used=r.cpu.usable - r.cpu.free)) for r in CASES[code]]
    finding = judged(*ranks).findings[0]
    assert finding.code == code and "cores free" not in finding.summary


@pytest.mark.parametrize(("cpu_fraction", "hedged"), [(0.05, False), (0.95, True)])
def test_more_workers_are_promised_to_help_only_if_they_need_no_core(cpu_fraction, hedged):
    loader = starved(fetch_cpu_fraction=cpu_fraction, each={"runnable_fraction": cpu_fraction})
    (finding,) = judged(rank(loader, cpu=UNMEASURED)).findings
    assert finding.code == "too-few-workers" and "num_workers" in finding.fix
    assert ("That needs idle cores" in finding.fix) == hedged
