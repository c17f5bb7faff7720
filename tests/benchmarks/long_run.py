"""Ten million batches in ten thousand epochs. Every tenth epoch also starts and stops a worker."""

import os
import sys
import time

from torch.utils.data import DataLoader

from dltop.hook import run

# The viewer keeps about six minutes of history. The first quarter outlasts that, so later growth is a leak.
QUARTER_EPOCHS, QUARTER_S = 2500, 420

print("READY", flush=True)
began = time.monotonic()
for epoch in range(1, 10_001):
    for _ in DataLoader(range(1000), collate_fn=len):
        pass
    if epoch % 10 == 0:
        list(DataLoader(range(2), num_workers=1, collate_fn=len))
    if epoch <= QUARTER_EPOCHS:
        time.sleep(max(0, began + QUARTER_S * epoch / QUARTER_EPOCHS - time.monotonic()))
    if epoch in (QUARTER_EPOCHS, 10_000):
        mark = f"{os.environ['DLTOP_DIR']}/mark-{epoch // 10_000}"
        with open(f"{mark}.part", "w") as file:
            file.write(str(os.path.getsize(run.current().file.path)))
        os.rename(f"{mark}.part", mark)
        sys.stdin.readline()
