"""A recording as a trace in the JSON format that ui.perfetto.dev opens."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator

from nbflight.diagnosis.verdict import diagnose
from nbflight.formats.atomic import replacing
from nbflight.formats.progress import Progress, no_progress, pieces
from nbflight.protocol.states import OpState
from nbflight.recording.labels import group_label, place_with_source
from nbflight.recording.measures import assign_tracks, extents, measure
from nbflight.recording.model import NONE, Change, Recording, Signature, Stack
from nbflight.recording.rewind import time_span
from nbflight.recording.user_code import user_frame

Event = dict[str, object]
# Each rank is a process. Perfetto shows its number beside its name, where it must not read as a rank.
_JOB = 999_999
_FIRST_RANK = 1_000_000


def write(recording: Recording, path: str | os.PathLike[str], progress: Progress = no_progress) -> None:
    with replacing(path) as file:
        file.write(b'{"displayTimeUnit": "ms", "traceEvents": [\n')
        batches = filter(None, _Trace(recording).batches(progress))
        for index, events in enumerate(batches):
            file.write(b",\n" * bool(index) + json.dumps(events)[1:-1].encode())
        file.write(b"\n]}\n")


class _Trace:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.first_ns, self.last_ns = time_span(recording)
        self.tracks: dict[tuple[int, str], int] = {}

    def batches(self, progress: Progress) -> Iterator[list[Event]]:
        yield [*self._findings(), *self._marks(), *self._states()]
        yield from self._operations(progress)
        yield list(self._names())

    def _slice(self, rank: int, track: str, name: str, begin: int, end: int, args: Event) -> Event:
        """Slices of one track must not overlap, or Perfetto leaves them out."""
        process = _JOB if rank == NONE else _FIRST_RANK + rank
        # Numbers of threads are unique in the whole trace, and clear of those of its processes.
        unused = _FIRST_RANK + self.recording.world_size + len(self.tracks)
        thread = self.tracks.setdefault((process, track), unused)
        begin = max(begin, self.first_ns)
        extent = {"ph": "X", "dur": (end - begin) / 1000} if end > begin else {"ph": "i", "s": "t"}
        time = (begin - self.first_ns) / 1000
        return {"name": name, "pid": process, "tid": thread, "ts": time, **extent, "args": args}

    def _findings(self) -> Iterator[Event]:
        for number, finding in enumerate(diagnose(self.recording).findings, 1):
            args: Event = {"kind": finding.kind, "culprits": finding.culprits, "advice": finding.advice}
            yield self._slice(
                NONE, f"finding {number}", finding.summary, finding.since_ns, self.last_ns, args
            )

    def _marks(self) -> Iterator[Event]:
        for mark in self.recording.marks:
            name = f"{mark.kind} {mark.number}" if mark.number else mark.kind
            yield self._slice(mark.rank, "marks", name, mark.time_ns, 0, {"text": mark.text})

    def _states(self) -> Iterator[Event]:
        history: dict[int, list[Change]] = {}
        for change in self.recording.changes:
            history.setdefault(change.rank, []).append(change)
        for rank, changes in history.items():
            ends = [*(change.time_ns for change in changes[1:]), self.last_ns]
            for change, end in zip(changes, ends, strict=True):
                args = _known(detail=change.detail, cell=change.cell) | _place(change.stack)
                yield self._slice(rank, "state", change.state.value, change.time_ns, end, args)

    def _operations(self, progress: Progress) -> Iterator[list[Event]]:
        recording = self.recording
        operations = self.recording.operations
        begin, end = extents(recording, self.last_ns)
        groups = [group_label(group) for group in recording.groups]
        calls = [_call(signature) for signature in recording.signatures]
        places = [*map(_place, recording.stacks), {}]  # The last is what an index of NONE picks.
        rows = operations[["rank", "group", "seq", "signature", "stack", "state"]]
        columns = (rows, assign_tracks(operations["rank"], begin, end), begin, end, measure(recording).wait_s)
        states = [state.name.lower() for state in OpState]

        def event(row: tuple[int, ...], track: int, start: int, stop: int, wait_s: float) -> Event:
            rank, group, seq, call, stack, state = row
            args = {
                "group": groups[group],
                "seq": seq,
                "state": states[state],
                **calls[call],
                **places[stack],
            }
            if math.isfinite(wait_s):
                args["waited_for_peers_ms"] = round(wait_s * 1000, 3)
            return self._slice(
                rank, f"operations {track + 1}", recording.signatures[call].op, start, stop, args
            )

        for piece in pieces(0, len(rows), len(rows), progress):
            yield list(map(event, *(column[piece].tolist() for column in columns)))

    def _names(self) -> Iterator[Event]:
        labels = {_JOB: "job"}
        for rank in self.recording.ranks:
            labels[_FIRST_RANK + rank.rank] = f"rank {rank.rank}" + (f" on {rank.host}" if rank.host else "")
        for process, name in labels.items():
            yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": name}}
            yield {"ph": "M", "name": "process_sort_index", "pid": process, "args": {"sort_index": process}}
        for (process, name), thread in self.tracks.items():
            yield {"ph": "M", "name": "thread_name", "pid": process, "tid": thread, "args": {"name": name}}


def _call(signature: Signature) -> Event:
    sides = {
        "inputs": (signature.input_shapes, signature.input_dtypes),
        "outputs": (signature.output_shapes, signature.output_dtypes),
    }
    tensors = {
        side: " ".join([*sorted(set(dtypes)), *(str(list(shape)) for shape in shapes)])
        for side, (shapes, dtypes) in sides.items()
    }
    ranks = {
        name: rank for name, rank in (("root", signature.root), ("peer", signature.peer)) if rank != NONE
    }
    return _known(**tensors, reduce_op=signature.reduce_op, tag=signature.tag) | ranks


def _place(stack: Stack) -> Event:
    frame = user_frame(stack)
    return {"at": place_with_source(frame)} if frame else {}


def _known(**values: object) -> Event:
    return {name: value for name, value in values.items() if value}
