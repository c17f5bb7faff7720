"""Runs the keeper of this copy of dltop, in a Python that need not have it installed."""

import os
import runpy
import sys

if __name__ == "__main__":
    runpy.run_path(os.path.join(os.path.dirname(__file__), "dltop_loader.py"))
    from dltop.hook import keeper

    keeper.keep(sys.argv[1], *map(int, sys.argv[2:]))
