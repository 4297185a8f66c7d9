"""Turns what is read from the rings of one attempt into recordings."""

from __future__ import annotations

import signal
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nbflight.protocol.messages import About
from nbflight.protocol.states import RankState
from nbflight.recording.collector.events import EventLog
from nbflight.recording.collector.rank_process import GONE, Health, RankProcess, compare_strings
from nbflight.recording.collector.recent import RecentOperations
from nbflight.recording.collector.tables import Groups, Interned, Progress, only_used, to_stack, to_value
from nbflight.recording.collector.values import ValueHistory
from nbflight.recording.model import NONE, OPERATION, SETUP, Change, Job, Mark, Rank, Recording, Table
from nbflight.recording.ring import layout
from nbflight.recording.ring.reader import RingUpdate

_DEFINED = {"group": layout.GROUP, "signature": layout.SIGNATURE, "stack": layout.STACK}
_TIMES = {"issued_ns": layout.ISSUED, "started_ns": layout.STARTED, "ended_ns": layout.ENDED}
_POSITION_BITS = 44
_TEARDOWN_GRACE_NS = 5_000_000_000  # No launcher goes from SIGTERM to SIGKILL sooner.


class Collector:
    """Rings are known by keys of the caller's choice. Reading one again from its start is harmless."""

    def __init__(self, job: Job, world_size: int, window: int, launched: bool = False) -> None:
        """``launched``: a launcher ends the other ranks when one fails."""
        self.job = job
        self.world_size = world_size
        self.launched = launched
        self.processes: dict[str, RankProcess] = {}
        self.by_rank: dict[int, RankProcess] = {}
        self.events = EventLog()
        self.recent = RecentOperations(world_size, window)
        self.values = ValueHistory(world_size)
        self.version = 0  # Rises with every change but a heartbeat.
        self.spans_hosts = False
        self.groups = Groups()
        self.tables: dict[str, Interned[Any]] = {
            "group": self.groups,
            "signature": Interned(),
            "stack": Interned(),
        }
        self._progress = Progress(self.groups)

    def add_ring(self, key: str, about: About, epoch: int = 0) -> None:
        """A ring of a rank that has one already replaces it."""
        rank = about["rank"]
        process = RankProcess(about, int(self.recent.next_id[rank]), epoch)
        if former := self.by_rank.get(rank):
            self.processes = {name: known for name, known in self.processes.items() if known is not former}
            self.recent.abandon(rank, before=process.first_id)
            process.shown = former.shown
            if former.about["pid"] != about["pid"]:
                self.events.forget_process(rank)
        self.processes[key] = self.by_rank[rank] = process
        self.version += 1

    def add(self, updates: Sequence[tuple[str, RingUpdate]]) -> None:
        """Take one poll of each of some rings. Their records are handled together, which is what scales."""
        known = [(self.processes[key], update) for key, update in updates if key in self.processes]
        for process, update in known:
            process.heartbeat_ns = process.local_time(update.heartbeat_ns)
            process.watchdog_ns = process.local_time(update.watchdog_ns)
            process.answer = update.answer or process.answer
            if update.entries or update.status or update.about or update.snapshot or update.values:
                self._add_json(process, update)
        if busy := [(process, update.records) for process, update in known if len(update.records)]:
            self._add_records([process for process, _ in busy], [records for _, records in busy])
        for process, update in known:
            if update.about and update.lost and len(update.records):
                # A new reader of a known ring cannot report the open operations that it has overrun.
                self.recent.abandon(process.rank, before=process.first_id + update.records[0, layout.ID])
            if update.entries:
                process.forget_old_definitions()
        if self._progress.crowded or any(table.crowded for table in self.tables.values()):
            self._compact()

    def _add_json(self, process: RankProcess, update: RingUpdate) -> None:
        self.version += 1
        process.about = update.about or process.about
        for position, entry in update.entries:
            if position <= process.log_position:
                continue
            process.log_position = position
            if entry["type"] == "mark" or entry["type"] == "change" or entry["type"] == "cell":
                process.switched_off |= entry["type"] == "mark" and entry["kind"] == "off"
                self.events.add_entry(process, entry)
            elif entry["type"] == "outline":
                self.events.add_outline(entry)
            elif entry["type"] == "parameters":
                self.events.add_parameters(entry)
            else:
                process.defined[entry["type"]][position] = self.tables[entry["type"]].number(to_value(entry))
        if update.snapshot:
            process.set_snapshot(update.snapshot)
        if update.values:
            process.values = self.values.merge(process.values, update.values["rows"], process.offset_ns)
        if update.status:
            process.set_status(update.status)
            for position, sender, receiver, tag, issued in update.status["progress"]:
                if (group := process.defined["group"].get(position)) is not None:
                    self._progress.advance(process.rank, (group, sender, receiver, tag), issued)

    def _add_records(self, processes: list[RankProcess], tables: list[Table]) -> None:
        self.version += 1
        records = np.concatenate(tables)
        owners = np.repeat(np.arange(len(processes)), [len(table) for table in tables])
        rows = _to_rows(records, owners, processes)
        is_new = rows["id"] >= self.recent.next_id[rows["rank"]]
        signatures = self.tables["signature"].values
        if not is_new.all():
            self._progress.add(self.recent.update(rows[~is_new]), signatures)
            rows, records, owners = rows[is_new], records[is_new], owners[is_new]
        for name, word in _DEFINED.items():
            rows[name] = _look_up(records[:, word], owners, [process.defined[name] for process in processes])
        # The log can overrun too. An operation whose definitions went with it is part of a gap.
        if not (defined := (rows["group"] != NONE) & (rows["signature"] != NONE)).all():
            rows = rows[defined]
        self._mark_gaps(rows)
        self.recent.append(rows)
        self._progress.add(rows, signatures)

    def _mark_gaps(self, rows: Table) -> None:
        expected = self.recent.next_id[rows["rank"]]
        follows = np.flatnonzero(rows["rank"][1:] == rows["rank"][:-1])
        expected[follows + 1] = rows["id"][follows] + 1
        for at in np.flatnonzero(rows["id"] > expected).tolist():
            rank, lost = int(rows["rank"][at]), int(rows["id"][at] - expected[at])
            self.by_rank[rank].lost += lost
            self.events.mark(Mark(int(rows["issued_ns"][at]), "gap", "", lost, rank))

    def _compact(self) -> None:
        rows = self.recent.tail()
        self._progress.keep(rows, self.tables["signature"].values)
        for name, table in self.tables.items():
            if not table.crowded:
                continue
            defined = [process.defined[name] for process in self.processes.values()]
            used = [rows[name], *(np.fromiter(numbers.values(), np.int32) for numbers in defined)]
            new_numbers = table.keep(
                np.concatenate(used + [self._progress.table()["group"]] * (name == "group"))
            )
            self.recent.renumber(name, new_numbers)
            listed = new_numbers.tolist()
            for numbers in defined:
                numbers.update({position: listed[number] for position, number in numbers.items()})
            if name == "group":
                self._progress.renumber(new_numbers)

    def set_health(self, process: RankProcess, health: Health, now_ns: int) -> None:
        if health.condition == GONE and not process.ended_ns:
            process.ended_ns = process.local_time(health.since_ns) or now_ns
            process.torn_down |= self.launched and self._follows_failure(process, health.returncode)
        if health.condition == GONE:
            # Keep how it was stuck, and an exit status that its parent has told.
            end = health if health.returncode is not None else process.health
            health = replace(process.health, returncode=end.returncode, detail=end.detail or health.detail)
        process.health = health
        process.holder_stack = self.events.with_cells(to_stack(health.stack))
        self.note_state(process, now_ns)

    def _follows_failure(self, process: RankProcess, returncode: int | None) -> bool:
        failures = [
            other.ended_ns for other in self.by_rank.values() if other.failed and other is not process
        ]
        if not failures:
            return False
        delay = process.ended_ns - min(failures)
        return returncode == -signal.SIGTERM or delay > (0 if returncode is None else _TEARDOWN_GRACE_NS)

    def note_state(self, process: RankProcess, now_ns: int) -> None:
        """Put a state that was seen from outside, or its end, among the changes."""
        self.version += 1
        rank = process.to_rank()
        shown = (rank.state, rank.detail, rank.stack) if process.outside_state else None
        if shown != process.shown:
            time_ns = rank.since_ns if shown else now_ns
            self.events.change(
                Change(
                    time_ns,
                    rank.rank,
                    rank.state,
                    rank.detail,
                    rank.cell,
                    rank.stack,
                    rank.error_type,
                    rank.returncode,
                )
            )
            process.shown = shown
            if not shown:
                process.resumed_ns = now_ns

    def mark(self, mark: Mark) -> None:
        self.events.mark(mark)
        self.version += 1

    def recording(self, now_ns: int, tail: int | None = None) -> Recording:
        """A copy of all that is held, or of about the last ``tail`` operations of each rank."""
        rows = self.recent.tail(tail)
        progress = self._progress.table()
        groups, new_numbers = self.groups.merged(rows)
        for table in (rows, progress):
            table["group"] = new_numbers[table["group"]]
        values = {name: list(self.tables[name].values) for name in ("signature", "stack")}
        for name in values if tail else ():
            values[name], new_numbers = only_used(values[name], rows[name])
            rows[name] = new_numbers[rows[name]]
        return Recording(
            replace(self.job, taken_ns=now_ns, notes=list(self.job.notes)),
            self.ranks(),
            groups,
            values["signature"],
            values["stack"],
            rows,
            progress,
            self.events.changes(),
            self.events.marks(),
            dict(self.events.outlines),
            dict(self.events.parameters),
        )

    def ranks(self) -> list[Rank]:
        # Once the world stands, a rank with no ring exists, out of sight: it must not seem to be missing.
        groups = self.groups.values
        unseen = self.spans_hosts or (self.launched and any(group.backend != SETUP for group in groups))
        state, detail = (RankState.UNREACHABLE, "never heard from") if unseen else (RankState.UNKNOWN, "")
        ranks = [
            self.by_rank[rank].to_rank()
            if rank in self.by_rank
            else Rank(rank, False, state=state, detail=detail)
            for rank in range(self.world_size)
        ]
        for process in self.by_rank.values():
            rank = ranks[process.rank]
            rank.trail_until = process.snapshot_id if process.branches is not None else NONE
            if process.snapshot_id < self.recent.next_id[rank.rank]:  # It has moved on since.
                rank.scopes = rank.worker_stack = ()
        compare_strings(self.by_rank.values(), ranks)
        return ranks


def _to_rows(records: Table, owners: Table, processes: list[RankProcess]) -> Table:
    rows = np.zeros(len(records), OPERATION)
    first_ids = np.array([process.first_id for process in processes])[owners]
    rows["rank"] = np.array([process.rank for process in processes])[owners]
    rows["id"] = records[:, layout.ID] + first_ids
    rows["batch"] = np.where(records[:, layout.BATCH] < 0, NONE, records[:, layout.BATCH] + first_ids)
    rows["seq"] = records[:, layout.SEQ]
    rows["gpu_ns"] = records[:, layout.GPU]
    rows["state"] = records[:, layout.STATE] & 0xFF
    rows["flags"] = records[:, layout.STATE] >> layout.FLAGS_SHIFT
    offset_ns = np.array([process.offset_ns for process in processes])[owners]
    for name, word in _TIMES.items():
        rows[name] = np.where(records[:, word], records[:, word] + offset_ns, 0)
    return rows


def _look_up(positions: Table, owners: Table, defined: list[dict[int, int]]) -> Table:
    """The table numbers of what the records' rings defined at those log positions, or NONE."""
    mask = (1 << _POSITION_BITS) - 1
    keys, which = np.unique(owners << _POSITION_BITS | positions & mask, return_inverse=True)
    numbers = [defined[key >> _POSITION_BITS].get(key & mask, NONE) for key in keys.tolist()]
    return np.array(numbers, np.int32)[which]
