"""Names the cause of a slow spell or a hang from what the hook kept of it, which is less than a viewer sees live."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable

from dltop.diagnose import promises, slow_spells
from dltop.diagnose.evidence import Evidence
from dltop.diagnose.slow_spells import Kind, Spell
from dltop.diagnose.slowness import MOST
from dltop.diagnose.stalls import SPINNING_SHARE
from dltop.diagnose.starvation import BUSY_WORKERS, top_stage
from dltop.record.stages import COLLATE, COLLECTING, DATASET_CALLS
from dltop.snapshot import units
from dltop.snapshot.schema import Fetching, Frame, Loader, Rank, Stage, Standstill, StepLine

Named = tuple[str, Evidence]  # a code, and what is said with it
QUEUES_FOR_CORES = 0.25  # of the time that fetching took
CHANGED_FACTOR = 1.5


def _mean(weighted: Iterable[tuple[float | None, float]]) -> float | None:
    known = [(value, weight) for value, weight in weighted if value is not None and weight > 0]
    return sum(value * weight for value, weight in known) / sum(weight for _, weight in known) if known else None


def _of_fetching(losses: Spell, loader: str, read: Callable[[Fetching], float | None]) -> float | None:
    return _mean((read(f), loss.seconds) for loss in losses if (f := loss.period.fetching) and f.loader == loader)


def _stages(spell: Spell, loader: str) -> tuple[Stage, ...]:
    staged = [(f.stages, x.seconds) for x in spell if (f := x.period.fetching) and f.loader == loader and f.stages]
    total_s = sum(seconds for _, seconds in staged)
    lines: dict[tuple[str, str | None], dict[Frame | None, float]] = defaultdict(lambda: defaultdict(float))
    for stages, seconds in staged:
        for stage in stages:
            lines[stage.name, stage.package][stage.frame] += stage.share * seconds / total_s
    found = (
        Stage(name, sum(at.values()), package, max(at, key=at.__getitem__)) for (name, package), at in lines.items()
    )
    return tuple(sorted(found, key=lambda stage: -stage.share))


def _line_shares(losses: Spell, part: str) -> dict[StepLine, float]:
    """Each line's seconds."""
    seconds: dict[StepLine, float] = defaultdict(float)
    for loss in losses:
        for line in (line for line in loss.period.lines if line.part == part):
            seconds[line._replace(share=0)] += line.share * loss.seconds
    return seconds


def of_spell(rank: Rank, spell: Spell, otherwise: Spell) -> Named:
    """`otherwise` is the rest of the run, where nothing else was wrong."""
    kinds: dict[Kind, float] = defaultdict(float)
    for loss in spell:
        kinds[loss.kind] += loss.share * loss.seconds
    kind, share = max(kinds, key=kinds.__getitem__), units.percent(max(kinds.values()) / slow_spells.seconds_of(spell))
    own = [loss for loss in spell if loss.kind == kind]
    if kind == "input":
        return _starved(rank, spell, otherwise, share)
    if kind == "step":
        return "step-slowed", _slowed(own, otherwise)
    if kind == "gc":
        lines = _line_shares(own, "gc")
        fix = "Before the loop, call gc.freeze() and gc.set_threshold(100_000)."
        frame = max(lines, key=lines.__getitem__).frame if lines else None
        return "gc-pauses", Evidence(f"garbage collection took {share} of the time", fix, frame=frame)
    rival = max(own, key=lambda loss: loss.share * loss.seconds).period.contention
    summary = f"the training thread waited for the GIL an estimated {share} of the time"
    fix = "Move that thread's work to another process, or into a library call that releases the GIL."
    kept = f", which thread {rival.thread} kept busy" if rival else ""
    return "gil-contention", Evidence(summary + kept, fix, frame=rival and rival.frame)


def _slowed(spell: Spell, otherwise: Spell) -> Evidence:
    batches, quick_ms = sum(loss.period.batches for loss in spell), spell[0].quick_ms or 0
    ms = _mean((slow_spells.step_ms(loss.period), loss.period.batches) for loss in spell) or 0
    summary = f"the step took {units.milliseconds(ms)} a batch, against {units.milliseconds(quick_ms)} earlier"
    crowded_ms = sum(loss.period.core_wait * loss.seconds for loss in spell) * 1000 / max(1, batches)
    if crowded_ms >= (ms - quick_ms) / 2:
        fix = "Other work took its cores: stop that, lower num_workers, or get more cores."
        return Evidence(f"{summary}; it waited {units.milliseconds(crowded_ms)} of that for a core", fix)
    before, batches_before = _line_shares(otherwise, "step"), sum(loss.period.batches for loss in otherwise)
    grown = {
        line: seconds / max(1, batches) - before.get(line, 0) / max(1, batches_before)
        for line, seconds in _line_shares(spell, "step").items()
    }
    line = max(grown, key=grown.__getitem__, default=None)
    fix = "Unless the job was meant to do more from then on, see what "
    if line is None or grown[line] * 1000 < (ms - quick_ms) / 4:
        return Evidence(summary, fix + "grew: the batches, or another process's share of the GPU.")
    name = units.packaged(line.calling, line.package) if line.calling else line.frame.function
    return Evidence(
        f"{summary}; most of the growth was in {name}", fix + "this line had to work through.", frame=line.frame
    )


def _awaited(rank: Rank, spell: Spell) -> Loader | None:
    waits: dict[str, float] = defaultdict(float)
    for loss in spell:
        if fetching := loss.period.fetching:
            waits[fetching.loader] += fetching.wait_fraction * loss.seconds
    if not waits:
        return None
    name = max(waits, key=waits.__getitem__)
    loader = next((loader for loader in rank.loaders if loader.name == name), Loader(name))
    return loader._replace(fetch_stages=_stages(spell, name))


def _starved(rank: Rank, spell: Spell, otherwise: Spell, share: str) -> Named:
    on_gpu = all(loss.period.gpu_idle is not None for loss in spell)
    symptom = f"the GPU was idle for input {share} of the time" if on_gpu else f"the loop waited {share} of the time"
    loader = _awaited(rank, spell)
    if loader is None:
        return "input-wait", Evidence(symptom, "Attach dltop while it happens, to learn the cause.")
    code, because, fix = _why_starved(loader, spell, otherwise)
    fetches = code not in ("worker-startup", "slow-sampler", "slow-handoff")
    summary = symptom + f": {because}" * bool(because) + top_stage(loader, "; fetching was") * fetches
    frame = loader.fetch_stages[0].frame if fetches and loader.fetch_stages else loader.settings.frame
    return code, Evidence(summary, fix, frame=frame, loader=loader)


def _why_starved(loader: Loader, spell: Spell, otherwise: Spell) -> tuple[str, str, str]:
    def mean(read: Callable[[Fetching], float | None], losses: Spell = spell) -> float:
        return _of_fetching(losses, loader.name, read) or 0.0

    most, workers = MOST * mean(lambda f: f.wait_fraction), round(mean(lambda f: f.workers))
    if loader.settings.kind == "watched":
        return "input-wait", f"{loader.name} was slow to yield", "Speed the source up, or run more of it in parallel."
    if mean(lambda f: f.starting_fraction) > most:
        respawns = workers and not loader.settings.persistent_workers
        fix = "Set persistent_workers=True." if respawns else "Make the dataset's __iter__ cheaper, or epochs longer."
        return "worker-startup", "most of that was for epochs to begin and end", fix
    if mean(lambda f: f.sampler_fraction) > most:
        fix = "Workers cannot help: compute each epoch's order at once, ahead."
        return "slow-sampler", "most of that was for the sampler, in the training process", fix
    busy = mean(lambda f: f.busy_fraction)
    if workers and busy < BUSY_WORKERS:
        if mean(lambda f: f.receiving_fraction) > most:
            fix = "Return a few small-typed tensors from collate_fn: anything else is pickled through a pipe."
            return "slow-handoff", "most of that was for batches to be handed over", fix
        because = f"the workers fetched only {units.percent(busy)} of the time" if busy else ""
        return "input-wait", because, "Look at the slowest samples. A larger prefetch_factor smooths over such bursts."
    ms, usual_ms = mean(lambda f: f.batch_ms), mean(lambda f: f.batch_ms, otherwise)
    changed = ms >= CHANGED_FACTOR * usual_ms > 0
    because = f"{units.plural(workers, 'worker')} took" if workers else "with num_workers=0, the loop itself took"
    because += (
        f" {units.milliseconds(ms or None)} a batch" + f", against {units.milliseconds(usual_ms)} usually" * changed
    )
    stage = next(iter(loader.fetch_stages), None)
    named = stage and stage.name not in (COLLATE, COLLECTING) and not stage.name.endswith(DATASET_CALLS)
    what = stage.name if stage and named else "this line" if stage and stage.frame else "fetching"
    if workers and (queued := mean(lambda f: f.core_wait_fraction)) >= QUEUES_FOR_CORES:
        fix = f"More workers cannot help. See what else used the cores, make {what} cheaper, or get more cores."
        return "cpu-saturated", f"{because}, and queued for a core {units.percent(queued)} of that", fix
    if stage and stage.name == COLLATE and stage.share > MOST:
        return "slow-collate", because, "Make collate_fn cheaper: fill one preallocated tensor."
    waits = bool(workers) and mean(lambda f: f.cpu_fraction) < MOST
    if changed:
        why = "what it waited for then, such as storage" if waits else "what was different about the samples then"
        return "too-few-workers", because, f"Look at {what}: find {why}. Spare workers would soften such a spell."
    if loader.advice:
        cheaper = "fetch a batch's samples concurrently" if waits else f"make {what} cheaper"
        return "too-few-workers", because, promises.predicted(loader) or f"No setting is predicted to help: {cheaper}."
    return "too-few-workers", because, f"Make {what} quicker, or raise num_workers if there are cores to spare."


def of_hang(rank: Rank, still: Standstill) -> Named:
    spins, lasted = (still.cpu_fraction or 0) >= SPINNING_SHARE, units.seconds(still.seconds)
    if still.loader is None:
        how = "waited in a collective" if still.in_collective else "burnt CPU in one place" if spins else "stood still"
        summary = f"no batch came for {lasted}, and the training thread {how} with no sign of work"
        evidence = Evidence(summary, "Find out what this line waited for, and give it a timeout.", frame=still.frame)
        return "main-spinning" if spins else "main-stalled", evidence
    subject = "the training process" if still.worker is None else f"worker {still.worker}"
    sample = (f" on sample {still.sample}" if still.sample is not None else "") + f" ({still.file})" * bool(still.file)
    fix = "Look for a loop that never ends on this input." if spins else "Give the call at this line a timeout."
    evidence = Evidence(
        f"{subject} was {'spinning' if spins else 'blocked'}{sample} for {lasted}, and the loop waited for it",
        fix + " If it stops at this file every time, replace or drop the file." * bool(still.file),
        still.worker,
        still.sample,
        still.frame,
        loader=next((loader for loader in rank.loaders if loader.name == still.loader), Loader(still.loader)),
        file=still.file,
    )
    return "worker-spinning" if spins else "worker-blocked", evidence
