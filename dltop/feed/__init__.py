"""Streams of diagnosed snapshots: from this host, from other hosts, or from a recording."""
