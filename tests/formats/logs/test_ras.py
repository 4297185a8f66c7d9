"""Saved output of ncclras."""

import json

import pytest

import nbflight
from tests.formats.logs.writing import blamed, diagnose

HEAD = """NCCL version 2.28.9 compiled with CUDA 12.8

Job summary
===========

  Nodes  Processes         GPUs  Processes     GPUs
(total)   per node  per process    (total)  (total)
      2          4            1          8        8

Communicators... (0.01s)
=============

Group     Comms     Nodes     Ranks     Ranks     Ranks    Status  Errors
    #  in group  per comm  per node  per comm  in group
    0         1         2         4         8         8   RUNNING  MISMATCH
    1         2         1         4         4         8   RUNNING  MISMATCH
""".splitlines()
PROCESS = "GPU 1 managed by process 4105 on node 10.0.0.2"


def report(group, *details):
    return [*HEAD, f"#{group}-0 (27a079b828ff1a75) MISMATCH", *(f"  {line}" for line in details)]


def counts(kind, most, rank, own):
    return (
        f"Communicator ranks have different {kind} operation counts",
        most,
        f"Rank {rank} has {own} -- {PROCESS}",
    )


@pytest.mark.parametrize(
    ("details", "expected"),
    [
        (
            counts("AllReduce", "7 ranks have launched up to operation 66", 5, "launched up to operation 65"),
            "missing",
        ),
        (
            counts("collective", "7 ranks have launched up to operation 1", 5, "not launched any operations"),
            "missing",
        ),
        (
            counts("AllReduce", "7 ranks have launched up to operation 66", 5, "launched up to operation 65")
            + counts("Broadcast", "7 ranks have launched up to operation 2", 5, "launched up to operation 3"),
            "mismatch",
        ),
        (("Missing communicator data from 1 rank", "The missing rank: 5"), "dead"),
    ],
)
def test_text(tmp_path, details, expected):
    diagnosis = diagnose(tmp_path, report(0, *details))
    assert (blamed(diagnosis), diagnosis.world_size) == ([(expected, [5])], 8)


def test_a_rank_of_a_subgroup_is_named_by_its_process(tmp_path):
    details = counts("AllReduce", "3 ranks have launched up to operation 9", 1, "launched up to operation 8")
    diagnosis = diagnose(tmp_path, report(1, *details))
    assert diagnosis.status == "inconclusive"
    assert "Process 4105 on 10.0.0.2 is behind" in diagnosis.notes[0]


def communicator(name, launched, missing=()):
    return {
        "hash": name,
        "size": len(launched) + len(missing),
        "ranks": [
            {"rank": rank, "host": "a", "pid": pid, "collective_counts": {"AllReduce": count, "Broadcast": 1}}
            for rank, (pid, count) in enumerate(launched.items())
        ],
        "missing_ranks": [
            {"rank": len(launched), "host": "a", "pid": pid, "status": {"considered_dead": True}}
            for pid in missing
        ],
    }


def as_json(*communicators):
    return json.dumps({"nccl_version": "2.28.9", "communicators": communicators}, indent=2).splitlines()


def test_json_follows_a_chain_through_a_subgroup(tmp_path):
    world, pair = communicator("0xa", {10: 5, 11: 5, 12: 4, 13: 4}), communicator("0xb", {12: 9, 13: 8})
    assert blamed(diagnose(tmp_path, as_json(world, pair), "ras.json")) == [("missing", [3])]


def test_json_with_the_comma_that_nccl_leaves_out(tmp_path):
    lines = [
        line.replace('"pid": 12,', '"pid": 12') for line in as_json(communicator("0xa", {10: 5, 11: 5}, [12]))
    ]
    assert blamed(diagnose(tmp_path, lines, "ras.json")) == [("dead", [2])]


def test_equal_counts_show_nothing(tmp_path):
    assert (
        diagnose(tmp_path, as_json(communicator("0xa", {10: 5, 11: 5})), "ras.json").status == "inconclusive"
    )


def test_damaged_json_is_refused(tmp_path):
    with pytest.raises(nbflight.FlightError, match="is not ncclras's JSON"):
        diagnose(tmp_path, as_json(communicator("0xa", {10: 5}))[:-4], "ras.json")
