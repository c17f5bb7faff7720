"""Prints the CPU seconds that it takes to make N loaders, and to draw from all their iterators in turn."""

import sys
import time

from torch.utils.data import DataLoader

began = time.process_time()
iterators = [iter(DataLoader(range(100), 4)) for _ in range(int(sys.argv[1]))]
for iterator in iterators * 3:
    next(iterator)
print(time.process_time() - began)
