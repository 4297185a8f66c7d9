"""The dumps of all ranks, joined into one recording."""

from __future__ import annotations

from functools import partial
from pathlib import PurePosixPath

import numpy as np

from nbflight.errors import FlightError
from nbflight.formats import limits
from nbflight.formats.pytorch import ends, parser
from nbflight.formats.pytorch.dump import Dump, Kind, split_name
from nbflight.formats.pytorch.files import DumpSet, Finder, may_be_dump, two_jobs
from nbflight.formats.pytorch.groups import Groups, implied_world_size
from nbflight.formats.pytorch.names import DTYPES, OPERATIONS, OTHER_OPERATIONS
from nbflight.formats.pytorch.workers import Workers
from nbflight.formats.reading import OpenFile, Result
from nbflight.protocol.states import OpFlag, OpState
from nbflight.recording.matching import P2P, places_in_runs
from nbflight.recording.model import NONE, OPERATION, PROGRESS, Frame, Job, Rank, Recording, Signature, Table
from nbflight.text.phrases import duration, rank_list, sentence

_APART_NS = 5 * 10**9
_MAX_NOTES = 8
_NO_DUMP = "left no dump"
_EMPTY_DUMP = "left an empty dump"
_DAMAGED_DUMP = "left a damaged dump"
_RECORDER_OFF = (
    "Every dump is empty: the recorder was off. Run again with TORCH_FR_BUFFER_SIZE=2000 "
    "(TORCH_NCCL_TRACE_BUFFER_SIZE=2000 before torch 2.8)."
)


class DumpReader:
    def __init__(self) -> None:
        self._workers = Workers()
        self._finder = Finder(self._workers)

    def accepts(self, file: OpenFile) -> bool:
        return may_be_dump(file)

    def add(self, file: OpenFile) -> bool:
        self._finder.add(file)
        return file.syntax != "text"

    def finish(self) -> Result:
        found = self._finder.dumps()
        return Result(
            build=partial(assemble, found) if found.usable else None,
            problems=list(found.damaged.values()),
            lacks_ranks=len(found.usable) < found.least_world,
            note_if_unused="PyTorch's own dumps lie beside this recording. Name those files to analyse them.",
        )

    def close(self) -> None:
        self._workers.close()


def assemble(found: DumpSet) -> Recording:
    dumps = dict(sorted(found.usable.items()))
    world_size = _world_size(found)
    limits.check_count(
        "this job", sum(len(d.columns["id"]) for d in dumps.values()), limits.MAX_OPERATIONS, "operations"
    )
    joined = _Joined(dumps, Groups(dumps, world_size))
    ranks = [_rank(rank, found) for rank in range(world_size)]
    name = PurePosixPath(next(iter(dumps.values())).name).parent.name
    recording = Recording(
        Job(name=name, source="pytorch", notes=_notes(found, world_size)),
        ranks,
        joined.groups.table,
        list(joined.signatures),
        [tuple(Frame(*frame) for frame in stack) for stack in joined.stacks],
        joined.operations,
        joined.progress(),
    )
    if any(dump.is_from_hook for dump in dumps.values()):
        ends.settle(recording, {rank for rank, it in dumps.items() if it.has_first_entry and not it.is_empty})
        recording.job.notes += ends.notes(recording)
    return recording


def _world_size(found: DumpSet) -> int:
    dumps = found.usable
    stated = {dump.world_size: dump for dump in dumps.values() if dump.world_size}
    least, last = max(
        ((max(rank + 1, dump.least_world), dump) for rank, dump in dumps.items()), key=lambda pair: pair[0]
    )
    if last.world_size and last.world_size < least:
        raise FlightError(
            f"{last.name} is of a job with {last.world_size} ranks, so it cannot be rank {least - 1}: "
            "name each dump by its global rank, from 0"
        )
    if stated and min(stated) < least:
        larger = f"{last.name} of one with {'' if least in stated else 'at least '}{least}"
        raise two_jobs(f"{stated[min(stated)].name} is of one with {min(stated)} ranks, and {larger}")
    backends = {dump.traits.on_host: dump for dump in dumps.values() if dump.backend}
    if len(backends) > 1:
        raise two_jobs(f"{backends[True].name} is from Gloo, and {backends[False].name} is not")
    if stated:
        return least
    is_gloo = True in backends
    return max(least, max(found.damaged, default=0) + 1, implied_world_size(dumps) if is_gloo else 0)


def _rank(rank: int, found: DumpSet) -> Rank:
    dump = found.usable.get(rank)
    if dump is None:
        return Rank(rank, False, detail=_DAMAGED_DUMP if rank in found.damaged else _NO_DUMP)
    if _records_nothing(dump):
        return Rank(rank, False, detail=_EMPTY_DUMP)
    return Rank(rank, library=f"{dump.backend.upper()} {dump.library}".strip())


def _records_nothing(dump: Dump) -> bool:
    return dump.is_empty and not dump.status


def _notes(found: DumpSet, world_size: int) -> list[str]:
    dumps = found.usable
    notes = [
        f"{text}, so rank {rank} is left out." for rank, text in sorted(found.damaged.items())[:_MAX_NOTES]
    ]
    if all(dump.is_empty for dump in dumps.values()):
        is_counting = any(dump.status for dump in dumps.values())
        return [
            _RECORDER_OFF + " Or only active entries were dumped, and there were none." * is_counting,
            *notes,
        ]
    unrecorded = {
        _NO_DUMP: [rank for rank in range(world_size) if rank not in dumps and rank not in found.damaged],
        _EMPTY_DUMP: [rank for rank, dump in dumps.items() if _records_nothing(dump)],
        _DAMAGED_DUMP: [
            rank for rank in found.damaged if rank < world_size and len(found.damaged) > _MAX_NOTES
        ],
    }
    notes += [sentence(f"{rank_list(ranks)} {what}") for what, ranks in unrecorded.items() if ranks]
    if any(dump.hides_p2p for dump in dumps.values()):
        notes.append(
            "This job uses send and recv, which Gloo's dumps leave out: a rank that waits in one looks idle."
        )
    if any(map(_guesses_batches, dumps.values())):
        notes.append(
            "These dumps hold no stacks to show where a batch ends, so a rank's unfinished sends and "
            "receives are taken for one batch. A deadlock between them cannot be named."
        )
    if any(
        kind.group is None and kind.pg_id and not dump.config
        for dump in dumps.values()
        for kind in dump.kinds
    ):
        notes.append(
            "This old format names no groups, so subgroups are matched only by the order of their making."
        )
    return notes + _far_apart(dumps)


def _guesses_batches(dump: Dump) -> bool:
    columns = dump.columns
    return dump.is_from_hook and bool(np.any((columns["batch"] != NONE) & (columns["stack"] == NONE)))


def _far_apart(dumps: dict[int, Dump]) -> list[str]:
    times = {
        rank: dump.columns["issued_ns"]
        for rank, dump in dumps.items()
        if len(dump.columns["id"]) and dump.has_first_entry
    }
    began = max((int(issued[0]) for issued in times.values()), default=0)
    # A rank may well wait long in its first operation. But it does not finish several without the others.
    busy = [rank for rank in times if np.count_nonzero(dumps[rank].columns["state"] >= parser.COMPLETED) > 1]
    early = {rank: gap for rank in busy if (gap := began - int(times[rank][-1])) > _APART_NS}
    if not early:
        return []
    return [
        f"All that {rank_list(early)} recorded came {duration(min(early.values()))} before another rank's "
        "first operation. Unless clocks differ, two jobs are mixed here."
    ]


class _Joined:
    def __init__(self, dumps: dict[int, Dump], groups: Groups) -> None:
        self._dumps = dumps
        self.groups = groups
        self.signatures: dict[Signature, int] = {}
        self.stacks: dict[tuple[tuple[str, int, str], ...], int] = {}
        self.operations = np.zeros(sum(len(dump.columns["id"]) for dump in dumps.values()), OPERATION)
        self._is_timed = any(map(_shows_starts, dumps.values()))
        self._with_p2p: set[int] = set()
        self._miscounted: set[int] = set()  # Groups whose p2p calls move the counter of collectives.
        self._offsets: dict[int, int] = {}  # By group. The hook's pg_status counts op_id, and not seq.
        self._rows: dict[int, Table] = {}
        start = 0
        for rank, dump in dumps.items():
            rows = self._rows[rank] = self.operations[start : start + len(dump.columns["id"])]
            start += len(rows)
            if len(rows):
                self._fill(rows, rank, dump)
        if self._with_p2p:
            self._renumber()
        self._find_timeouts()

    def _fill(self, rows: Table, rank: int, dump: Dump) -> None:
        columns = dump.columns
        groups = [self.groups.of[rank][kind.pg_id] for kind in dump.kinds]
        for name in ("id", "batch", "issued_ns", "started_ns", "ended_ns", "gpu_ns"):
            rows[name] = columns[name]
        signatures = [
            _signature(kind, self.groups.table[group].ranks, dump.is_from_hook)
            for kind, group in zip(dump.kinds, groups, strict=True)
        ]
        stacks = [self.stacks.setdefault(stack, len(self.stacks)) for stack in dump.stacks]
        rows["rank"] = rank
        rows["group"] = dump.by_kind(groups)
        rows["seq"] = columns["seq"].clip(0, 2**61)
        rows["signature"] = dump.by_kind(
            [self.signatures.setdefault(each, len(self.signatures)) for each in signatures]
        )
        rows["stack"] = np.array([*stacks, NONE])[columns["stack"]]
        # Gloo's entries read scheduled from first to last, but it begins an operation at once.
        waiting = OpState.STARTED if dump.traits.on_host else OpState.SCHEDULED
        retired = OpState.LOST if dump.is_from_hook else OpState.COMPLETED
        rows["state"] = np.array([waiting, OpState.STARTED, OpState.COMPLETED, retired])[columns["state"]]
        has_ended = bool(np.any(columns["state"] >= parser.COMPLETED))
        rows["flags"] = OpFlag.TIMED if _shows_starts(dump) or (self._is_timed and not has_ended) else 0
        is_p2p = dump.by_kind([kind.is_p2p for kind in dump.kinds])
        if dump.is_from_hook:
            offsets = rows["seq"] - columns["op_id"].clip(0, 2**61)
            self._offsets.update(zip(rows["group"].tolist(), offsets.tolist(), strict=True))
        self._with_p2p.update(rows["group"][is_p2p | (columns["p2p_seq"] > 0)].tolist())
        for group in set(rows["group"][is_p2p].tolist()):
            own = rows["group"] == group
            steps = np.diff(rows["seq"][own], prepend=0 if dump.has_first_entry else 2**61)
            follows_on = np.diff(rows["id"][own], prepend=0) <= 2  # A batch's closing entry leaves a gap.
            if np.any((steps > 0) & is_p2p[own] & (dump.has_first_entry or follows_on & has_ended)):
                self._miscounted.add(group)

    def _renumber(self) -> None:
        """Numbers sends and receives for each pair of ranks, since a dump counts a group's together."""
        signatures = list(self.signatures)
        pairs: dict[tuple[str, int], int] = {("", NONE): 0}
        pair_of = np.array(
            [
                pairs.setdefault((it.op, it.peer), len(pairs)) if it.op in ("send", "recv") else 0
                for it in signatures
            ]
        )
        is_miscounted = np.isin(np.arange(len(self.groups.table)), list(self._miscounted))
        for rank, rows in self._rows.items():
            pair = pair_of[rows["signature"]]
            chosen = np.flatnonzero((pair > 0) | is_miscounted[rows["group"]])
            channels = rows["group"][chosen].astype(np.int64) * len(pairs) + pair[chosen]
            order = np.argsort(channels, kind="stable")
            rows["seq"][chosen[order]] = (
                1 + places_in_runs(channels[order]) if self._dumps[rank].has_first_entry else 0
            )

    def _find_timeouts(self) -> None:
        """Marks Gloo's retired collectives as failed if a member never issued them: they timed out."""
        is_collective = np.array([signature.op not in P2P for signature in self.signatures], bool)
        retired = {
            rank: (self._dumps[rank].columns["state"] == parser.RETIRED) & is_collective[rows["signature"]]
            for rank, rows in self._rows.items()
        }
        if not any(flags.any() for flags in retired.values()):
            return
        lowest = np.full(len(self.groups.table), np.iinfo(np.int64).max)
        for rank, rows in self._rows.items():
            highest = np.zeros(len(lowest), np.int64)
            np.maximum.at(highest, rows["group"], rows["seq"] * is_collective[rows["signature"]])
            dump = self._dumps[rank]
            is_member = highest > 0
            if dump.has_first_entry and not dump.is_empty:
                is_member |= [
                    rank < len(group.ranks) == len(self.groups.world) for group in self.groups.table
                ]
            lowest[is_member] = np.minimum(lowest, highest)[is_member]
        for rank, rows in self._rows.items():
            rows["state"][retired[rank] & (rows["seq"] > lowest[rows["group"]])] = OpState.FAILED

    def progress(self) -> Table:
        """The counters, from pg_status. Groups with send or recv get none, since theirs mislead."""
        rows = []
        for rank, dump in self._dumps.items():
            entered = {} if dump.traits.dumps_hide_failures else self.groups.of[rank]
            for pg_id, group in (self.groups.without_entries(rank, dump) | entered).items():
                if group not in self._with_p2p and pg_id in dump.status:
                    offset = self._offsets.get(group, 0)
                    issued, completed = (
                        min(max(count + offset, 0), 2**61) if count >= 0 else 0
                        for count in dump.status[pg_id]
                    )
                    rows.append((rank, group, NONE, NONE, 0, 0 if pg_id in entered else issued, completed))
        return np.array(rows, PROGRESS)


def _shows_starts(dump: Dump) -> bool:
    columns = dump.columns
    return not dump.is_from_hook and bool(
        columns["gpu_ns"].any() or columns["started_ns"].any() or np.any(columns["state"] == parser.STARTED)
    )


def _signature(kind: Kind, members: tuple[int, ...], is_from_hook: bool) -> Signature:
    name = split_name(kind.name)
    op = OPERATIONS.get(name.op) or OTHER_OPERATIONS.get(name.op, name.op)
    inputs = kind.input_shapes, tuple(DTYPES.get(dtype, dtype) for dtype in kind.input_dtypes)
    outputs = kind.output_shapes, tuple(DTYPES.get(dtype, dtype) for dtype in kind.output_dtypes)
    if op in ("recv", "barrier"):
        inputs, outputs = ((), ()), outputs if outputs[0] else inputs
    if op in ("send", "barrier"):
        outputs = (), ()
    if is_from_hook and kind.is_p2p and not kind.traits.on_stream:
        inputs = outputs = (), ()  # Without their tags, a send could be compared with the wrong recv.
    peer = members[name.peer] if 0 <= name.peer < len(members) else NONE
    return Signature(op, inputs[0], outputs[0], inputs[1], outputs[1], peer=peer)
