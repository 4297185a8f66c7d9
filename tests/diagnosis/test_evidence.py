"""A diagnosis claims no more than its source can tell, and rests on fields and not on sentences."""

import dataclasses

import pytest

from tests.diagnosis.scene import Scene, verdict


def from_unknown_source(scene):
    recording = scene.recording()
    recording.job.source = "unknown"
    return recording.diagnose()


def test_a_source_that_may_miss_operations_never_shows_health():
    scene = Scene().done(range(4))
    assert (scene.diagnose().status, from_unknown_source(scene).status) == ("healthy", "inconclusive")


def test_a_source_that_may_leave_ranks_out_blames_none_for_that():
    scene = Scene().open([0, 1, 3]).state([2], "unknown", recorded=False)
    assert scene.verdict(None) == [("missing", [2])]
    assert verdict(from_unknown_source(scene)) == []


def test_the_return_code_tells_a_teardown_from_a_crash():
    scene = Scene(2).state([0], "dead", detail="gone", returncode=-15)
    assert scene.state([1], "dead", detail="gone", returncode=-11).verdict() == [("dead", [1])]


def test_a_finding_cannot_be_changed():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Scene().open([0, 1, 3]).finding().proven = True
