"""Runs the `dltop` command of this copy of dltop, whatever folder it is started in."""

import os
import runpy

if __name__ == "__main__":
    runpy.run_path(os.path.join(os.path.dirname(__file__), "dltop_loader.py"))
    runpy.run_module("dltop", run_name="__main__")
