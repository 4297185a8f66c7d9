"""Entries that PyTorch's ``FlightRecorderHook`` wrote, for a backend that has no recorder of its own.

The hook records nccl2 and nccl-lazy from torch 2.15 on, and Gloo from 2.16 on. It sees single calls, so it
marks no batches. It sees no starts. Where it cannot see an end, the entry is given the state ``RETIRED``.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING

import numpy as np

from nbflight.formats.pytorch.names import NCCL_LIKE
from nbflight.formats.pytorch.parser import COMPLETED, RETIRED
from nbflight.recording.model import NONE, Table

if TYPE_CHECKING:
    from nbflight.formats.pytorch.dump import Dump, Stack

# An entry that completes at issue takes microseconds. A real end waits for a kernel, and then for a poll.
_AT_ONCE_NS = 1_000_000


def wrote(dump: Dump) -> bool:
    """True if the hook wrote the dump. Its format has the same version as the backends' own."""
    if dump.backend in ("", *NCCL_LIKE) or "" in dump.config:
        return False
    columns = dump.columns
    completed = columns["state"] == COMPLETED
    if dump.traits.dumps_hide_failures:  # Gloo's own recorder retires entries, and never completes one.
        return bool(completed.any()) or not np.any(columns["state"] == RETIRED)
    starts_at_end = np.array_equal(columns["started_ns"][completed], columns["ended_ns"][completed])
    return starts_at_end and not any(kind.closes_batch for kind in dump.kinds)


def correct(dump: Dump) -> None:
    """Removes from the dump's columns what the hook cannot know, and adds the batches."""
    columns = dump.columns = {name: column.copy() for name, column in dump.columns.items()}
    columns["started_ns"][:] = 0  # It is a copy of the end.
    is_p2p = dump.by_kind([kind.is_p2p for kind in dump.kinds])
    pg_ids = dump.by_kind([kind.pg_id for kind in dump.kinds])
    states = columns["state"]
    is_overtaken = _is_overtaken(states, is_p2p, pg_ids)
    # The hook leaves a collective open for ever if its call raised. On a stream, nothing else is overtaken.
    states[is_overtaken & ~is_p2p & (states < COMPLETED)] = RETIRED
    if dump.traits.on_host:
        return
    callers = np.where(is_p2p, _batch_callers(dump.stacks)[columns["stack"]], NONE)
    _doubt_instant_ends(columns, is_p2p, callers != NONE)
    if dump.traits.on_stream:
        states[is_overtaken & (states == RETIRED)] = COMPLETED
    _find_batches(columns, callers, pg_ids)


def _batch_callers(stacks: list[Stack]) -> Table:
    """For each stack, and last for no stack, a number for the place that may have issued a batch, or NONE."""
    numbers: dict[Hashable, int] = {None: NONE}
    return np.array([numbers.setdefault(_batch_caller(stack), len(numbers)) for stack in (*stacks, ())])


def _batch_caller(stack: Stack) -> Stack | None:
    """None for a send or recv that was called alone."""
    functions = [function if file.endswith("distributed_c10d.py") else "" for file, _, function in stack]
    if "batch_isend_irecv" in functions:
        return stack[functions.index("batch_isend_irecv") + 1 :]
    return None if {"send", "recv", "isend", "irecv"}.intersection(functions) else stack


def _doubt_instant_ends(columns: dict[str, Table], is_p2p: Table, may_be_batched: Table) -> None:
    """torch 2.15 completes the members of a batch as they are issued. Only their times tell it from 2.16."""
    completed = is_p2p & (columns["state"] == COMPLETED)
    is_instant = completed & (columns["ended_ns"] - columns["issued_ns"] < _AT_ONCE_NS)
    batched = completed & may_be_batched
    if 2 * np.count_nonzero(is_instant & batched) >= np.count_nonzero(batched):
        is_instant |= batched  # The others only lost the CPU for a moment.
    columns["state"][is_instant] = RETIRED
    columns["ended_ns"][is_instant] = 0


def _is_overtaken(states: Table, is_p2p: Table, pg_ids: Table) -> Table:
    """For each entry, whether a later collective of its group has completed."""
    groups = np.unique(pg_ids, return_inverse=True)[1]
    completed = np.flatnonzero((states == COMPLETED) & ~is_p2p)
    latest = np.full(len(states), NONE)
    np.maximum.at(latest, groups[completed], completed)
    is_overtaken: Table = np.arange(len(states)) < latest[groups]
    return is_overtaken


def _find_batches(columns: dict[str, Table], callers: Table, pg_ids: Table) -> None:
    """Unfinished neighbours with one caller are one batch.

    That joins the batches of a loop, which can hide a deadlock. Splitting a batch would invent one.
    """
    is_member = (callers != NONE) & (columns["state"] != COMPLETED)
    follows = is_member[:-1] & (callers[1:] == callers[:-1]) & (pg_ids[1:] == pg_ids[:-1])
    rows = np.arange(len(callers))
    firsts = np.maximum.accumulate(np.where(np.append(False, follows), 0, rows))
    columns["batch"] = np.where(is_member, columns["id"][firsts], NONE)
