"""From real ring files to recordings."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbflight.errors import FlightError
from nbflight.protocol.messages import blank_about
from nbflight.protocol.states import OpFlag, OpState
from nbflight.recording.collector import tables
from nbflight.recording.collector.black_box import read_rings
from nbflight.recording.collector.collector import Collector
from nbflight.recording.collector.events import MAX_MARKS_OF_A_KIND
from nbflight.recording.collector.rank_process import GONE, Health
from nbflight.recording.model import NONE, Job
from nbflight.recording.ring import layout
from nbflight.recording.ring.reader import RingReader
from nbflight.recording.ring.writer import RingWriter

SECOND = 1_000_000_000


class Writer:
    """Writes operations whose shape is their seq, so that a row with another's definitions shows.

    They are all on one group, whose timeout keeps changing and whose description differs by rank.
    """

    def __init__(self, folder, rank, world_size=2, capacity=64, pid=1, attempt=0):
        self.about = blank_about(rank, world_size) | {"pid": pid, "started": pid, "attempt": attempt}
        self.ring = RingWriter(folder / f"rank-{rank}-{pid}.ring", capacity, self.about)
        self.key, self.reader, self.seq = self.ring.path.name, RingReader(self.ring.path), 0

    def issue(self, op="all_reduce", state=OpState.COMPLETED, **fields):
        self.seq += 1
        variant = {"timeout_s": 1000 + self.seq // 3, "description": f"of rank {self.about['rank']}"}
        group = self.ring.log(
            {"type": "group", "fields": {"name": "0", "ranks": [0, 1], "backend": "gloo", **variant}}
        )
        call = self.ring.log(
            {"type": "signature", "fields": {"op": op, "input_shapes": [[self.seq]], **fields}}
        )
        stack = self.ring.log({"type": "stack", "frames": [["a.py", self.seq, "f", ""]]})
        id_ = self.ring.append(group, call, stack, self.seq, NONE, SECOND + self.seq, 0)
        self.ring.update(id_, state, 0, 0)
        return id_

    def feed(self, collector, offset_ns=0):
        if self.key not in collector.processes:
            collector.add_ring(self.key, self.about)
        collector.processes[self.key].offset_ns = offset_ns
        collector.add([(self.key, self.reader.poll())])


def assert_consistent(recording):
    rows = recording.operations
    assert rows[["rank", "id"]].tolist() == sorted(set(rows[["rank", "id"]].tolist()))
    assert len(recording.groups) <= 1
    assert not rows["group"].any()
    for row in rows:
        assert recording.signatures[row["signature"]].input_shapes == ((row["seq"],),)
        assert recording.stacks[row["stack"]][0].line == row["seq"]


STEPS = st.tuples(
    st.integers(0, 1), st.sampled_from(["burst", "open", "close", "poll", "again"]), st.integers(1, 90)
)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(STEPS, max_size=25))
def test_any_order_of_writes_and_polls_gives_the_truth(tmp_path_factory, steps):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tables, "_SLACK", 4)
        patch.setattr(layout, "LOG_BYTES", 1 << 15)
        folder = tmp_path_factory.mktemp("rings")
        writers, collector, open_ids = (
            [Writer(folder, 0), Writer(folder, 1)],
            Collector(Job(), 2, 16),
            [[], []],
        )
        for rank, step, count in [*steps, (0, "poll", 0), (1, "poll", 0)]:
            writer = writers[rank]
            if step == "burst":
                [writer.issue() for _ in range(count)]
            elif step == "open":
                open_ids[rank].append(writer.issue(state=OpState.STARTED))
            elif step == "close" and open_ids[rank]:
                writer.ring.update(open_ids[rank].pop(0), OpState.COMPLETED, 0, 0)
            else:
                writer.reader = RingReader(writer.ring.path) if step == "again" else writer.reader
                writer.feed(collector)

    for recording in (collector.recording(1), collector.recording(1, tail=3)):
        assert_consistent(recording)
        for rank, writer in enumerate(writers):
            rows = recording.operations[recording.operations["rank"] == rank]
            in_ring = [id_ for id_ in open_ids[rank] if id_ >= writer.ring.head - 64]
            assert rows["id"][rows["state"] == OpState.STARTED].tolist() == in_ring
            assert rows["seq"][-3:].tolist() == list(range(1, writer.seq + 1))[-3:]
            assert recording.progress["issued"][recording.progress["rank"] == rank].sum() == writer.seq


def test_tables_stay_bounded_when_every_shape_stack_and_tag_differs(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_SLACK", 64)
    monkeypatch.setattr(layout, "LOG_BYTES", 1 << 15)
    writer, collector = Writer(tmp_path, 0), Collector(Job(), 2, 64)
    for tag in range(5000):
        writer.issue("send", peer=1, tag=tag)
        if tag % 50 == 49:
            writer.feed(collector)
    recording = collector.recording(1)
    assert_consistent(recording)
    assert (len(recording.operations), recording.ranks[0].lost) == (64, 0)
    assert max(map(len, (recording.signatures, recording.stacks, recording.progress))) < 400
    assert recording.progress[-1].tolist() == (0, 0, 0, 1, 4999, 5000, 5000)


def test_an_overrun_is_a_gap_and_no_fault(tmp_path):
    writers, collector = [Writer(tmp_path, rank) for rank in range(2)], Collector(Job(), 2, 64)
    for _ in range(200):
        [writer.issue() for writer in writers]
        writers[0].feed(collector)
    writers[1].feed(collector)
    recording = collector.recording(100 * SECOND)
    assert [(mark.kind, mark.rank, mark.number) for mark in recording.marks] == [("gap", 1, 136)]
    assert recording.diagnose().status == "healthy"


def test_a_group_has_the_timeout_of_its_open_operation_or_else_its_newest(tmp_path):
    writer, collector = Writer(tmp_path, 0), Collector(Job(), 2, 64)
    first = writer.issue(state=OpState.STARTED)
    [writer.issue() for _ in range(8)]
    writer.feed(collector)
    assert collector.recording(1).groups[0].timeout_s == 1000
    writer.ring.update(first, OpState.COMPLETED, 0, 0)
    writer.feed(collector)
    assert collector.recording(1).groups[0].timeout_s == 1003


def test_a_rejected_operation_does_not_count_as_issued(tmp_path):
    writer, collector = Writer(tmp_path, 0), Collector(Job(), 2, 64)
    writer.issue()
    id_ = writer.issue(state=OpState.SCHEDULED)
    writer.feed(collector)
    writer.ring.update(id_, OpState.FAILED, OpFlag.REJECTED, 0)
    writer.feed(collector)
    assert collector.recording(1).progress["issued"].tolist() == [1]


def test_a_restarted_rank_goes_on_with_rising_ids_and_cells_are_folded(tmp_path):
    first, peer, second = Writer(tmp_path, 0), Writer(tmp_path, 1), Writer(tmp_path, 0, pid=2)
    collector = Collector(Job(), 2, 64)
    for time_ns, writer in enumerate((first, peer, second), 5):
        writer.ring.log({"type": "mark", "time_ns": time_ns, "kind": "cell", "text": "id", "number": 3})
        writer.issue(state=OpState.STARTED)
        writer.feed(collector, offset_ns=100)
    recording = collector.recording(1)
    rows = recording.operations[["rank", "id", "state", "issued_ns", "ended_ns"]].tolist()
    assert rows[:2] == [(0, 0, OpState.LOST, SECOND + 101, 0), (0, 1, OpState.STARTED, SECOND + 101, 0)]
    assert recording.marks == [(105, "cell", "id", 3, NONE)]
    assert recording.ranks[0].pid == 2


def test_a_limit_stands_however_many_others_come_and_end(tmp_path):
    writer, collector = Writer(tmp_path, 0, world_size=1), Collector(Job(), 1, 64)
    clock = itertools.count(1)

    def mark(kind, number):
        writer.ring.log({"type": "mark", "time_ns": next(clock), "kind": kind, "text": "x", "number": number})
        writer.feed(collector)

    mark("unrecorded", 1)
    for number in range(2, MAX_MARKS_OF_A_KIND + 10):
        mark("unrecorded" if number > 2 else "unabortable", number)
        mark("limit_ended", number)
    diagnosis = collector.recording(SECOND).diagnose()
    assert (diagnosis.status, len(diagnosis.notes)) == ("inconclusive", 1)


@pytest.mark.parametrize(
    ("launched", "returncode", "state"),
    [(True, -15, "running"), (True, None, "running"), (True, -9, "dead"), (False, -15, "dead")],
)
def test_a_launchers_teardown_is_no_death(tmp_path, launched, returncode, state):
    collector = Collector(Job(), 2, 64, launched)
    for rank, code in enumerate((-9, returncode)):
        Writer(tmp_path, rank).feed(collector)
        collector.set_health(collector.by_rank[rank], Health(GONE, SECOND + rank, "", code), SECOND)
    assert [(rank.state, rank.ended) for rank in collector.ranks()] == [("dead", True), (state, True)]


def test_left_rings_give_the_latest_attempt_without_torn_records_and_name_the_damaged(tmp_path):
    Writer(tmp_path, 0, pid=1).issue("barrier")
    writers = [Writer(tmp_path, rank, pid=2, attempt=1) for rank in range(2)]
    for writer, beat_s in zip(writers, (9, 2), strict=True):
        [writer.issue() for _ in range(3)]
        writer.ring.words[layout.AT_HEARTBEAT] = beat_s * SECOND
    writers[0].ring.words[layout.RECORDS_OFFSET // 8 + layout.RECORD_WORDS + layout.SEQ] = 77
    (tmp_path / "rank-9-9.ring").write_bytes(np.arange(9).tobytes())

    recording = read_rings(tmp_path)

    assert (recording.job.attempt, recording.operations["seq"].tolist()) == (1, [1, 3, 1, 2, 3])
    assert [rank.state for rank in recording.ranks] == ["running", "dead"]
    assert "rank-9-9.ring could not be read" in recording.job.notes[0]


def test_rings_with_nonsense_get_one_line(tmp_path):
    with pytest.raises(FlightError, match="holds no ring"):
        read_rings(tmp_path)
    Writer(tmp_path, 0).ring.log({"type": "stack", "frames": 5})
    with pytest.raises(FlightError, match="are damaged"):
        read_rings(tmp_path)
