"""Turns what is read from the rings of one attempt into recordings."""

from __future__ import annotations

import signal
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nbflight.protocol.states import RankState
from nbflight.recording.collector.events import EventLog
from nbflight.recording.collector.rank_process import GONE, Health, RankProcess, compare_strings
from nbflight.recording.collector.recent import RecentOperations
from nbflight.recording.collector.tables import Groups, Interned, Progress, only_used, to_stack, to_value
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
        self.job, self.world_size, self.launched = job, world_size, launched
        self.sources: dict[str, RankProcess] = {}
        self.by_rank: dict[int, RankProcess] = {}
        self.story = EventLog()
        self.window = RecentOperations(world_size, window)
        self.version = 0  # Rises with every change but a heartbeat.
        self.spans_hosts = False
        self.groups = Groups()
        self.tables: dict[str, Interned[Any]] = {
            "group": self.groups,
            "signature": Interned(),
            "stack": Interned(),
        }
        self._progress = Progress(self.groups)

    def add_ring(self, key: str, about: dict[str, Any], epoch: int = 0) -> None:
        """A ring of a rank that has one already replaces it."""
        rank = int(about["rank"])
        source = RankProcess(about, int(self.window.next_id[rank]), epoch)
        if former := self.by_rank.get(rank):
            self.sources = {name: known for name, known in self.sources.items() if known is not former}
            self.window.abandon(rank, before=source.first_id)
            source.shown = former.shown
            if former.about["pid"] != about["pid"]:
                self.story.forget_process(rank)
        self.sources[key] = self.by_rank[rank] = source
        self.version += 1

    def add(self, updates: Sequence[tuple[str, RingUpdate]]) -> None:
        """Take one poll of each of some rings. Their records are handled together, which is what scales."""
        known = [(self.sources[key], update) for key, update in updates if key in self.sources]
        for source, update in known:
            source.heartbeat_ns = source.local_time(update.heartbeat_ns)
            source.watchdog_ns = source.local_time(update.watchdog_ns)
            if update.entries or update.status or update.about:
                self._add_words(source, update)
        if busy := [(source, update.records) for source, update in known if len(update.records)]:
            self._add_records([source for source, _ in busy], [records for _, records in busy])
        for source, update in known:
            if update.about and update.lost and len(update.records):
                # A new reader of a known ring cannot report the open operations that it has overrun.
                self.window.abandon(source.rank, before=source.first_id + update.records[0, layout.ID])
            if update.entries:
                source.forget_old_definitions()
        if self._progress.crowded or any(table.crowded for table in self.tables.values()):
            self._compact()

    def _add_words(self, source: RankProcess, update: RingUpdate) -> None:
        self.version += 1
        source.about = update.about or source.about
        for position, entry in update.entries:
            if position <= source.log_position:
                continue
            source.log_position, kind = position, entry["type"]
            if kind in _DEFINED:
                source.defined[kind][position] = self.tables[kind].number(to_value(entry))
            else:
                source.switched_off |= entry.get("kind") == "off"
                self.story.add_entry(source, entry)
        if update.status:
            source.set_status(update.status)
            for position, sender, receiver, tag, issued in update.status.get("progress") or ():
                if (group := source.defined["group"].get(position)) is not None:
                    self._progress.advance(source.rank, (group, sender, receiver, tag), issued)

    def _add_records(self, sources: list[RankProcess], tables: list[Table]) -> None:
        self.version += 1
        records = np.concatenate(tables)
        owners = np.repeat(np.arange(len(sources)), [len(table) for table in tables])
        rows = _to_rows(records, owners, sources)
        is_new = rows["id"] >= self.window.next_id[rows["rank"]]
        signatures = self.tables["signature"].values
        if not is_new.all():
            self._progress.add(self.window.update(rows[~is_new]), signatures)
            rows, records, owners = rows[is_new], records[is_new], owners[is_new]
        for name, word in _DEFINED.items():
            rows[name] = _look_up(records[:, word], owners, [source.defined[name] for source in sources])
        # The log can overrun too. An operation whose definitions went with it is part of a gap.
        if not (whole := (rows["group"] != NONE) & (rows["signature"] != NONE)).all():
            rows = rows[whole]
        self._mark_gaps(rows)
        self.window.append(rows)
        self._progress.add(rows, signatures)

    def _mark_gaps(self, rows: Table) -> None:
        expected = self.window.next_id[rows["rank"]]
        follows = np.flatnonzero(rows["rank"][1:] == rows["rank"][:-1])
        expected[follows + 1] = rows["id"][follows] + 1
        for at in np.flatnonzero(rows["id"] > expected).tolist():
            rank, lost = int(rows["rank"][at]), int(rows["id"][at] - expected[at])
            self.by_rank[rank].lost += lost
            self.story.mark(Mark(int(rows["issued_ns"][at]), "gap", "", lost, rank))

    def _compact(self) -> None:
        rows = self.window.tail()
        self._progress.keep(rows, self.tables["signature"].values)
        for name, table in self.tables.items():
            if not table.crowded:
                continue
            defined = [source.defined[name] for source in self.sources.values()]
            used = [rows[name], *(np.fromiter(numbers.values(), np.int32) for numbers in defined)]
            new_numbers = table.keep(
                np.concatenate(used + [self._progress.table()["group"]] * (name == "group"))
            )
            self.window.renumber(name, new_numbers)
            listed = new_numbers.tolist()
            for numbers in defined:
                numbers.update({position: listed[number] for position, number in numbers.items()})
            if name == "group":
                self._progress.renumber(new_numbers)

    def set_health(self, source: RankProcess, health: Health, now_ns: int) -> None:
        if health.condition == GONE and not source.ended_ns:
            source.ended_ns = source.local_time(health.since_ns) or now_ns
            source.torn_down |= self.launched and self._follows_failure(source, health.returncode)
        if health.condition == GONE:
            # Keep how it was stuck, and an exit status that its parent has told.
            told = health if health.returncode is not None else source.health
            health = replace(source.health, returncode=told.returncode, detail=told.detail or health.detail)
        source.health = health
        source.holder_stack = self.story.with_cells(to_stack(health.stack))
        self.note_state(source, now_ns)

    def _follows_failure(self, source: RankProcess, returncode: int | None) -> bool:
        failures = [other.ended_ns for other in self.by_rank.values() if other.failed and other is not source]
        if not failures:
            return False
        delay = source.ended_ns - min(failures)
        return returncode == -signal.SIGTERM or delay > (0 if returncode is None else _TEARDOWN_GRACE_NS)

    def note_state(self, source: RankProcess, now_ns: int) -> None:
        """Put a state that was seen from outside, or its end, among the changes."""
        self.version += 1
        rank = source.to_rank()
        shown = (rank.state, rank.detail, rank.stack) if source.outside_state else None
        if shown != source.shown:
            time_ns = rank.since_ns if shown else now_ns
            self.story.change(Change(time_ns, rank.rank, rank.state, rank.detail, rank.cell, rank.stack))
            source.shown, source.resumed_ns = shown, source.resumed_ns if shown else now_ns

    def mark(self, mark: Mark) -> None:
        self.story.mark(mark)
        self.version += 1

    def recording(self, now_ns: int, tail: int | None = None) -> Recording:
        """A copy of all that is held, or of about the last ``tail`` operations of each rank."""
        rows, progress = self.window.tail(tail), self._progress.table()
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
            self.story.changes(),
            self.story.marks(),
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
        compare_strings(self.by_rank.values(), ranks)
        return ranks


def _to_rows(records: Table, owners: Table, sources: list[RankProcess]) -> Table:
    rows = np.zeros(len(records), OPERATION)
    first_ids = np.array([source.first_id for source in sources])[owners]
    rows["rank"] = np.array([source.rank for source in sources])[owners]
    rows["id"] = records[:, layout.ID] + first_ids
    rows["batch"] = np.where(records[:, layout.BATCH] < 0, NONE, records[:, layout.BATCH] + first_ids)
    rows["seq"], rows["gpu_ns"] = records[:, layout.SEQ], records[:, layout.GPU]
    rows["state"], rows["flags"] = (
        records[:, layout.STATE] & 0xFF,
        records[:, layout.STATE] >> layout.FLAGS_SHIFT,
    )
    offset_ns = np.array([source.offset_ns for source in sources])[owners]
    for name, word in _TIMES.items():
        rows[name] = np.where(records[:, word], records[:, word] + offset_ns, 0)
    return rows


def _look_up(positions: Table, owners: Table, defined: list[dict[int, int]]) -> Table:
    """The table numbers of what the records' rings defined at those log positions, or NONE."""
    mask = (1 << _POSITION_BITS) - 1
    keys, which = np.unique(owners << _POSITION_BITS | positions & mask, return_inverse=True)
    numbers = [defined[key >> _POSITION_BITS].get(key & mask, NONE) for key in keys.tolist()]
    return np.array(numbers, np.int32)[which]
