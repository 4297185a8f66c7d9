"""A recording as PyTorch Flight Recorder dumps of format 2.10, one pickle for each rank."""

from __future__ import annotations

import os
import pickle
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import count, groupby, islice
from pathlib import Path
from typing import Any

from nbflight.errors import FlightError
from nbflight.formats.atomic import replacing
from nbflight.formats.progress import Progress, no_progress, pieces
from nbflight.formats.pytorch.names import DTYPES, NCCL_LIKE, OPERATIONS
from nbflight.protocol.states import OpFlag, OpState
from nbflight.recording.model import NONE, SETUP, Group, Recording, Shape, Signature

PREFIX = "nccl_trace_rank_"
# torchfrtrace stops at any name that it does not know.
_NAMES = {ours: theirs for theirs, ours in OPERATIONS.items()} | {
    "all_to_all_single": "all_to_all",
    "monitored_barrier": "all_reduce_barrier",
    "all_gather_coalesced": "all_gather_into_tensor_coalesced",
}
_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()}
_BATCH = 20_000
_STATES: dict[int, str] = {
    OpState.SCHEDULED: "scheduled",
    OpState.COMPLETED: "completed",
    OpState.LOST: "completed",
}


def write(recording: Recording, folder: str | os.PathLike[str], progress: Progress = no_progress) -> None:
    paths = {rank.rank: Path(folder, f"{PREFIX}{rank.rank}") for rank in recording.ranks if rank.recorded}
    strangers = sorted(set(Path(folder).glob(f"{PREFIX}*")) - set(paths.values()))
    if strangers:
        raise FlightError(f"{strangers[0]} would be read as part of this job: give an empty folder")
    writer = _Writer(recording, progress)
    for rank, path in paths.items():
        with replacing(path) as file:
            file.writelines(writer.pickled(rank))


class _Writer:
    def __init__(self, recording: Recording, progress: Progress) -> None:
        self._recording = recording
        self._progress = progress
        self._fixed_fields = lru_cache(maxsize=4096)(self._make_fixed_fields)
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

    def pickled(self, rank: int) -> Iterator[bytes]:
        """One pickle of a dictionary, in pieces, since pickling it at once would hold all its entries."""
        yield pickle.PROTO + b"\2" + pickle.EMPTY_DICT + pickle.MARK + _pickled("entries") + pickle.EMPTY_LIST
        ids = self._recording.operations["id"][self._starts[rank] : self._starts[rank + 1]]
        # Ids that start above 0 tell a reader that the ring has wrapped.
        record_ids = count(int(len(ids) and (ids[0] > 0 or self._recording.ranks[rank].lost > 0)))
        entries = self._entries(rank)
        status: dict[str, dict[str, int]] = {}
        while batch := list(islice(entries, _BATCH)):
            for entry in batch:
                entry["record_id"] = next(record_ids)
            _update_status(status, batch)
            yield _pickled(batch).removeprefix(_pickled([]))  # What is left appends to the open list.
        for key, value in {"version": "2.10", "pg_config": self._config(rank), "pg_status": status}.items():
            yield _pickled(key) + _pickled(value)
        yield pickle.SETITEMS + pickle.STOP

    def _config(self, rank: int) -> dict[str, dict[str, str]]:
        return {
            group.name: {
                "name": group.name,
                "desc": group.description or "undefined",
                "ranks": str(list(group.ranks)),
            }
            for group in self._groups.values()
            if rank in group.ranks
        }

    def _calls(self, rank: int) -> Iterator[dict[str, int]]:
        operations = self._recording.operations
        names = operations.dtype.names or ()
        for piece in pieces(self._starts[rank], self._starts[rank + 1], len(operations), self._progress):
            rows = operations[piece]
            rows = rows[rows["flags"] & OpFlag.REJECTED.value == 0]
            yield from (dict(zip(names, row, strict=True)) for row in rows.tolist())

    def _entries(self, rank: int) -> Iterator[dict[str, Any]]:
        calls = self._calls(rank)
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
        entry = self._fixed_fields(call["rank"], call["group"], call["signature"], call["stack"]) | _state(
            call
        )
        counter["op_id"] += 1
        if not entry["is_p2p"]:
            counter["collective_seq_id"] = call["seq"] or counter["collective_seq_id"] + 1
        entry["collective_seq_id"] = counter["collective_seq_id"]
        entry["p2p_seq_id"] = counter["p2p_seq_id"] * (counter["p2p_seq_id"] > self._p2p_from)
        entry["op_id"] = counter["op_id"]
        entry["time_created_ns"] = call["issued_ns"]
        return entry

    def _make_fixed_fields(self, rank: int, group_index: int, call: int, stack: int) -> dict[str, Any]:
        """The fields that are the same whenever a rank makes this call."""
        group = self._groups[group_index]
        signature = self._recording.signatures[call]
        return {
            "pg_id": group_index,
            "process_group": (group.name, group.description or "undefined"),
            "profiling_name": _profiling_name(group, signature, rank),
            "is_p2p": signature.op in ("send", "recv"),
            "timeout_ms": int(min(group.timeout_s, 1e9) * 1000),
            "frames": self._frames[stack],
            **_arguments(signature),
        }


def _pickled(value: object) -> bytes:
    """The instructions that build the value, without a pickle's header and end."""
    return pickle.dumps(value, protocol=2)[2:-1]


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
    state = _STATES.get(call["state"], "started") if call else "scheduled"
    fields: dict[str, Any] = {
        "state": state,
        "retired": state == "completed",
        "time_discovered_started_ns": (call and call["started_ns"]) or None,
        "time_discovered_completed_ns": (call and state == "completed" and call["ended_ns"]) or None,
    }
    return fields | ({"duration_ms": call["gpu_ns"] / 1e6} if call and call["gpu_ns"] else {})


def _update_status(status: dict[str, dict[str, int]], entries: list[dict[str, Any]]) -> None:
    stages = ("enqueued", "started", "completed")
    reached = {"scheduled": stages[:1], "started": stages[:2], "completed": stages}
    last = {(entry["pg_id"], stage): entry for entry in entries for stage in reached[entry["state"]]}
    for (group, stage), entry in last.items():
        counts = status.setdefault(str(group), {f"last_{each}_collective": -1 for each in stages})
        counts[f"last_{stage}_collective"] = entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"]
