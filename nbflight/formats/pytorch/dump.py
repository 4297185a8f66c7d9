"""One rank's PyTorch dump, after parsing: its entries as operations, and the groups that it knows."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from nbflight.errors import FlightError
from nbflight.formats import limits
from nbflight.formats.pytorch import hook
from nbflight.formats.pytorch.parser import COMPLETED, RETIRED, SCHEDULED, STARTED
from nbflight.recording.backends import Traits, traits
from nbflight.recording.model import NONE, Shape, Table

Stack = tuple[tuple[str, int, str], ...]  # Of file, line and function, innermost first.
_NAME = re.compile(r"(?:([^:]*):)?\s*(\S*)(?:\s+\d+(?:->|<-)(\d{1,9})\b)?")


class Kind(NamedTuple):
    """The fields that all entries from one call site have in common."""

    pg_id: int
    group: tuple[str, str] | None  # Name and description, since format 2.1.
    name: str
    input_shapes: tuple[Shape, ...]
    output_shapes: tuple[Shape, ...]
    input_dtypes: tuple[str, ...]
    output_dtypes: tuple[str, ...]
    timeout_s: float

    @property
    def traits(self) -> Traits:
        return traits(split_name(self.name).backend)

    @property
    def is_p2p(self) -> bool:
        return split_name(self.name).op in ("send", "recv")

    @property
    def closes_batch(self) -> bool:
        return split_name(self.name).op.lower().endswith("coalesced") and not self.input_shapes


class Name(NamedTuple):
    backend: str
    op: str
    peer: int  # Within the group.


@lru_cache(maxsize=4096)
def split_name(profiling_name: str) -> Name:
    match = _NAME.match(profiling_name)
    assert match  # Every part is optional.
    return Name(match[1] or "", match[2] or "unknown", int(match[3] or NONE))


@lru_cache(maxsize=4096)
def _members(packed: bytes) -> tuple[int, ...]:
    """One tuple for all the dumps that list the same ranks."""
    return tuple(dict.fromkeys(np.frombuffer(packed, np.intc).tolist()))


def _columns(parsed: dict[str, Any]) -> dict[str, Table]:
    columns: dict[str, Table] = {
        name: np.frombuffer(data, np.int64) for name, data in parsed["columns"].items()
    }
    columns["kind"], columns["stack"] = (
        np.array(parsed["sites"], np.int32).reshape(-1, 2)[columns.pop("site")].T
    )
    is_only_retired = (columns.pop("retired") != 0) & (columns["state"] != COMPLETED)
    columns["state"] = np.where(is_only_retired, RETIRED, columns["state"]).astype(np.uint8)
    columns["issued_ns"] = columns["issued_ns"] * parsed["issued_unit"]
    durations_ms = np.frombuffer(parsed["durations_ms"])
    columns["gpu_ns"] = (1e6 * np.where((durations_ms > 0) & (durations_ms < 1e12), durations_ms, 0)).astype(
        np.int64
    )
    return columns


class Dump:
    def __init__(self, name: str, parsed: dict[str, Any]) -> None:
        self.name = name
        self.kinds = list(map(Kind._make, parsed["kinds"]))
        self.stacks: list[Stack] = parsed["stacks"]
        self.columns = _columns(parsed)
        self.status: dict[int, tuple[int, int]] = parsed["status"]  # By pg_id: last enqueued and completed.
        self.library: str = parsed["library"]
        self.backend = split_name(self.kinds[0].name).backend if self.kinds else ""
        self.traits = traits(self.backend)
        self.config = {group: (about, _members(ranks)) for group, (about, ranks) in parsed["config"].items()}
        listed = np.frombuffer(b"".join(ranks for _, ranks in parsed["config"].values()), np.intc)
        if listed.min(initial=0) < 0 or listed.max(initial=0) >= limits.MAX_RANKS:
            raise FlightError(f"{name} lists a rank outside the limit of {limits.MAX_RANKS:,} ranks")
        self.least_world = int(listed.max(initial=-1)) + 1
        ids = self.columns["id"]
        if np.any(ids[1:] <= ids[:-1]):
            self._keep(np.unique(ids, return_index=True)[1])
        self.is_empty = not len(ids)
        # Its ring has not wrapped, and it was not asked for active entries only.
        self.has_first_entry = self.is_empty or bool(
            self.columns["id"][-1] == len(self.columns["id"]) - 1 and ids.min() == 0
        )
        self.columns["batch"] = np.broadcast_to(np.int64(NONE), len(self.columns["id"]))
        self.is_from_hook = hook.wrote(self)
        if self.is_from_hook:
            hook.correct(self)
        else:
            self._fold_batches()
            self._reopen_timeouts()

    @property
    def hides_p2p(self) -> bool:
        """True if gaps in ``op_id`` show sends or receives, for which Gloo's recorder writes no entries."""
        skips_ids = np.any(self.columns["op_id"][-1:] > self.columns["seq"][-1:])
        return self.traits.on_host and not self.is_from_hook and bool(skips_ids)

    def _keep(self, rows: Table) -> None:
        self.columns = {name: column[rows] for name, column in self.columns.items()}

    def by_kind(self, values: Sequence[int]) -> Table:
        """Expands a list with one value for each kind into a column with one for each entry."""
        column: Table = np.array(values, None if values else bool)[self.columns["kind"]]
        return column

    @cached_property
    def world_size(self) -> int | None:
        """The world size, if the dump states it. Gloo's one nameless group may be only a subgroup."""
        is_only_world = all(kind.group and kind.group[0] == "0" for kind in self.kinds)
        name = "" if "" in self.config and is_only_world and self.kinds else "0"
        _, ranks = self.config.get(name, ("", ()))
        return len(ranks) if ranks and len(ranks) == self.least_world else None

    def is_same_run(self, other: Dump) -> bool:
        return (
            self.is_empty
            or other.is_empty
            or np.isin(self.columns["issued_ns"], other.columns["issued_ns"]).any().item()
        )

    def stuck_after_use(self) -> set[tuple[str, str]]:
        """The groups in which an operation other than the first is open."""
        is_stuck = (self.columns["state"] < COMPLETED) & (self.columns["seq"] > 1)
        return {
            group
            for kind in set(self.columns["kind"][is_stuck].tolist())
            if (group := self.kinds[kind].group)
        }

    def fullness(self) -> tuple[int, ...]:
        done = self.columns["id"][self.columns["state"] >= COMPLETED]
        return (
            int(self.columns["id"].max(initial=NONE)),
            int(done.max(initial=NONE)),
            sum(map(len, self.stacks)),
        )

    def _reopen_timeouts(self) -> None:
        """A backend that marks what it completes has given up on what it only retired at the end."""
        states = self.columns["state"]
        completed = np.flatnonzero(states == COMPLETED)
        if len(completed):
            can_tell = self.by_kind([not kind.traits.dumps_hide_failures for kind in self.kinds])
            rows = np.flatnonzero((states == RETIRED) & can_tell)
            rows = rows[rows > completed[-1]]
            states[rows] = np.where(self.columns["started_ns"][rows] > 0, STARTED, SCHEDULED)

    def _fold_batches(self) -> None:
        """Gives a batch's members the state of its closing entry, the only one that PyTorch updates."""
        closes = self.by_kind([kind.closes_batch for kind in self.kinds])
        is_p2p = self.by_kind([kind.is_p2p for kind in self.kinds])
        if not (closes.any() or is_p2p.any()):
            return
        columns = self.columns = {name: column.copy() for name, column in self.columns.items()}
        pg_ids = self.by_kind([kind.pg_id for kind in self.kinds])
        keep = np.ones(len(closes), bool)
        alike = (pg_ids[1:] == pg_ids[:-1]) & (columns["seq"][1:] == columns["seq"][:-1])
        same_batch = alike & (columns["p2p_seq"][1:] == columns["p2p_seq"][:-1])
        is_member = same_batch & ~closes[:-1] & np.isin(columns["state"][:-1], (SCHEDULED, RETIRED))
        ends = np.flatnonzero(~np.append(is_member, False))
        starts = np.append(0, ends[:-1] + 1)
        start_of, end_of = (np.repeat(bounds, ends - starts + 1) for bounds in (starts, ends))
        is_closed = closes[end_of]
        is_inside = np.arange(len(closes)) < end_of
        members = is_closed & is_inside & is_p2p
        for name in ("state", "started_ns", "ended_ns", "gpu_ns"):
            columns[name][members] = columns[name][end_of[members]]
        columns["batch"][members] = columns["id"][start_of[members]]
        # Coalesced collectives share one sequence number, so their closing entry stands for them all.
        keep[is_closed & is_inside & ~is_p2p] = False
        keep[closes & (is_p2p[start_of] | (np.arange(len(closes)) == 0))] = False
        # Among active entries only, the members of finished batches stay and their closing entries go.
        if not np.any(columns["state"] >= COMPLETED):
            columns["state"][~is_closed & is_p2p & (end_of > start_of)] = COMPLETED
        self._keep(keep)
