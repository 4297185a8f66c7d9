"""A recording as PyTorch Flight Recorder dumps of format 2.10, one pickle for each rank."""

from __future__ import annotations

import os
import pickle
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from nbflight.errors import FlightError
from nbflight.formats.atomic import replacing
from nbflight.formats.pytorch.names import DTYPES, NCCL_LIKE, OPERATIONS
from nbflight.protocol.states import OpFlag, OpState
from nbflight.recording.model import NONE, SETUP, Group, Recording, Shape, Signature, Table

PREFIX = "nccl_trace_rank_"
# torchfrtrace stops at any name that it does not know.
_NAMES = {ours: theirs for theirs, ours in OPERATIONS.items()} | {
    "all_to_all_single": "all_to_all",
    "monitored_barrier": "all_reduce_barrier",
    "all_gather_coalesced": "all_gather_into_tensor_coalesced",
}
_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()}
_STATES = {OpState.SCHEDULED: "scheduled", OpState.COMPLETED: "completed", OpState.LOST: "completed"}


def write(recording: Recording, folder: str | os.PathLike[str]) -> None:
    paths = {rank.rank: Path(folder, f"{PREFIX}{rank.rank}") for rank in recording.ranks if rank.recorded}
    strangers = sorted(set(Path(folder).glob(f"{PREFIX}*")) - set(paths.values()))
    if strangers:
        raise FlightError(f"{strangers[0]} would be read as part of this job: give an empty folder")
    writer = _Writer(recording)
    for rank, path in paths.items():
        with replacing(path) as file:
            pickle.dump(writer.dump(rank), file, protocol=2)


class _Writer:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        operations = recording.operations
        self._starts = operations["rank"].searchsorted(range(recording.world_size + 1))
        # torchfrtrace takes a p2p call and a collective with equal numbers for one batch, and crashes.
        self._p2p_from = int(operations["seq"].max(initial=0))
        self._groups = dict(self._named_groups())
        self._frames = [
            [{"name": frame.function, "filename": frame.file, "line": frame.line} for frame in stack]
            for stack in (*recording.stacks, ())
        ]

    def _named_groups(self) -> Iterator[tuple[int, Group]]:
        """Those of the current epoch. A name that is used again gets a suffix, as dumps are joined on it."""
        recording = self._recording
        uses = Counter[str]()
        for index, group in enumerate(recording.groups):
            if group.backend != SETUP and group.epoch == recording.epoch:
                users = (
                    recording.operations["rank"][recording.operations["group"] == index]
                    if not group.ranks
                    else ()
                )
                uses[group.name] += 1
                name = group.name if uses[group.name] == 1 else f"{group.name}_{uses[group.name]}"
                yield (
                    index,
                    group._replace(name=name, ranks=group.ranks or tuple(sorted(set(map(int, users))))),
                )

    def dump(self, rank: int) -> dict[str, Any]:
        rows = self._recording.operations[self._starts[rank] : self._starts[rank + 1]]
        entries = list(self._entries(rows[rows["flags"] & OpFlag.REJECTED.value == 0]))
        # Ids that start above 0 tell a reader that the ring has wrapped.
        first_id = int(len(rows) and (rows["id"][0] > 0 or self._recording.ranks[rank].lost > 0))
        for record_id, entry in enumerate(entries, first_id):
            entry["record_id"] = record_id
        config = {
            group.name: {
                "name": group.name,
                "desc": group.description or "undefined",
                "ranks": str(list(group.ranks)),
            }
            for group in self._groups.values()
            if rank in group.ranks
        }
        return {"version": "2.10", "pg_config": config, "pg_status": _status(entries), "entries": entries}

    def _entries(self, rows: Table) -> Iterator[dict[str, Any]]:
        calls = (dict(zip(rows.dtype.names or (), row, strict=True)) for row in rows.tolist())
        counters: dict[int, Counter[str]] = defaultdict(lambda: Counter(p2p_seq_id=self._p2p_from))
        kept = (call for call in calls if call["group"] in self._groups)
        for (group, _, is_batch), together in groupby(kept, self._unit):
            members = list(together)
            counters[group]["p2p_seq_id"] += self._is_p2p(members[0])
            entries = [self._entry(call, counters[group]) for call in members]
            if is_batch:
                yield from (entry | _state(None) for entry in entries)
                name = entries[-1]["profiling_name"].partition(":")[0] + ":coalesced"
                yield entries[-1] | _arguments(Signature("")) | {"profiling_name": name, "is_p2p": False}
            else:
                yield from entries

    def _unit(self, call: dict[str, int]) -> tuple[int, int, bool]:
        """Only an open batch is written as one: torchfrtrace takes a healthy ring of them for a fault."""
        is_batch = call["batch"] != NONE and call["state"] != OpState.COMPLETED and self._is_p2p(call)
        return call["group"], call["batch" if is_batch else "id"], is_batch

    def _is_p2p(self, call: dict[str, int]) -> bool:
        return self._recording.signatures[call["signature"]].op in ("send", "recv")

    def _entry(self, call: dict[str, int], counter: Counter[str]) -> dict[str, Any]:
        group = self._groups[call["group"]]
        signature = self._recording.signatures[call["signature"]]
        is_p2p = self._is_p2p(call)
        counter["op_id"] += 1
        if not is_p2p:
            counter["collective_seq_id"] = call["seq"] or counter["collective_seq_id"] + 1
        return {
            "pg_id": call["group"],
            "process_group": (group.name, group.description or "undefined"),
            "collective_seq_id": counter["collective_seq_id"],
            "p2p_seq_id": counter["p2p_seq_id"] * (counter["p2p_seq_id"] > self._p2p_from),
            "op_id": counter["op_id"],
            "profiling_name": _profiling_name(group, signature, call["rank"]),
            "is_p2p": is_p2p,
            "time_created_ns": call["issued_ns"],
            "timeout_ms": int(min(group.timeout_s, 1e9) * 1000),
            "frames": self._frames[call["stack"]],
            **_arguments(signature),
            **_state(call),
        }


def _profiling_name(group: Group, signature: Signature, rank: int) -> str:
    """Other backends are written as NCCL: torchfrtrace refuses their names, or expects another form."""
    name = (
        f"{group.backend if group.backend in NCCL_LIKE else 'nccl'}:{_NAMES.get(signature.op, signature.op)}"
    )
    if signature.op not in ("send", "recv"):
        return name
    own, peer = (group.ranks.index(each) if each in group.ranks else NONE for each in (rank, signature.peer))
    return f"{name} {own}{'->' if signature.op == 'send' else '<-'}{peer}"


def _arguments(signature: Signature) -> dict[str, Any]:
    inputs = signature.input_shapes, signature.input_dtypes
    outputs = signature.output_shapes, signature.output_dtypes
    if signature.op in ("send", "recv"):
        inputs = outputs = max(inputs, outputs)
    elif signature.op.endswith("barrier"):
        inputs = outputs = ((1,),), ("float32",)
    elif signature.op in ("all_gather", "reduce_scatter"):
        inputs = _stacked(*inputs)
        outputs = _stacked(*outputs)
    return {
        f"{side}_{part}": values
        for side, (shapes, dtypes) in {"input": inputs, "output": outputs}.items()
        for part, values in (
            ("sizes", list(map(list, shapes))),
            ("dtypes", [_DTYPES.get(it, it) for it in dtypes]),
        )
    }


def _stacked(shapes: tuple[Shape, ...], dtypes: tuple[str, ...]) -> tuple[tuple[Shape, ...], tuple[str, ...]]:
    """PyTorch records a list of equal tensors as one."""
    return (
        (((len(shapes), *shapes[0]),), dtypes[:1])
        if len(shapes) > 1 == len(set(shapes))
        else (shapes, dtypes)
    )


def _state(call: dict[str, int] | None) -> dict[str, Any]:
    state = _STATES.get(OpState(call["state"]), "started") if call else "scheduled"
    fields: dict[str, Any] = {
        "state": state,
        "retired": state == "completed",
        "time_discovered_started_ns": (call and call["started_ns"]) or None,
        "time_discovered_completed_ns": (call and state == "completed" and call["ended_ns"]) or None,
    }
    return fields | ({"duration_ms": call["gpu_ns"] / 1e6} if call and call["gpu_ns"] else {})


def _status(entries: list[dict[str, Any]]) -> dict[str, dict[str, int]]:
    status: dict[str, dict[str, int]] = {}
    reached = {
        "enqueued": ("scheduled", "started", "completed"),
        "started": ("started", "completed"),
        "completed": ("completed",),
    }
    for entry in entries:
        counts = status.setdefault(str(entry["pg_id"]), {f"last_{stage}_collective": -1 for stage in reached})
        for stage, states in reached.items():
            if entry["state"] in states:
                counts[f"last_{stage}_collective"] = entry[
                    "p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"
                ]
    return status
