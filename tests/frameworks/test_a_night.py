"""Lightning on two ranks slows, recovers, hangs and is killed, with nobody watching but the guard."""

import json
import shutil
import time

import pytest
from harness import DLTOP, JOBS, TORCHRUN, dltop, dltop_json, run, script, until

pytestmark = pytest.mark.frameworks


@pytest.mark.timeout(900)
def test_one_alert_and_a_report_that_places_a_spell_six_minutes_later(spawn, runs, tmp_path):
    def lets(mode, seconds):
        (tmp_path / "mode").write_text(mode)
        began = time.time()
        until(lambda: time.time() > began + seconds, seconds + 5, every=1)
        return began

    run(script("framework_data.py", tmp_path))
    lets("fine", 0)
    guard = ["--guard", "--hung-after", "25", "--exec", f"cat >> {tmp_path}/alerts"]
    with open(tmp_path / "log", "wb") as log:
        job = spawn(
            [*DLTOP, "run", *guard, "--", *TORCHRUN, JOBS / "framework_data.py", "lightning", "night", tmp_path],
            stderr=log,
        )
    until(lambda: list(runs.glob("*")) and dltop_json("report", "--list")["runs"][0]["input"] is not None, 120, every=2)
    lets("fine", 30)
    slow_at = lets("slow", 45)
    lets("fine", 360)
    lets("hang", 0)
    until(lambda: "the command exited" in (tmp_path / "log").read_text())
    job.stop()
    shutil.rmtree(runs)
    report = until(lambda: (found := dltop_json("report"))["state"] == "gone" and found)  # the keeper died with it
    print(dltop("report").stdout, (tmp_path / "log").read_text()[-3000:])
    (alert,) = map(json.loads, (tmp_path / "alerts").read_text().splitlines())
    spell, hang = (past for past in report["earlier"] if past["lost_s"] and past["finding"]["state"] != "healthy")
    assert (spell["first_at"], spell["last_at"]) == pytest.approx((slow_at, slow_at + 45), abs=20)
    print("the spell's ends are off by", spell["first_at"] - slow_at, spell["last_at"] - slow_at - 45)
    for finding in (spell["finding"], hang["finding"], alert["findings"][0]):
        assert (finding["rank"], finding["frame"]["function"]) == (1, "from_a_flaky_mount")
