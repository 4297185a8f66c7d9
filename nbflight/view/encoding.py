"""Turns the parts of a recording into the messages that a browser reads."""

from __future__ import annotations

import base64
import zlib
from bisect import bisect_left
from dataclasses import asdict
from typing import cast

import numpy as np

from nbflight.diagnosis.analysis.agreement import terms
from nbflight.diagnosis.findings import CauseJson, Diagnosis, FindingJson, LocationJson, WaitJson
from nbflight.diagnosis.headline import headline
from nbflight.protocol.checks import CHECKS
from nbflight.protocol.states import RankState
from nbflight.recording.labels import group_label, place
from nbflight.recording.model import (
    FREED,
    NOTICE_ENDED,
    Frame,
    Group,
    Mark,
    Recording,
    Signature,
    Stack,
    Table,
)
from nbflight.recording.user_code import is_user_frame
from nbflight.view import gradients, messages
from nbflight.view.catalog import Catalog

MAX_MARKS = 2_000
MAX_INTERVALS = 4_000
_ABNORMAL = {RankState.RAISED, RankState.GIL, RankState.STOPPED, RankState.DEAD, RankState.UNREACHABLE}


def milliseconds(time_ns: int, origin_ns: int) -> float | None:
    return (time_ns - origin_ns) / 1e6 if time_ns else None


def operations(rows: Table, recording: Recording, catalog: Catalog) -> dict[str, str]:
    """The columns of ``messages.COLUMNS``, each in base64."""
    # A group's timeout can change, and its number in the catalog must not.
    groups = [group._replace(timeout_s=0) for group in recording.groups]
    columns = {name: rows[name] for name in ("rank", "id", "seq", "state", "flags")}
    columns["group"] = catalog.renumber(rows["group"], groups, _group)
    columns["signature"] = catalog.renumber(rows["signature"], recording.signatures, _signature)
    columns["stack"] = catalog.renumber(rows["stack"], recording.stacks, _stack)
    columns["gpu"] = rows["gpu_ns"] / 1e6
    for name in ("issued", "started", "ended"):
        times = rows[f"{name}_ns"]
        columns[name] = np.where(times > 0, (times - catalog.origin_ns) / 1e6, np.nan)
    if not recording.evidence.has_exact_times:
        # PyTorch stamps a start when it notices it, which for a stuck operation is during the dump.
        columns["started"][:] = np.nan
    return {name: _base64(columns[name], dtype) for name, dtype in messages.COLUMNS.items()}


def sections(recording: Recording, diagnosis: Diagnosis, origin_ns: int) -> messages.Sections:
    job = recording.job
    return {
        "job": {
            "name": job.name,
            "attempt": job.attempt,
            "has_dump_time": recording.evidence.shows_ages,
            "reason": job.reason,
        },
        "processes": [
            {"host": rank.host, "pid": rank.pid, "library": rank.library, "device": rank.device}
            for rank in recording.ranks
        ],
        "marks": _marks(recording, diagnosis, origin_ns),
        "gradients": gradients.norms(recording, diagnosis, origin_ns),
        "intervals": _abnormal_intervals(recording, origin_ns),
        "states": _states(recording, origin_ns),
        "gpus": _gpus(recording),
        "diagnosis": _diagnosis(recording, diagnosis, origin_ns),
    }


def _marks(recording: Recording, diagnosis: Diagnosis, origin_ns: int) -> list[messages.Mark]:
    marks = [mark for mark in recording.marks[-MAX_MARKS:] if mark.kind not in (NOTICE_ENDED, FREED)]
    marks += [Mark(it.since_ns, it.kind, it.summary) for it in diagnosis.findings if it.kind in CHECKS]
    return [
        messages.Mark(
            time=milliseconds(it.time_ns, origin_ns),
            kind=it.kind,
            text=it.text,
            number=it.number,
            rank=it.rank,
        )
        for it in marks
    ]


def moment(recording: Recording, diagnosis: Diagnosis, origin_ns: int, at: float) -> messages.Moment:
    return {
        "at": at,
        "states": _states(recording, origin_ns),
        "gpus": _gpus(recording),
        "diagnosis": _diagnosis(recording, diagnosis, origin_ns),
    }


def heartbeat_ages(recording: Recording) -> str:
    """The age of each rank's last heartbeat in seconds, or NaN if it has none."""
    beats = np.array([0 if rank.ended else rank.heartbeat_ns for rank in recording.ranks], np.int64)
    return _base64(np.where(beats > 0, (recording.job.taken_ns - beats).clip(0) / 1e9, np.nan), "<f4")


def _base64(column: Table, dtype: str) -> str:
    return base64.b64encode(column.astype(dtype).tobytes()).decode()


def _group(group: Group) -> messages.Group:
    label = group_label(group) + (f", after abort {group.epoch}" if group.epoch else "")
    return {"name": group.name, "label": label, "ranks": list(group.ranks), "backend": group.backend}


def _signature(signature: Signature) -> messages.Signature:
    return {
        "op": signature.op,
        "input_shapes": [list(shape) for shape in signature.input_shapes],
        "output_shapes": [list(shape) for shape in signature.output_shapes],
        "input_dtypes": list(signature.input_dtypes),
        "output_dtypes": list(signature.output_dtypes),
        "reduce_op": signature.reduce_op,
        "root": signature.root,
        "peer": signature.peer,
        "tag": signature.tag,
        "input_splits": list(signature.input_splits),
        "output_splits": list(signature.output_splits),
        "members": list(signature.members),
        "agreement": zlib.crc32(repr(terms(signature)).encode()),
    }


def _stack(stack: Stack) -> list[messages.Frame]:
    return [_frame(frame) for frame in stack]


def _frame(frame: Frame) -> messages.Frame:
    return {
        "file": frame.file,
        "line": frame.line,
        "function": frame.function,
        "source": frame.source,
        "place": place(frame),
        "cell": frame.cell,
        "user": is_user_frame(frame),
    }


def _gpus(recording: Recording) -> list[tuple[int, int, int]]:
    return [(rank.gpu_memory, rank.gpu_memory_total, rank.gpu_use) for rank in recording.ranks]


def _diagnosis(recording: Recording, diagnosis: Diagnosis, origin_ns: int) -> messages.Diagnosis:
    waits = [_wait(recording, cast(WaitJson, asdict(wait)), origin_ns) for wait in diagnosis.waits]
    return verdict(diagnosis, origin_ns) | {"waits": waits}


def verdict(diagnosis: Diagnosis, origin_ns: int = 0) -> messages.Diagnosis:
    """The diagnosis without its waits."""
    return {
        "status": diagnosis.status,
        "headline": headline(diagnosis),
        "notices": diagnosis.notices,
        "findings": [_finding(finding.to_dict(), origin_ns) for finding in diagnosis.findings],
        "waits": [],
        "notes": diagnosis.notes,
    }


def _finding(finding: FindingJson, origin_ns: int) -> messages.Finding:
    frames = [Frame(at["file"], at["line"], at["function"], at["source"]) for at in finding["locations"]]
    cause = finding["cause"]
    lines: list[CauseJson | LocationJson] = [cause, *cause["related"]] if cause else []
    return {
        **finding,
        "since": milliseconds(finding["since_ns"], origin_ns),
        "frames": _stack(tuple(frames)),
        "cause_frames": [_frame(Frame(at["file"], at["line"], at["function"], at["source"])) for at in lines],
    }


def _wait(recording: Recording, wait: WaitJson, origin_ns: int) -> messages.Wait:
    # Groups can share a name, so the label comes from the group of one of the waiting operations.
    rows = recording.operations
    row = bisect_left(rows, tuple(wait["evidence"][0]), key=lambda each: (each["rank"], each["id"]))
    label = group_label(recording.groups[rows["group"][row]]) if row < len(rows) else wait["group"]
    return {**wait, "since": milliseconds(wait["since_ns"], origin_ns), "group_label": label}


def _states(recording: Recording, origin_ns: int) -> messages.States:
    stacks: dict[Stack, int] = {}
    ranks: list[messages.RankInfo] = [
        {
            "state": "paused" if rank.is_paused else rank.state if rank.recorded else "unrecorded",
            "since": milliseconds(rank.since_ns, origin_ns),
            "detail": rank.detail,
            "stack": stacks.setdefault(rank.stack, len(stacks)),
            "native": stacks.setdefault(rank.native_stack, len(stacks)),
            "locals": rank.locals,
        }
        for rank in recording.ranks
    ]
    return {"ranks": ranks, "stacks": [_stack(stack) for stack in stacks]}


def _abnormal_intervals(recording: Recording, origin_ns: int) -> list[messages.StateInterval]:
    intervals: list[messages.StateInterval] = []
    unfinished: dict[int, messages.StateInterval] = {}
    for change in recording.changes:
        time = milliseconds(change.time_ns, origin_ns) or 0
        if change.rank in unfinished:
            unfinished.pop(change.rank)["end"] = time
        if change.state in _ABNORMAL:
            intervals.append({"rank": change.rank, "state": change.state, "start": time, "end": None})
            unfinished[change.rank] = intervals[-1]
    return intervals[-MAX_INTERVALS:]
