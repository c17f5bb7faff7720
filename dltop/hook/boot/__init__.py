"""Loads dltop into a Python that does not have it installed."""
