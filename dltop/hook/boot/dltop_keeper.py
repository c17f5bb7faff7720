"""Runs the keeper of this copy of dltop, in a Python that need not have it installed."""

import os
import runpy
import sys

if __name__ == "__main__":
    runpy.run_path(os.path.join(os.path.dirname(__file__), "dltop_loader.py"))
    from dltop.keeper import serving

    serving.serve(*map(int, sys.argv[1:]))
