"""The copies of run files in the user's state folder, which outlast a logout and show on a login node."""

from __future__ import annotations

import os
import re
import time
import zlib
from contextlib import suppress

from dltop.record import folder, pruning
from dltop.record.reader import GZIP_STREAM

DEFAULT_MIB, MOST_FILES = 256, 4096
PART_SUFFIX, ABANDONED_AFTER_S = ".part", 3600


def place() -> str:
    state = os.environ.get("XDG_STATE_HOME", "")
    return os.path.join(state if os.path.isabs(state) else os.path.expanduser("~/.local/state"), "dltop", "runs")


def most_bytes() -> int:
    """From `DLTOP_KEEP`, in MiB unless it ends in G. Zero turns the copies off."""
    wanted = os.environ.get("DLTOP_KEEP", "").strip().lower()
    if size := re.fullmatch(r"(\d{1,9})\s*(?:([mg])i?b?)?", wanted):
        return int(size[1]) << (30 if size[2] == "g" else 20)
    return 0 if wanted in ("off", "false", "no") else DEFAULT_MIB << 20


def _refuse_anothers_home(path: str) -> None:
    """Under sudo, HOME may be the user's, who could then not write to the folders that root made there."""
    while not os.path.exists(path) and path != os.path.dirname(path):
        path = os.path.dirname(path)
    if not os.path.isabs(path) or (os.geteuid() == 0 and os.stat(path).st_uid != 0):
        raise PermissionError(f"{path or 'the home folder'} is not this user's")


def write(place: str, name: str, content: bytes) -> None:
    """A reader finds the last copy or this one, and never a part."""
    _refuse_anothers_home(place)
    packer = zlib.compressobj(wbits=GZIP_STREAM)
    packed, part = packer.compress(content) + packer.flush(), name + PART_SUFFIX
    directory = folder.open_private(place)
    try:
        with open(part, "wb", opener=lambda path, flags: os.open(path, flags, 0o600, dir_fd=directory)) as file:
            file.write(packed)
            file.flush()
            os.fsync(file.fileno())
        os.replace(part, name + folder.PACKED_SUFFIX, src_dir_fd=directory, dst_dir_fd=directory)
    finally:
        with suppress(OSError):
            os.unlink(part, dir_fd=directory)
        os.close(directory)


def prune(place: str, most_bytes: int) -> None:
    pruning.keep_within(folder.run_files(place), MOST_FILES, most_bytes)
    with suppress(OSError), os.scandir(place) as entries:
        for entry in entries:
            is_ours = entry.name.endswith(PART_SUFFIX) and folder.RUN_NAME.fullmatch(entry.name[: -len(PART_SUFFIX)])
            if is_ours and time.time() - entry.stat().st_mtime > ABANDONED_AFTER_S:
                os.unlink(entry.path)
