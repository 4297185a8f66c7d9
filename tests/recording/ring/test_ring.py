import multiprocessing
import os
import random
import signal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbflight.protocol.messages import blank_status
from nbflight.protocol.states import OpState
from nbflight.recording.ring import layout
from nbflight.recording.ring.reader import RingReader
from nbflight.recording.ring.writer import RingWriter
from tests.support.waiting import wait_for

STEPS = st.lists(
    st.tuples(st.sampled_from(["issue", "issue", "finish", "read"]), st.integers(0, 20)), max_size=80
)


def append(writer):
    return writer.append(1, 2, 3, writer.head + 1, -1, 1000 + writer.head, 0)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.integers(2, 9), STEPS)
def test_every_operation_is_read_as_it_ended_or_is_known_to_be_lost(tmp_path_factory, capacity, steps):
    path = tmp_path_factory.mktemp("ring") / "a.ring"
    writer, reader = RingWriter(path, capacity, {}), RingReader(path)
    truth, seen, lost = {}, {}, 0
    for step, pick in [*steps, ("read", 0)]:
        if step == "issue":
            truth[append(writer)] = OpState.SCHEDULED
        elif step == "finish" and truth:
            truth[id_ := pick % len(truth)] = OpState.COMPLETED
            writer.complete([(id_, 0, 5, 2)]) if pick % 2 else writer.update(
                id_, OpState.COMPLETED, 0, 5, 7, 2
            )
        elif step == "read":
            update = reader.poll()
            seen |= {row[layout.ID]: row for row in update.records}
            lost += update.lost
    path.unlink()
    assert len(seen) + lost == len(truth)
    for id_, row in seen.items():
        assert (row[layout.SEQ], row[layout.ISSUED]) == (id_ + 1, 1000 + id_)
        is_overrun = id_ < len(truth) - capacity
        assert row[layout.STATE] == truth[id_] or (is_overrun and row[layout.STATE] == OpState.LOST)
        assert row[layout.ENDED] == (7 if row[layout.STATE] == OpState.COMPLETED else 0)


@pytest.mark.parametrize("read_every", [1, 40, 10_000])
def test_a_reader_that_falls_behind_the_log_gets_its_latest_entries_whole(tmp_path, read_every):
    writer, reader = RingWriter(tmp_path / "a.ring", 2, {}), RingReader(tmp_path / "a.ring")
    chance, written, read = random.Random(read_every), {}, {}
    for count in range(1, 600):
        entry = {"n": count, "text": "x" * chance.choice([0, 7, 900, 40_000])}
        written[writer.log(entry)] = entry
        if count % read_every == 0:
            read |= dict(reader.poll().entries)
    read |= dict(reader.poll().entries)
    assert all(written[at] == entry for at, entry in read.items())
    recent = max(written) - layout.LOG_BYTES // 2 if read_every > 600 else 0
    assert {at for at in written if at >= recent} <= set(read)


def test_a_torn_record_is_not_read_as_data(tmp_path):
    writer = RingWriter(tmp_path / "a.ring", 4, {})
    for _ in range(4):
        append(writer)
    writer.records()[1, layout.SEQ] = 99
    update = RingReader(tmp_path / "a.ring").poll()
    assert (list(update.records[:, layout.ID]), update.lost) == ([0, 2, 3], 1)


@pytest.fixture
def pair(tmp_path):
    writer, reader = RingWriter(tmp_path / "a.ring", 4, {}), RingReader(tmp_path / "a.ring")
    reader.poll()
    return writer, reader


def states(update):
    return update.records[:, [layout.ID, layout.STATE, layout.ENDED]].tolist()


@pytest.mark.parametrize("was_read_open", [False, True])
def test_a_word_that_arrives_late_is_neither_believed_nor_lost(pair, was_read_open):
    writer, reader = pair
    for word in range(layout.RECORD_WORDS):
        id_ = append(writer)
        seen = states(reader.poll()) if was_read_open else []
        writer.update(id_, OpState.COMPLETED, 0, 5, 7, 2)
        writer.records()[id_ % 4, word] += 1
        early = reader.poll()
        assert (seen + states(early), early.lost) in (([], 0), ([[id_, OpState.SCHEDULED, 0]], 0))
        writer.records()[id_ % 4, word] -= 1
        late = reader.poll()
        assert (states(late), late.lost) == ([[id_, OpState.COMPLETED, 7]], 0)


def test_the_end_of_the_lap_before_is_not_taken_for_a_new_operations(pair):
    writer, reader = pair
    for _ in range(4):
        writer.update(append(writer), OpState.COMPLETED, 0, 5, 7, 2)
    reader.poll()
    stale = writer.records()[0, layout.STARTED :].copy()
    append(writer)
    writer.records()[0, layout.STARTED :] = stale
    assert states(reader.poll()) == [[4, OpState.SCHEDULED, 0]]


def test_a_damaged_record_holds_up_those_after_it_and_the_status_for_one_poll(pair):
    writer, reader = pair
    for _ in range(3):
        append(writer)
    writer.write_slot(layout.STATUS, {"state": "idle"})
    writer.records()[1, layout.SEQ] = 99
    polls = [
        (each.records[:, layout.ID].tolist(), each.lost, each.status)
        for each in (reader.poll(), reader.poll())
    ]
    assert polls == [([0], 0, None), ([2], 1, blank_status() | {"state": "idle"})]


def test_a_log_entry_that_arrives_late_is_read_by_the_next_poll(pair):
    writer, reader = pair
    positions = [writer.log({"n": number}) for number in range(3)]
    last_byte = writer.log_offset + positions[2] - 1
    writer.memory[last_byte] ^= 1
    assert [entry["n"] for _, entry in reader.poll().entries] == [0]
    writer.memory[last_byte] ^= 1
    assert [entry["n"] for _, entry in reader.poll().entries] == [1, 2]


def test_a_slot_whose_version_arrives_first_does_not_give_an_old_value(pair):
    writer, reader = pair
    for number in range(2):
        writer.write_slot(layout.STATUS, {"n": number})
    assert reader.poll().status == blank_status() | {"n": 1}
    slots = slice(layout.COUNTERS_BYTES, layout.RECORDS_OFFSET)
    before = writer.memory[slots]
    writer.write_slot(layout.STATUS, {"n": 2})
    after, writer.memory[slots] = writer.memory[slots], before
    assert reader.poll().status is None
    writer.memory[slots] = after
    assert reader.poll().status == blank_status() | {"n": 2}


def write_for_ever(path):
    writer = RingWriter(path, 64, {"rank": 0})
    while True:
        append(writer)
        if writer.head % 50 == 0:
            writer.write_slot(layout.STATUS, {"head": writer.head})


def test_a_ring_is_whole_while_it_is_written_and_after_its_writer_is_killed(tmp_path):
    path = tmp_path / "a.ring"
    process = multiprocessing.get_context("fork").Process(target=write_for_ever, args=(path,))
    process.start()
    try:
        wait_for(path.exists)
        reader = RingReader(path)
        wait_for(lambda: reader.poll().status)
        rows = np.concatenate([reader.poll().records for _ in range(2000)])
    finally:
        os.kill(process.pid, signal.SIGKILL)
        process.join()
    assert (rows[:, layout.ISSUED] == rows[:, layout.ID] + 1000).all()
    last = RingReader(path).poll()
    assert last.records[-1, layout.ID] == reader.words[layout.AT_HEAD] - 1
    assert len(last.records) >= 63
    assert reader.words[layout.AT_HEAD] - last.status["head"] <= 50


def test_a_file_that_is_no_ring_is_refused(tmp_path):
    (tmp_path / "a.ring").write_bytes(layout.MAGIC.to_bytes(8, "little") + bytes(100))
    with pytest.raises(ValueError, match="not a complete ring file"):
        RingReader(tmp_path / "a.ring")
