"""Ten million batches in ten thousand epochs. Every tenth epoch also starts and stops a worker."""

import os
import sys

from torch.utils.data import DataLoader

from dltop.hook import run

print("READY", flush=True)
for epoch in range(1, 10_001):
    for _ in DataLoader(range(1000), collate_fn=len):
        pass
    if epoch % 10 == 0:
        list(DataLoader(range(2), num_workers=1, collate_fn=len))
    if epoch in (2500, 10_000):
        mark = f"{os.environ['DLTOP_DIR']}/mark-{epoch // 10_000}"
        with open(f"{mark}.part", "w") as file:
            file.write(str(os.path.getsize(run.current().file.path)))
        os.rename(f"{mark}.part", mark)
        sys.stdin.readline()
