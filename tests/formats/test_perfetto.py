import json
from collections import Counter
from itertools import pairwise

import pytest

from nbflight.formats import perfetto
from nbflight.recording.model import Job, Rank, Recording
from tests.support.synthetic import synthetic_recording


def events_of(recording, folder):
    perfetto.write(recording, folder / "trace.json")
    return json.loads((folder / "trace.json").read_text(), parse_constant=pytest.fail)["traceEvents"]


def test_every_operation_is_a_slice_of_its_rank_and_none_overlap(tmp_path):
    recording = synthetic_recording(4, 40, "missing")
    events = events_of(recording, tmp_path)
    processes = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    threads = {(event["pid"], event["tid"]) for event in events if event["name"] == "thread_name"}
    operations = [event for event in events if "seq" in event["args"]]
    assert Counter(processes[event["pid"]] for event in operations) == {
        f"rank {rank} on node-000": 39 if rank == 2 else 40 for rank in range(4)
    }
    assert {(event["pid"], event["tid"]) for event in events if event["ph"] != "M"} == threads
    slices = sorted((event["tid"], event["ts"], event["dur"]) for event in events if event["ph"] == "X")
    assert all(a[0] != b[0] or a[1] + a[2] <= b[1] + 1e-4 for a, b in pairwise(slices))


def test_a_hang_lasts_to_the_end_beside_its_finding(tmp_path):
    recording = synthetic_recording(4, 40, "missing")
    events = events_of(recording, tmp_path)
    stuck = [event for event in events if event["args"].get("state") == "started"]
    assert [round(event["dur"] / 1e6) for event in stuck] == [12] * 3
    assert stuck[0]["args"]["at"] == "cell 3, line 16: `dist.all_reduce(total_loss)`"
    assert recording.diagnose().findings[0].summary in {event["name"] for event in events}


def test_a_recording_without_operations_still_names_its_ranks(tmp_path):
    events = events_of(Recording(Job(), [Rank(0, host='"\ud800\n')]), tmp_path)
    assert {"name": 'rank 0 on "\ud800\n'} in [event["args"] for event in events]
