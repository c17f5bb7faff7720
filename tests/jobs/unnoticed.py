"""Jobs that look for any trace of the hook's sampler, and print what they find."""

import gc
import sys
import threading
import time
import weakref

from torch.utils.data import DataLoader, Dataset


class Widget:
    """Like one of Tk's, it is freed only by a collection, and only its own thread may do that."""

    freed_by = set()  # noqa: RUF012

    def __init__(self):
        self.parent = self

    def __del__(self):
        self.freed_by.add(threading.get_ident())


class Work(Dataset):
    def __init__(self, work):
        self.work = work

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.work()


def in_a_fetch(work):
    for _ in DataLoader(range(1)):
        pass
    print(*next(iter(DataLoader(Work(work), collate_fn=list))))


def finalisers():
    """The job rests with the collector about to run, so the next thread to allocate sets it off."""

    def work():
        gc.set_threshold(20)
        for _ in range(12):
            Widget()
            time.sleep(0.25)
        return Widget.freed_by <= {threading.get_ident()}, gc.get_threshold()[0], gc.isenabled()

    in_a_fetch(work)


def lifetimes():
    def work():
        path, large = "/data/a.jpg", Work(None)
        freed = weakref.ref(large)
        time.sleep(0.6)
        del large
        return freed() is None, path

    in_a_fetch(work)


def own_locals():
    def work():
        path = "/data/a.jpg"
        names = locals()
        time.sleep(0.6)
        return sorted(names.items())

    in_a_fetch(work)


def traced():
    """Python writes a frame's variables back when its trace function returns."""

    def slow_profiler(*details):
        if details[1] == "c_call":
            time.sleep(0.3)

    def work():
        path = "/data/a.jpg"
        sys.setprofile(slow_profiler)
        len(path), len(path)
        sys.setprofile(None)
        return path

    in_a_fetch(work)


if __name__ == "__main__":
    for check in (finalisers, lifetimes, own_locals, traced):
        check()
