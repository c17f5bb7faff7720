"""Finds where fetching last changed its pace for good. Batches from before that say nothing about the job as it is."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate
from statistics import median, quantiles

from dltop.record.fields import Fetch

CHANGED_FACTOR = 2.0
FEWEST_ON_A_SIDE, LASTED_NS = 4, 10_000_000_000


def changed_at(fetches: Sequence[Fetch]) -> int:
    """When the first fetch at the present pace began, or 0 if they all count."""
    ordered = sorted(fetches, key=lambda fetch: fetch.began)
    logs = [math.log(max(1, fetch.done - fetch.began)) for fetch in ordered]
    sums, count = [0.0, *accumulate(logs)], len(logs)

    def explained(split: int) -> float:
        return sums[split] ** 2 / split + (sums[-1] - sums[split]) ** 2 / (count - split)

    split = max(range(FEWEST_ON_A_SIDE, count - FEWEST_ON_A_SIDE + 1), key=explained, default=0)
    if not split or ordered[-1].done - ordered[split].began < LASTED_NS:
        return 0
    before, now = logs[:split], median(logs[split:])
    deciles = quantiles(before, n=10, method="inclusive")
    # A pace that comes and goes, as with shards of two kinds, is part of the work.
    is_new = not deciles[0] - math.log(CHANGED_FACTOR) < now < deciles[-1] + math.log(CHANGED_FACTOR)
    return ordered[split].began if is_new else 0
