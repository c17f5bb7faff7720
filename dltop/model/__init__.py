"""Turns the run file and the probes' readings into one immutable `Snapshot`."""
