"""Sizes and times worked out for each operation, for tables, figures and traces."""

from __future__ import annotations

import heapq
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nbflight.protocol.states import OpFlag, OpState
from nbflight.recording.matching import match_numbers
from nbflight.recording.model import SETUP, Recording, Shape, Signature, Table


@dataclass
class Measures:
    """Columns beside ``Recording.operations``. NaN stands for unknown."""

    size_bytes: Table  # Of its inputs or its outputs, whichever is larger.
    duration_s: Table
    late_s: Table  # How long after the first of its ranks this one arrived.
    transfer_s: Table  # The shortest duration among its ranks: that of the one that waited least.
    bus_bytes_per_s: Table

    @property
    def wait_s(self) -> Table:
        return np.asarray(self.duration_s - self.transfer_s)


def measure(recording: Recording) -> Measures:
    operations = recording.operations
    match = match_numbers(recording, exact_only=True)
    ranks = _rank_counts(recording, match)
    # Until every rank is there, the first and the fastest may be among those not seen.
    has_all_ranks = np.bincount(match)[match] == ranks
    size = np.array([_size(call) for call in recording.signatures], float)[operations["signature"]]
    duration = _durations(recording)
    arrival = _arrivals(recording)
    transfer = np.where(has_all_ranks, _least(duration, match), np.nan)
    late = np.where(has_all_ranks, arrival - _least(arrival, match), np.nan)
    moved = -_least(-size, match) * _bus_factors(recording, ranks)
    return Measures(size, duration, late, transfer, np.where(moved > 0, moved, np.nan) / transfer)


def is_call(recording: Recording, *prefixes: str) -> Table:
    """Which operations have a name that begins with one of ``prefixes``."""
    chosen = np.array([call.op.startswith(prefixes) for call in recording.signatures], bool)
    return np.asarray(chosen[recording.operations["signature"]])


def start_times(recording: Recording) -> Table:
    """When each operation started, or 0. If the source notes starts late, the time of issue is used."""
    operations = recording.operations
    column = "started_ns" if recording.evidence.has_exact_times else "issued_ns"
    return np.where(operations["started_ns"] > 0, operations[column], 0)


def extents(recording: Recording, last_ns: int) -> tuple[Table, Table]:
    """Where each operation begins and ends on a timeline that runs until ``last_ns``."""
    operations = recording.operations
    started = start_times(recording)
    begin = np.where(started > 0, started, operations["issued_ns"])
    end = np.where(operations["state"] <= OpState.STARTED, last_ns, operations["ended_ns"])
    return begin, np.maximum(end, begin)


def assign_tracks(ranks: Table, begin: Table, end: Table) -> Table:
    """Assigns each operation the first track of its rank's timeline that is free when it begins."""
    order = np.lexsort((begin, ranks))
    track = np.zeros(len(order), np.int64)
    current = None
    busy: list[tuple[int, int]] = []
    free: list[int] = []
    for row, rank, start, stop in _rows(order, ranks, begin, end):
        if rank != current:
            current = rank
            busy = []
            free = []
        while busy and busy[0][0] <= start:
            heapq.heappush(free, heapq.heappop(busy)[1])
        track[row] = chosen = heapq.heappop(free) if free else len(busy)
        heapq.heappush(busy, (stop, chosen))
    return track


def _rows(order: Table, *columns: Table) -> Iterator[tuple[int, ...]]:
    """Each row's number and values, converted a piece at a time to keep memory level."""
    for piece in np.array_split(order, len(order) // 20_000 + 1):
        yield from zip(piece.tolist(), *(column[piece].tolist() for column in columns), strict=True)


def _least(values: Table, match: Table) -> Table:
    """The smallest value in each one's match; NaN if any of them is."""
    least = np.full(len(values), np.inf)
    with np.errstate(invalid="ignore"):
        np.minimum.at(least, match, values)
    return np.asarray(least[match])


def _rank_counts(recording: Recording, match: Table) -> Table:
    """How many ranks take part in each operation. A group of unknown size is as large as it was seen."""
    group = recording.operations["group"]
    sizes = np.array([len(each.ranks) for each in recording.groups], np.int64)
    np.maximum.at(sizes, group, np.bincount(match)[match])
    return np.where(is_call(recording, "send", "recv"), 2, sizes[group])


def _durations(recording: Recording) -> Table:
    operations = recording.operations
    begin, end = extents(recording, 0)
    # PyTorch notes an end only when its watchdog next looks, which says little about a short operation.
    watched = end - begin if recording.evidence.has_exact_times else 0
    nanoseconds = np.where(operations["gpu_ns"] > 0, operations["gpu_ns"], watched)
    is_known = (operations["state"] == OpState.COMPLETED) & (operations["flags"] & OpFlag.REPLAYED == 0)
    return np.where(is_known & (nanoseconds > 0), nanoseconds / 1e9, np.nan)


def _arrivals(recording: Recording) -> Table:
    """When each rank arrived, in seconds. On a GPU, that is when its stream reached the operation."""
    operations = recording.operations
    timed = (operations["flags"] & OpFlag.TIMED > 0) & (recording.evidence.has_exact_times)
    time_ns = np.where(timed, operations["started_ns"], operations["issued_ns"])
    setup = np.array([group.backend == SETUP for group in recording.groups], bool)[operations["group"]]
    # Relative to the latest, since a float cannot hold the nanoseconds of a date.
    return np.where((time_ns > 0) & ~setup, (time_ns - time_ns.max(initial=0)) / 1e9, np.nan)


def _bus_factors(recording: Recording, ranks: Table) -> Table:
    """Bytes over the busiest link for each byte of the message, as nccl-tests defines them."""
    share = (ranks - 1) / np.maximum(ranks, 1)
    spread = is_call(recording, "all_gather", "reduce_scatter", "all_to_all", "gather", "scatter")
    once = is_call(recording, "broadcast", "reduce", "send", "recv")
    twice = is_call(recording, "all_reduce")
    return np.asarray(np.select([twice, spread, once], [2 * share, share, ranks > 1], np.nan))


def _size(call: Signature) -> float:
    inputs = (call.input_shapes, call.input_dtypes)
    outputs = (call.output_shapes, call.output_dtypes)
    return float(np.maximum(_bytes(*inputs), _bytes(*outputs)))


def _bytes(shapes: tuple[Shape, ...], dtypes: tuple[str, ...]) -> float:
    if len(dtypes) < len(shapes):
        return math.nan
    total = sum(
        math.prod(map(float, shape)) * _width(dtype) for shape, dtype in zip(shapes, dtypes, strict=False)
    )
    return total if 0 <= total < math.inf else math.nan


def _width(dtype: str) -> float:
    """Bytes per element, from the bits in the dtype's name. Types narrower than a byte count as one."""
    bits = re.search(r"\d{1,3}", "8" if dtype == "bool" else dtype)
    return max(int(bits[0]) / 8, 1) if bits else math.nan
