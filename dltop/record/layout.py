"""Where everything lies in a run file. Changing any of it means a new VERSION.

A file is a header followed by lanes. Each starts with signed 64-bit words, named by the
tuples below, and goes on with rings, histograms and notes at fixed offsets.
"""

import math
import struct
from typing import NamedTuple

MAGIC = int.from_bytes(b"DLTOPRUN", "little")
VERSION = 1
SUFFIX = ".dltop"
MAX_LOADERS = 16
MAX_WORKERS = 2048
UNKNOWN = -1

# A state word is `time_ns << PHASE_BITS | phase`, so that one store changes both.
PHASE_BITS = 4
PHASE_MASK = (1 << PHASE_BITS) - 1
OUTSIDE, OPENING, WAITING, SAMPLING, RECEIVING, CLOSING = range(1, 7)  # of a loop
STARTING, IDLE, FETCHING, COLLATING, EXITED = range(7, 12)  # of whoever fetches

# What a fetch lane's `sample` word holds.
SAMPLE_INDEX, SAMPLE_KEY, SAMPLE_ORDINAL, SAMPLE_BATCH = range(4)

BUCKETS = 256
BUCKETS_PER_OCTAVE = 4
SLOWEST_KEPT = 8
INDICES_KEPT = 32


def bucket_of(duration_ns: float) -> int:
    return int(math.log2(duration_ns + 1) * BUCKETS_PER_OCTAVE)


class HeaderWords(NamedTuple):
    magic: int
    version: int
    pid: int
    started: int
    started_wall: int
    size: int  # bytes up to the end of the last complete lane
    heartbeat: int
    ended: int
    rss: int
    unrecorded: int  # iterators that found every loader lane taken


class LoaderWords(NamedTuple):
    kind: int
    serial: int  # changes when the lane passes to another loader
    state: int
    thread_id: int
    background: int
    thread_cpu_ns: int
    thread_delay_ns: int
    thread_ran_at: int
    longest_quiet_ns: int
    epoch: int
    epoch_began: int
    epoch_first_at: int
    epoch_base: int  # `batches` when the epoch began
    closed_epoch: int
    abandoned_epoch: int
    batches: int
    ticks: int
    epochs: int
    left_at: int
    wait_ns: int
    longest_wait_ns: int
    first_batch_at: int
    first_wait_ns: int  # `wait_ns` at that moment
    next_task: int
    next_worker: int
    gpu_idle_ns: int
    gpu_span_ns: int
    gpu_longest_ns: int
    gaps: int
    queue_size: int


class FetchWords(NamedTuple):
    kind: int
    serial: int
    state: int
    thread_id: int
    loader: int  # the serial of the loader lane that it serves
    thread_cpu_ns: int
    thread_delay_ns: int
    thread_ran_at: int
    longest_quiet_ns: int
    worker: int
    pid: int
    spawned_at: int
    ready_at: int
    startup_cpu_ns: int
    epoch: int
    sample_kind: int
    sample: int
    sample_began: int
    batch_length: int
    fetches: int
    sends: int
    longest_ns: int
    busy_ns: int
    busy_at_delay_ns: int  # `busy_ns` when `thread_delay_ns` was read
    epoch_done: int
    done_task: int
    exhausted: int
    rss: int
    footprints: int


class Batch(NamedTuple):
    """One batch, as the loop got it."""

    epoch: int
    task: int
    asked: int
    got: int
    outside_ns: int
    sampler_ns: int
    receive_ns: int
    pin_ns: int


class Tick(NamedTuple):
    """Running totals, saved at the end of a wait about once a second."""

    left: int  # when the previous wait ended
    asked: int
    got: int
    batches_before: int
    batches: int
    wait_ns: int
    gpu_idle_ns: int
    gpu_span_ns: int
    thread_cpu_ns: int
    process_cpu_ns: int
    thread_delay_ns: int
    queue_size: int


class Epoch(NamedTuple):
    epoch: int
    began: int
    opening_ns: int
    first_at: int
    ended: int
    closing_ns: int
    batches: int
    complete: int


class Gap(NamedTuple):
    """The GPU stream sat idle for the last `idle_ns` of a wait that ended at `ended`."""

    ended: int
    idle_ns: int


class Fetch(NamedTuple):
    """One batch, as it was fetched and collated."""

    epoch: int
    task: int
    began: int
    collating: int
    done: int
    thread_cpu_ns: int
    process_cpu_ns: int  # since the batch before, with the subprocesses that have ended
    samples: int
    size_bytes: int
    tensors: int
    slowest_sample: int
    slowest_ns: int


class Send(NamedTuple):
    epoch: int
    task: int
    pickle_ns: int
    sent: int


class Footprint(NamedTuple):
    at: int
    anonymous_bytes: int


class Ring(NamedTuple):
    """Entry `n` lies in slot `n % capacity`, between two copies of `n + 1`."""

    offset: int
    capacity: int
    entry: struct.Struct

    @property
    def end(self) -> int:
        return self.offset + self.capacity * self.entry.size


class Note(NamedTuple):
    """A 32-bit length, then zlib-compressed JSON, whose checksum exposes a torn write."""

    offset: int
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size


def _ring(offset: int, capacity: int, fields: tuple[str, ...]) -> Ring:
    return Ring(offset, capacity, struct.Struct(f"{len(fields) + 2}q"))


def _whole_pages(size: int) -> int:
    return -(-size // 4096) * 4096


# Each of these holds the index of every word, so a writer says `words[LOADER.batches]`.
HEADER = HeaderWords(*range(len(HeaderWords._fields)))
LOADER = LoaderWords(*range(len(LoaderWords._fields)))
FETCH = FetchWords(*range(len(FetchWords._fields)))

ABOUT = Note(256, 3840)
ENDING = Note(ABOUT.end, 4096)
MAIN_STACKS = Note(ENDING.end, 8192)
HEADER_BYTES = MAIN_STACKS.end

LOADER_LANE, WORKER_LANE, INLINE_LANE = 1, 2, 3
HISTOGRAM_WORD = 32

SETTINGS = Note((HISTOGRAM_WORD + BUCKETS) * 8, 1024)
INCIDENT = Note(SETTINGS.end, 4096)
PRODUCERS = Note(INCIDENT.end, 2048)
BATCHES = _ring(PRODUCERS.end, 1024, Batch._fields)
TICKS = _ring(BATCHES.end, 320, Tick._fields)
EPOCHS = _ring(TICKS.end, 128, Epoch._fields)
GAPS = _ring(EPOCHS.end, 512, Gap._fields)

SLOWEST_WORD = HISTOGRAM_WORD + BUCKETS  # pairs of duration and sample
INDICES_WORD = SLOWEST_WORD + 2 * SLOWEST_KEPT
KEY_OFFSET, KEY_BYTES = (INDICES_WORD + INDICES_KEPT) * 8, 128
FAILURE = Note(KEY_OFFSET + KEY_BYTES, 2048)
WORKER_STACKS = Note(FAILURE.end, 2560)
FOOTPRINTS = _ring(WORKER_STACKS.end, 64, Footprint._fields)
SENDS = _ring(FOOTPRINTS.end, 144, Send._fields)
FETCHES = {WORKER_LANE: _ring(SENDS.end, 144, Fetch._fields), INLINE_LANE: _ring(SENDS.end, 1024, Fetch._fields)}

LANE_BYTES = {
    LOADER_LANE: _whole_pages(GAPS.end),
    WORKER_LANE: _whole_pages(FETCHES[WORKER_LANE].end),
    INLINE_LANE: _whole_pages(FETCHES[INLINE_LANE].end),
}
