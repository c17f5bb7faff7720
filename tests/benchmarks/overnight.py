"""A simulated week in one run file: prints its size, this process's memory and what is found in it, as JSON."""

import json
import os
import time
from contextlib import closing

import psutil
from weeks import BEGAN, DAY, SECOND, MadeUpRun, week

from dltop.collect.job import EndedJob
from dltop.feed.local import LocalFeed

SPELL_AT = DAY + 200
run, readings, began = MadeUpRun(), [], time.process_time()
for count, period in enumerate(week(SPELL_AT), 1):
    run.writer.add(period)
    if period.ended % (DAY * SECOND) == 0:
        readings.append((os.path.getsize(run.file.path), psutil.Process().memory_info().rss))
        period_s = (time.process_time() - began) / count
with closing(LocalFeed(EndedJob([run.end()]))) as feed:
    found = [(x.first_at - BEGAN - SPELL_AT, x.last_at - BEGAN - SPELL_AT - 300) for x in feed.snapshot().earlier]
print(json.dumps({"readings": readings, "errors_s": found, "period_s": period_s}))
