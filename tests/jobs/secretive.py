"""Has a loader for each way in which a secret lies close at hand. Some fail and some hang, and then the job fails."""

import contextlib
import subprocess
import sys
import threading
import time

from torch.utils.data import DataLoader, Dataset

import dltop

TOKEN = "s3cr3tZq81LmT0vW4xYb7"


def request(*arguments, **options):
    time.sleep(600)


def in_source():
    request("db.example.org", password="s3cr3t")  # it was s3cr3t before, too


def in_a_url():
    url = "https://hooks.example.org/services/T0/B0/s3cr3t"
    request(url)


def in_locals():
    word, table, rows = "s3cr3t", "/data/rows.csv", 77
    request(word, table, rows)


def in_an_error():
    raise RuntimeError({"status": 403, "anything": "s3cr3t"})


def in_a_command():
    subprocess.run(["false", "--hf-token", "s3cr3t"], check=True)


class Rows(Dataset):
    def __init__(self, load):
        self.load = load

    def __getitem__(self, key):
        return self.load()


def loader(load):
    return DataLoader(Rows(load), sampler=["s3cr3t note from jane.doe@example.org"], num_workers=1)


with contextlib.suppress(RuntimeError):
    list(loader(in_an_error))
with contextlib.suppress(Exception):
    list(loader(in_a_command))
list(dltop.watch(range(3), name=f"rows {TOKEN}"))
stuck = [iter(loader(in_source)), iter(loader(in_a_url)), iter(loader(in_locals))]
for batches in stuck:
    threading.Thread(target=next, args=(batches,), name=f"poll {TOKEN}", daemon=True).start()
print("READY", flush=True)
sys.stdin.readline()
raise ConnectionError("no postgresql://me:s3cr3t@db/rows for jane.doe@example.org")
