"""A recording's parts as the browser reads them. labextension/src/data/wire.ts is the other side.

Nanoseconds since the epoch do not fit a JavaScript number, so times are milliseconds after an origin.
"""

from __future__ import annotations

import base64
import zlib
from typing import Any

import numpy as np

from nbflight.diagnosis.analysis.agreement import terms
from nbflight.diagnosis.findings import Diagnosis, Finding, Wait
from nbflight.protocol.states import RankState
from nbflight.recording.labels import group_label, place
from nbflight.recording.model import Frame, Group, Recording, Signature, Stack, Table
from nbflight.recording.user_code import is_user_frame
from nbflight.view.catalog import Catalog

Json = dict[str, Any]
MAX_MARKS = 2_000
MAX_SPELLS = 4_000
_TROUBLE = {RankState.RAISED, RankState.GIL, RankState.STOPPED, RankState.DEAD, RankState.UNREACHABLE}


def milliseconds(time_ns: int, origin_ns: int) -> float | None:
    return (time_ns - origin_ns) / 1e6 if time_ns else None


def operations(rows: Table, recording: Recording, catalog: Catalog) -> Json:
    """Columns of little-endian numbers in base64. An unknown time is NaN."""
    # A group's timeout can change, and its number in the catalog must not.
    groups = [group._replace(timeout_s=0) for group in recording.groups]
    integers = {
        "rank": rows["rank"],
        "group": catalog.renumber(rows["group"], groups, _group),
        "signature": catalog.renumber(rows["signature"], recording.signatures, _signature),
        "stack": catalog.renumber(rows["stack"], recording.stacks, _stack),
    }
    floats = {"id": rows["id"], "seq": rows["seq"], "gpu": rows["gpu_ns"] / 1e6}
    for name in ("issued", "started", "ended"):
        times = rows[f"{name}_ns"]
        floats[name] = np.where(times > 0, (times - catalog.origin_ns) / 1e6, np.nan)
    if recording.job.source == "pytorch":
        # PyTorch stamps a start when it notices it, which for a stuck operation is during the dump.
        floats["started"][:] = np.nan
    return {
        **{name: _packed(column, "<i4") for name, column in integers.items()},
        **{name: _packed(column, "<f8") for name, column in floats.items()},
        **{name: _packed(rows[name], "u1") for name in ("state", "flags")},
    }


def setting(recording: Recording, origin_ns: int) -> Json:
    """The sections that do not depend on the moment being shown."""
    return {
        "job": {name: getattr(recording.job, name) for name in ("name", "attempt", "source", "reason")},
        "hosts": [[rank.host, rank.pid, rank.library, rank.device] for rank in recording.ranks],
        "marks": [
            {
                "time": milliseconds(time_ns, origin_ns),
                "kind": kind,
                "text": text,
                "number": number,
                "rank": rank,
            }
            for time_ns, kind, text, number, rank in recording.marks[-MAX_MARKS:]
        ],
        "spells": _spells(recording, origin_ns),
    }


def moment(recording: Recording, diagnosis: Diagnosis, origin_ns: int) -> Json:
    """The sections that say how things stand."""
    return {
        "states": _states(recording, origin_ns),
        "gpus": [[rank.gpu_memory, rank.gpu_memory_total, rank.gpu_use] for rank in recording.ranks],
        "diagnosis": {
            "status": diagnosis.status,
            "findings": [_timed(finding, origin_ns) for finding in diagnosis.findings],
            "waits": [_timed(wait, origin_ns) for wait in diagnosis.waits],
            "notes": diagnosis.notes,
        },
    }


def heartbeat_ages(recording: Recording) -> str:
    """In seconds; NaN for a rank that has none."""
    beats = np.array([0 if rank.ended else rank.heartbeat_ns for rank in recording.ranks], np.int64)
    return _packed(np.where(beats > 0, (recording.job.taken_ns - beats).clip(0) / 1e9, np.nan), "<f4")


def _packed(column: Table, dtype: str) -> str:
    return base64.b64encode(column.astype(dtype).tobytes()).decode()


def _group(group: Group) -> Json:
    label = group_label(group) + (f", after abort {group.epoch}" if group.epoch else "")
    return {"name": group.name, "label": label, "ranks": group.ranks, "backend": group.backend}


def _signature(signature: Signature) -> Json:
    return signature._asdict() | {"terms": zlib.crc32(repr(terms(signature)).encode())}


def _stack(stack: Stack) -> list[Json]:
    return [_frame(frame) for frame in stack]


def _frame(frame: Frame) -> Json:
    return frame._asdict() | {"place": place(frame), "cell": frame.cell, "user": is_user_frame(frame)}


def _timed(item: Finding | Wait, origin_ns: int) -> Json:
    fields = vars(item).copy()
    fields["since"] = milliseconds(fields.pop("since_ns"), origin_ns)
    if isinstance(item, Finding):
        fields["locations"] = [
            {"ranks": at.ranks, "frame": _frame(Frame(at.file, at.line, at.function, at.source))}
            for at in item.locations
        ]
    return fields


def _states(recording: Recording, origin_ns: int) -> Json:
    stacks: dict[Stack, int] = {}
    ranks = [
        {
            "state": rank.state.value if rank.recorded else "unrecorded",
            "since": milliseconds(rank.since_ns, origin_ns),
            "detail": rank.detail,
            "stack": stacks.setdefault(rank.stack, len(stacks)),
            "native": stacks.setdefault(rank.native_stack, len(stacks)),
            "locals": rank.locals,
        }
        for rank in recording.ranks
    ]
    return {"ranks": ranks, "stacks": [_stack(stack) for stack in stacks]}


def _spells(recording: Recording, origin_ns: int) -> list[Json]:
    """The stretches of time in which a rank was in trouble."""
    spells: list[Json] = []
    current: dict[int, Json] = {}
    for change in recording.changes:
        time = milliseconds(change.time_ns, origin_ns)
        if change.rank in current:
            current.pop(change.rank)["end"] = time
        if change.state in _TROUBLE:
            current[change.rank] = {
                "rank": change.rank,
                "state": change.state.value,
                "start": time,
                "end": None,
            }
            spells.append(current[change.rank])
    return spells[-MAX_SPELLS:]
