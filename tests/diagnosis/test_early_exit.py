"""A rank whose program ends while one of its operations is still open, as NCCL's queue allows."""

import pytest

from tests.diagnosis.scene import NOW, Scene, killed_by, raising


def left(size=2, op="all_reduce", at=50, status=0, **more):
    scene = Scene(size, "nccl")
    scene.done(scene.all).open([0], op, at=at - 1, **more)
    return scene.state([0], "exited", at=at, ended=True, returncode=status)


def test_the_rank_that_left_is_blamed_and_not_the_one_that_waits():
    finding = left().open([1], at=80).finding()
    assert (finding.kind, finding.culprits, finding.waiting, finding.proven) == ("stalled", [0], [1], False)
    assert finding.summary == (
        "Rank 0 exited before all_reduce #2 at train.py:10 had ended; rank 1 waits in it at train.py:10."
    )
    assert "destroy_process_group" in finding.advice
    assert "failing status" in left(status=1).open([1], at=80).finding().advice
    assert left(op="send", peer=1).open([1], "recv", at=80, peer=0).verdict() == [("stalled", [0])]


def test_it_comes_before_the_failures_that_follow():
    error = raising("DistBackendError: NCCL error: remote process exited or there was a network error")
    assert left().failed([1], at=80, end=81).state([1], "raised", 81, ended=True, **error).verdict() == [
        ("stalled", [0])
    ]
    killed = left().open([1], at=80).state([1], "dead", 81, **killed_by("SIGABRT"))
    assert killed.verdict() == [("stalled", [0]), ("dead", [1])]


def test_a_job_is_not_healthy_before_the_others_come_to_it():
    assert "rank 1 had not called it by then, so it can never complete" in left().finding().summary


@pytest.mark.parametrize(
    "scene",
    [
        left().done([1], at=50.1),
        left(at=NOW - 1),
        left(op="send", peer=1),
        left(op="broadcast", root=0),
        left().open([1], at=49).state([1], "exited", at=50, ended=True, returncode=0),
    ],
    ids=["ended_unseen", "only_just", "send", "root", "all_left"],
)
def test_an_operation_that_may_have_ended_or_that_nobody_needs_is_no_fault(scene):
    assert scene.verdict() == []


def test_an_earlier_cause_keeps_the_blame():
    assert left(3).open([1], at=60).verdict() == [("missing", [2])]
    assert left().open([1], at=20).state([1], "dead", 30, **killed_by("SIGKILL")).verdict() == [("dead", [1])]
