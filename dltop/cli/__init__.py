"""Parses arguments and wires the parts together."""
