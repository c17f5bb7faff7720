"""Measures each cost against its budget, as a ratio taken in one run: `costs.py [NAME...]`."""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
from harness import HOOKED, ROOT, Child, run, script
from terminal import Terminal

HERE = Path(__file__).parent
DLTOP = [str(Path(sys.executable).with_name("dltop"))]
TRACEML = ROOT / ".envs/traceml/bin"
MIB = 1 << 20
missed = []


def row(name, figure, budget, unit, basis=""):
    if figure > budget:
        missed.append(name)
    print(
        f"{name:<44}{figure:>9.3g} {unit:<12} budget {budget:<6g}{'OVER' if figure > budget else 'ok':<6}{basis}",
        flush=True,
    )


def started(stack, command, ready="READY", **options):
    child = Child(command, stderr=subprocess.DEVNULL, **options)
    stack.callback(child.stop)
    child.line(ready)
    return child


def hook():
    """Both loops run in one process, in turns, so that they meet the same machine."""
    figures = json.loads(run([sys.executable, HERE / "hook_loop.py"]).stdout)
    bare, added = figures["bare_next"], figures["batch"]
    row("hook, each batch", added / bare, 1, "x next()", f"{added * 1e6:.1f} us against {bare * 1e6:.1f} us")
    for kind, (each, clock) in figures["samples"].items():
        row(f"hook, each {kind}", each / clock, 4, "clock reads", f"{each * 1e9:.0f} ns against {clock * 1e9:.0f} ns")
    if TRACEML.exists():
        with tempfile.TemporaryDirectory() as scratch:
            path = {"PATH": f"{TRACEML}:{os.environ['PATH']}"}
            output = run(
                [TRACEML / "traceml", "run", HERE / "traceml_loop.py", "--mode", "summary"],
                path,
                cwd=scratch,
                status=None,
            ).stdout
        in_job, theirs = map(float, re.search(r"ADDED (\S+) (\S+)", output).groups())
        basis = f"which adds {theirs * 1e6:.0f} us, {in_job * 1e6:.0f} of them in the job"
        row("hook, each batch, beside TraceML", added / theirs, 1 / 25, "x TraceML", basis)


def start_up():
    def seconds(code):
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", code], check=True)
        return time.perf_counter() - began

    pairs = [(seconds("pass"), seconds("import dltop; dltop.instrument()")) for _ in range(40)]
    bare, hooked = map(statistics.median, zip(*pairs, strict=True))
    row(
        "import dltop; dltop.instrument()",
        hooked / bare - 1,
        1,
        "x python",
        f"{(hooked - bare) * 1e3:.1f} ms against {bare * 1e3:.1f} ms",
    )


def demo():
    def speed(watched):
        with ExitStack() as stack:
            command = [sys.executable, ROOT / "demo/train.py", "--workers", "2"]
            child = started(stack, command, "Training", env={"DLTOP": str(int(watched))})
            terminal = stack.enter_context(Terminal([*DLTOP, "--pid", child.pid])) if watched else None
            speeds = []
            for _ in range(3):
                speeds.append(float(child.line("step").split()[-2]))
                while terminal and terminal.read(0):
                    pass
            return statistics.harmonic_mean(speeds[1:])

    runs = {False: [], True: []}
    for watched in (False, True, True, False) * 2:
        runs[watched].append(speed(watched))
    plain, watched = (statistics.mean(runs[key]) for key in (False, True))
    noise = 100 * 2 * (sum(statistics.variance(speeds) / len(speeds) for speeds in runs.values())) ** 0.5 / plain
    row(
        "demo's slowdown, hook and viewer on",
        100 * (1 - watched / plain),
        max(1, round(noise, 1)),
        "%",
        f"noise (2 standard errors) {noise:.1f}%",
    )


def first_frame():
    def seconds(command, words):
        began = time.perf_counter()
        with Terminal(command) as terminal:
            terminal.shows(words)
            return time.perf_counter() - began

    bare_app = (
        "from textual.app import App\nfrom textual.widgets import Static\nclass "
        "A(App):\n def compose(s): yield Static('ready')\nA().run()"
    )
    with ExitStack() as stack:
        child = started(stack, [*HOOKED, *script("catalogue.py", "steady", 8)])
        pairs = [
            (seconds([sys.executable, "-c", bare_app], "ready"), seconds([*DLTOP, "--pid", child.pid], "batches/s"))
            for _ in range(9)
        ]
    bare, ours = map(statistics.median, zip(*pairs, strict=True))
    row("first frame with data", ours / bare, 1.5, "x bare app", f"{ours * 1e3:.0f} ms against {bare * 1e3:.0f} ms")


def usage(process):
    family = [process, *process.children(recursive=True)]
    return sum(sum(member.cpu_times()[:4]) for member in family), sum(member.memory_info().rss for member in family)


def watch(pid, seconds, settle_s=8):
    """The viewer's share of a core, its memory, its output a second, and its slowest answer to a key."""
    with Terminal([*DLTOP, "--pid", pid]) as terminal:

        def drain(duration):
            deadline = time.monotonic() + duration
            while time.monotonic() < deadline:
                terminal.read(deadline - time.monotonic())

        terminal.shows("quit")
        drain(settle_s)
        viewer = psutil.Process(terminal.child.pid)
        (cpu, _), written = usage(viewer), len(terminal.output)
        drain(seconds)
        (later_cpu, memory), written = usage(viewer), len(terminal.output) - written
        answers = []
        for key, words in (("?", "Keys"), ("?", "dltop")) * 10:
            drain(0.13)
            began = time.perf_counter()
            terminal.type(key)
            terminal.shows(words)
            answers.append(time.perf_counter() - began)
    return 100 * (later_cpu - cpu) / seconds, memory / MIB, written / seconds / 1000, 1000 * max(answers)


def viewer():
    with ExitStack() as stack:
        cpu, memory, output, _ = watch(started(stack, [*HOOKED, *script("catalogue.py", "steady", 8)]).pid, 30)
    row("viewer, 8 workers: CPU", cpu, 3, "% of a core")
    row("viewer, 8 workers: memory", memory, 60, "MiB")
    row("viewer, 8 workers: output", output, 4, "KB/s")


def many_ranks():
    def figures(workers):
        with ExitStack() as stack:
            return watch(started(stack, [sys.executable, HERE / "synthetic_job.py", 8, workers, 1000]).pid, 15, 12)

    cpu, _, _, key_ms = figures(16)
    row("viewer, 8 x 16 workers: CPU", cpu, 15, "% of a core")
    row("viewer, 8 x 16 workers: slowest key", key_ms, 100, "ms")
    more = figures(160)[0]
    row("viewer, ten times the workers: CPU", more / cpu, 10, "x", f"{more:.0f}% of a core")


def long_run():
    with ExitStack() as stack:
        child = started(stack, [*HOOKED, sys.executable, HERE / "long_run.py"])
        terminal = stack.enter_context(Terminal([*DLTOP, "--pid", child.pid]))
        readings = []
        for _ in range(2):  # after a quarter of the run, and at its end
            while not os.path.exists(mark := f"{os.environ['DLTOP_DIR']}/mark-{len(readings)}"):
                terminal.read(1)
                terminal.output = b""
            processes = [psutil.Process(pid) for pid in (child.pid, terminal.child.pid)]
            readings.append(
                [
                    int(Path(mark).read_text()),
                    *(p.memory_info().rss for p in processes),
                    *(min(p.num_fds() for _ in range(200)) for p in processes),
                ]
            )
            child.tell()
    names = ("file size", "job's memory", "viewer's memory", "job's descriptors", "viewer's descriptors")
    for name, early, late in zip(names, *readings, strict=True):
        row(
            f"10M batches, 10k epochs: {name}",
            late / early,
            1.05 if "memory" in name else 1,
            "x at 2.5M",
            f"{early:,} to {late:,}",
        )


BENCHMARKS = {each.__name__: each for each in (hook, start_up, demo, first_frame, viewer, many_ranks, long_run)}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        os.environ["DLTOP_DIR"] = folder
        for name in sys.argv[1:] or BENCHMARKS:
            BENCHMARKS[name]()
    sys.exit(f"Over budget: {', '.join(missed)}" if missed else 0)
