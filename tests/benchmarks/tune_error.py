"""How far `dltop tune` is from a rerun of the job, for each kind of bottleneck: `tune_error.py [KIND...]`."""

import os
import sys
import tempfile
import time
from pathlib import Path

from harness import HOOKED, dltop_json, run

CORES = len(os.sched_getaffinity(0))
# The setting that is recorded, then those that are predicted from it: workers, prefetch, in order, persistent.
CASES = {
    "waiting": [(0, 2, 1, 1), (2, 2, 1, 1), (4, 2, 1, 1), (12, 2, 1, 1)],
    "cpu": [(1, 2, 1, 1), (CORES, 2, 1, 1), (4 * CORES, 2, 1, 1)],
    "cpu-crowded": [(4 * CORES, 2, 1, 1), (1, 2, 1, 1), (CORES, 2, 1, 1)],
    "heavy-tail": [(2, 2, 1, 1), (4, 2, 1, 1), (4, 8, 1, 1), (4, 2, 0, 1), (8, 2, 1, 1)],
    "start-up": [(2, 2, 1, 0), (4, 2, 1, 0), (2, 2, 1, 1)],
    "step": [(4, 2, 1, 1), (1, 2, 1, 1), (2, 2, 1, 1), (8, 2, 1, 1)],
}


def rerun(kind, setting):
    command = [*HOOKED, sys.executable, Path(__file__).with_name("tuned_job.py"), kind, *setting]
    pid, speed = run(command).stdout.split()
    return pid, float(speed)


def main():
    worst = 0
    print("| Job | Recorded with | Predicted for | Predicted | Real | Error |\n|---|---|---|---|---|---|")
    for kind in sys.argv[1:] or CASES:
        recorded, *others = CASES[kind]
        pid, _ = rerun(kind, recorded)
        began = time.monotonic()
        dltop_json("tune", "--pid", pid)
        answer_s = time.monotonic() - began
        workers = ",".join(str(setting[0]) for setting in others)
        predictions = dltop_json("tune", "--pid", pid, "--workers", workers, "--prefetch", "2,8")["predictions"]
        for setting in others:
            same = [p for p in predictions if (p["num_workers"], p["prefetch_factor"], p["in_order"]) == setting[:3]]
            predicted = next((p for p in same if p["persistent_workers"] == setting[3]), same[0])["batches_per_s"]
            real = rerun(kind, setting)[1]
            worst = max(worst, abs(predicted / real - 1), 0 if answer_s < 2 else 1)
            print(
                (
                    f"| {kind} | {label(recorded, kind)} | {label(setting, kind)} | "
                    f"{predicted:.1f} | {real:.1f} | {predicted / real - 1:+.1%} |"
                ),
                flush=True,
            )
        print(f"({kind}: the full search took {answer_s:.2f} s)", file=sys.stderr)
    sys.exit("Over 10%, or over 2 s" if worst > 0.1 else 0)


def label(setting, kind):
    workers, prefetch, in_order, persistent = setting
    words = [
        f"{workers} worker{'s' * (workers != 1)}",
        *[f"prefetch {prefetch}"] * (prefetch != 2),
        *["unordered"] * (not in_order),
    ]
    return ", ".join(words + ["persistent"] * (persistent and kind == "start-up"))


with tempfile.TemporaryDirectory() as os.environ["DLTOP_DIR"]:
    main()
