"""A hand-made loader of threads and a queue, in a process with no torch: `threaded.py FAULT`."""

import itertools
import os
import queue
import sys
import threading
import time

import dltop

fault = sys.argv[1]
batches = queue.Queue(6)


def download(number):
    if number == {"hang": 20, "hang at once": 0}.get(fault):
        os.read(os.pipe()[0], 1)
    deadline = time.thread_time() + (0.02 if fault == "slow" else 0)
    while time.thread_time() < deadline:
        pass
    time.sleep(0.06 if fault == "slow" else 0.001)


def produce():
    for number in range(20) if fault == "quits" else itertools.count():
        download(number)
        batches.put(number)


source = dltop.watch(iter(batches.get, None), name="frames", queue=batches)
for number in range(2):
    threading.Thread(target=produce, name=f"reader-{number}", daemon=True).start()
print("READY", "torch" in sys.modules, flush=True)
for _ in source:
    time.sleep(0.02)
