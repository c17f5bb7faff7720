"""A job of known timing that measures itself: `self_timed.py WORKERS SAMPLE_S SAMPLE_CPU_S STEP_S`.

For each line on stdin it prints its own figures for the last 15 s.
"""

import json
import os
import select
import statistics
import sys
import time

import psutil
import torch
from catalogue import burn
from torch.utils.data import DataLoader, Dataset

WINDOW_S, BATCH = 15, 4
workers, sample_s, sample_cpu_s, step_s = int(sys.argv[1]), *map(float, sys.argv[2:])
finished = torch.zeros(max(1, workers), dtype=torch.int64).share_memory_()


class Timed(Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        began = time.monotonic()
        burn(sample_cpu_s)
        time.sleep(sample_s)
        return began


def collate(starts):
    info = torch.utils.data.get_worker_info()
    finished[info.id if info else 0] += 1
    return time.monotonic() - starts[0], os.getpid(), time.process_time(), time.monotonic(), bytes(1000)


def report(history):
    now = time.monotonic()
    recent = [entry for entry in history[1:] if entry[0] > now - WINDOW_S]
    span = min(WINDOW_S, now - history[0][0])
    cpu = {}
    for pid in {batch[1] for _, _, batch in recent}:
        own = [batch for _, _, batch in recent if batch[1] == pid]
        own = [batch for batch in own if batch[3] > own[-1][3] - 3]
        cpu[pid] = 100 * (own[-1][2] - own[0][2]) / (own[-1][3] - own[0][3])
    figures = {
        "wait_fraction": sum(wait for _, wait, _ in recent) / span,
        "batches_per_s": len(recent) / span,
        "wait_p50_ms": 1000 * statistics.median_high(wait for _, wait, _ in recent),
        "fetch_p50_ms": 1000 * statistics.median_high(batch[0] for _, _, batch in recent),
        "cpu_percent": cpu,
        "rss_bytes": {pid: psutil.Process(pid).memory_info().rss for pid in cpu},
    }
    print("FIGURES", json.dumps(figures), flush=True)


def main():
    history = []
    batches = iter(DataLoader(Timed(), BATCH, num_workers=workers, collate_fn=collate))
    print("READY", flush=True)
    while True:
        asked = time.monotonic()
        batch = next(batches)
        history.append((time.monotonic(), time.monotonic() - asked, batch))
        if select.select([sys.stdin], [], [], step_s)[0]:
            command = sys.stdin.readline().strip()
            report(history)
            while command == "hold":
                print("READY_BATCHES", int(finished.sum()) - len(history), flush=True)
                sys.stdin.readline()


main()
