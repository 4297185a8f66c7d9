import numpy as np
import pytest

from nbflight.protocol.states import OpState, RankState
from nbflight.recording.model import NONE, Change, Frame, Mark, Signature
from nbflight.recording.rewind import rewind, time_span
from tests.support.synthetic import HUNG_NS, MS, synthetic_recording


def moments(recording, count=25):
    first, last = time_span(recording)
    return [first + (last - first) * step // count for step in range(count)]


def test_the_last_moment_is_the_recording_itself():
    recording = synthetic_recording(4, 40, "missing")
    assert rewind(recording, recording.job.taken_ns) is recording
    assert rewind(recording, recording.job.taken_ns + 1) is recording


def test_nothing_later_is_known_and_progress_agrees_with_the_operations():
    recording = synthetic_recording(5, 60)
    before = recording.operations.copy()
    for moment in moments(recording):
        past = rewind(recording, moment)
        rows = past.operations
        assert past.job.taken_ns == time_span(past)[1] == moment
        assert len(rows) == (before["issued_ns"] <= moment).sum()
        assert (rows["state"] == OpState.COMPLETED).sum() == (before["ended_ns"] <= moment).sum()
        for rank, group, issued, completed in past.progress[
            ["rank", "group", "issued", "completed"]
        ].tolist():
            own = rows[(rows["rank"] == rank) & (rows["group"] == group)]
            assert (issued, completed) == (len(own), (own["state"] == OpState.COMPLETED).sum())
        assert past.diagnose().status != "fault"
    assert np.array_equal(recording.operations, before)


def test_sends_and_receives_are_counted_back_on_their_own_channels():
    recording = synthetic_recording(2, 4)
    rows = recording.operations
    recording.signatures = [Signature("send", peer=1, tag=7), Signature("recv", peer=0, tag=7)]
    rows["signature"], rows["group"], rows["seq"] = rows["rank"], 0, rows["id"] + 1
    recording.progress = np.array([(rank, 0, 0, 1, 7, 4, NONE) for rank in (0, 1)], recording.progress.dtype)
    past = rewind(recording, int(rows["ended_ns"][1]))
    assert past.progress[["issued", "completed"]].tolist() == [(2, NONE)] * 2


@pytest.mark.parametrize("fault", ["missing", "deadlock"])
def test_a_hang_is_suspected_only_from_the_stall_time_on(fault):
    recording = synthetic_recording(4, 40, fault)
    hung_ns = recording.job.taken_ns - HUNG_NS
    early, late = (rewind(recording, hung_ns + seconds * 10**9).diagnose() for seconds in (4, 6))
    assert (early.status, bool(early.waits)) == ("healthy", True)
    assert [(finding.kind, finding.culprits) for finding in late.findings] == [(fault, [2])]


def test_a_rank_has_the_state_that_it_had_then():
    recording = synthetic_recording(2, 40)
    raised_ns, stack = recording.job.taken_ns - 10 * MS, (Frame("train.py", 3, "load"),)
    rank = recording.ranks[1]
    rank.state, rank.since_ns, rank.locals, rank.lost = RankState.RAISED, raised_ns, {"x": "1"}, 5
    recording.changes += [
        Change(raised_ns - 2 * MS, 1, RankState.GIL, stack=stack),
        Change(raised_ns, 1, RankState.RAISED),
    ]
    recording.marks += [Mark(raised_ns, "gap", number=5, rank=1), Mark(raised_ns, "abort", number=1)]
    then, later = rewind(recording, raised_ns - MS), rewind(recording, raised_ns)
    held = then.ranks[1]
    assert (held.state, held.stack, held.locals, held.lost, then.epoch) == (RankState.GIL, stack, {}, 0, 0)
    assert (later.ranks[1].state, later.ranks[1].locals, later.epoch) == (RankState.RAISED, {"x": "1"}, 1)


def test_an_unknown_end_invents_no_wait():
    recording = synthetic_recording(4, 40)
    recording.operations["ended_ns"] = recording.operations["started_ns"] = 0
    recording.job.source, recording.job.taken_ns, recording.job.stall_after_s = "pytorch", 0, 1e-6
    for moment in moments(recording)[1:]:
        diagnosis = rewind(recording, moment).diagnose()
        assert (diagnosis.status, diagnosis.waits) == ("healthy", [])


def test_a_start_that_pytorch_noted_late_is_not_taken_for_a_stalled_gpu():
    recording = synthetic_recording(4, 40, "missing")
    rows, dumped_ns = recording.operations, recording.job.taken_ns
    rows["started_ns"][rows["state"] == OpState.STARTED] = dumped_ns
    recording.job.source, recording.job.taken_ns = "pytorch", 0
    assert OpState.SCHEDULED not in rewind(recording, dumped_ns - MS).operations["state"]
