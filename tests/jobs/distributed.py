"""Two ranks over gloo: `distributed.py FAULT`, under torchrun or, with `spawn FOLDER` after it, by itself."""

import itertools
import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from catalogue import CULPRIT, Samples, read_pipe, upload_metrics, wait_for_store
from standing import spins  # noqa: F401
from torch.utils.data import DataLoader


def gather_metrics():
    dist.all_gather([torch.zeros(1)] * 2, torch.ones(1))


def clean_up():
    try:
        raise MemoryError("tried to allocate 9 GiB")
    finally:
        dist.barrier()


def flush_logs():
    with open(os.devnull, "wb") as log:
        for _ in range(25):
            log.write(bytes(1 << 20))
            time.sleep(0.1)


def work(rank, fault, store=None):
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    place = {"init_method": f"file://{store}/store", "rank": rank, "world_size": 2} if store else {}
    # After a restart gloo would try the old addresses; after a kill it would tell, where NCCL does not.
    in_step = fault not in ("restart", "killed")
    if fault == "late" and rank == 1:
        os.write(1, f"READY {os.getpid()}\n".encode())
        read_pipe(0)
    if fault == "late":
        os.write(1, f"READY {os.getpid()}\n".encode())
    place |= {"timeout": timedelta(seconds=10)} if fault == "timeout" else {}
    if in_step:
        dist.init_process_group("gloo", **place)
    faulty = fault if rank == 1 else None
    datasets = {"slow": Samples(wait_for_store), "hang": Samples(read_pipe, only=CULPRIT), "uneven": Samples(length=80)}
    # A spawned worker takes seconds to exit, which would be a real wait at the end of the short epoch.
    loader = DataLoader(
        datasets.get(faulty, Samples()), 4, num_workers=1, collate_fn=list, multiprocessing_context="fork"
    )
    os.write(1, f"READY {os.getpid()}\n".encode())
    for batch in itertools.repeat([0]) if faulty == "fed" else loader:
        if faulty in ("logger", "timeout"):
            upload_metrics(batch)
        if faulty in ("spins", "gather_metrics", "clean_up") and CULPRIT in batch:
            globals()[faulty]()
        if faulty == "restart" and CULPRIT * 4 in batch and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            raise RuntimeError("the first attempt fails")
        time.sleep(0.015)
        if in_step:
            dist.all_reduce(torch.ones(1))
    dist.barrier()


if __name__ == "__main__":
    if sys.argv[2:]:
        torch.multiprocessing.spawn(work, (sys.argv[1], sys.argv[3]), nprocs=2)
    else:
        try:
            work(int(os.environ["RANK"]), sys.argv[1])
        finally:
            if "FLUSH_LOGS" in os.environ:
                flush_logs()
