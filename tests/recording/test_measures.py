"""The table's figures, on a recording small enough to work out by hand."""

import math
import subprocess
import sys

import numpy as np
import pytest

from nbflight.protocol.states import OpFlag, OpState
from nbflight.recording.measures import assign_tracks
from nbflight.recording.model import NONE, OPERATION, Frame, Group, Job, Rank, Recording, Signature
from tests.support.synthetic import MS, START_NS, synthetic_recording

FLOATS = ((250_000,),), ("float32",)  # One megabyte.


def call(op, inputs=FLOATS, outputs=FLOATS, **others):
    return Signature(op, inputs[0], outputs[0], inputs[1], outputs[1], **others)


def recording_of(calls, spans):
    """Rank ``n`` makes ``calls[n]`` during ``spans[n]``, in milliseconds. An end of None leaves it open."""
    rows = [
        (rank, 0, 0, 1, rank, 0, NONE, state, 0, START_NS + begin * MS, 0, end and START_NS + end * MS, 0)
        for rank, (begin, stop) in enumerate(spans)
        for state, end in [(OpState.COMPLETED, stop) if stop else (OpState.SCHEDULED, 0)]
    ]
    stack = (Frame("/x/torch/distributed/c10d.py", 1, "f"), Frame("train.py", 41, "step", "sync()"))
    ranks = [Rank(rank) for rank in range(4)]
    return Recording(Job(), ranks, [Group("0", "", (0, 1, 2, 3))], calls, [stack], np.array(rows, OPERATION))


def test_waiting_is_told_from_transfer():
    table = recording_of([call("all_reduce")] * 4, [(0, 12), (4, 12), (10, 12), (0, 12)]).to_pandas()
    assert table.late_s.tolist() == pytest.approx([0, 0.004, 0.010, 0])
    assert table.wait_s.tolist() == pytest.approx([0.010, 0.006, 0, 0.010])
    assert table.loc[0, ["op", "file", "line", "source"]].tolist() == ["all_reduce", "train.py", 41, "sync()"]
    assert table.issued[1].value == START_NS + 4 * MS
    assert table.started.isna().all()


@pytest.mark.parametrize(
    ("signature", "gigabytes_per_s"),
    [
        (call("all_reduce"), 1.5),
        (call("all_gather", outputs=(FLOATS[0] * 4, FLOATS[1] * 4)), 3.0),
        (call("reduce_scatter_tensor", inputs=(((4, 500_000),), ("bfloat16",))), 3.0),
        (call("broadcast"), 1.0),
        (call("reduce", *[(((10**6,),), ("bool",))] * 2), 1.0),
        (Signature("barrier"), math.nan),
        (call("something_new"), math.nan),
        (call("all_reduce", inputs=(FLOATS[0], ())), math.nan),
    ],
)
def test_bus_bandwidth(signature, gigabytes_per_s):
    table = recording_of([signature] * 4, [(0, 6), (5, 6), (2, 6), (3, 6)]).to_pandas()
    assert (table.bus_bytes_per_s / 1e9).tolist() == pytest.approx([gigabytes_per_s] * 4, nan_ok=True)


def test_a_send_meets_its_recv_and_no_other():
    calls = [call(op, peer=peer) for op, peer in (("send", 2), ("send", 3), ("recv", 0), ("recv", 1))]
    table = recording_of(calls, [(0, 5), (1, 9), (4, 5), (7, 9)]).to_pandas()
    assert table.late_s.tolist() == pytest.approx([0, 0, 0.004, 0.006])
    assert (table.bus_bytes_per_s / 1e9).tolist() == pytest.approx([1, 0.5, 1, 0.5])


def test_nothing_is_guessed_of_an_operation_that_some_rank_lacks():
    table = recording_of([call("all_reduce")] * 3, [(0, 5), (1, None), (2, 5)]).to_pandas()
    assert table[["late_s", "wait_s", "bus_bytes_per_s"]].isna().all().all()
    assert table.duration_s.isna().tolist() == [False, True, False]


def test_a_call_that_the_library_rejected_meets_nobody():
    recording = recording_of([call("all_reduce")] * 4, [(1, 5), (2, 5), (3, 5), (4, 5)])
    rejected = recording.operations[:1].copy()
    rejected["state"], rejected["flags"], rejected["issued_ns"] = OpState.FAILED, OpFlag.REJECTED, START_NS
    recording.operations = np.concatenate([rejected, recording.operations])
    late_ms = (recording.to_pandas().late_s * 1000).tolist()
    assert late_ms == pytest.approx([math.nan, 0, 1, 2, 3], nan_ok=True)


def test_an_empty_recording_has_the_same_columns():
    table = Recording(Job(), [Rank(0)]).to_pandas()
    assert table.empty
    assert list(table) == list(synthetic_recording(2, 8).to_pandas())


def test_operations_in_one_lane_never_overlap():
    random = np.random.default_rng(0)
    ranks, begin = random.integers(0, 3, 300), random.integers(0, 1000, 300)
    end = begin + random.integers(1, 40, 300)
    track = assign_tracks(ranks, begin, end)
    overlap = (ranks[:, None] == ranks) & (begin[:, None] < end) & (end[:, None] > begin)
    assert (overlap & (track[:, None] == track)).sum() == len(track)
    assert track.max() + 1 == (overlap & (begin[:, None] >= begin)).sum(axis=1).max()


def test_only_the_table_needs_pandas():
    code = (
        "import sys; sys.modules['pandas'] = None\n"
        "from nbflight import plots\n"
        "from tests.support.synthetic import synthetic_recording\n"
        "recording = synthetic_recording(2, 8)\n"
        "print([len(getattr(plots, name)(recording).to_json()) > 0 for name in plots.__all__])\n"
        "recording.to_pandas()"
    )
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert ended.stdout.count("True") == 5
    assert ended.stderr.endswith("FlightError: to_pandas() needs pandas: pip install pandas\n")
