"""Ranks that died, raised or froze, and the failures that only follow from them."""

import pytest

from nbflight.diagnosis.report import describe
from nbflight.protocol.states import OpFlag
from tests.diagnosis.scene import NOW, Scene, killed_by, ns, raising, stack_at, tensor

PEER_GONE = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:4242"
TIMED_OUT = "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 2000ms for recv"


def test_a_raised_rank_is_shown_with_its_exception_and_locals():
    scene = Scene(cell=3).open([0, 1, 3], at=NOW - 0.5)
    scene.state(
        [2], "raised", **raising("KeyError: 'x'"), stack=stack_at(4, cell=3), locals={"batch": "dict of 2"}
    )
    finding = scene.finding()
    assert (finding.kind, finding.proven, finding.waiting) == ("raised", True, [0, 1, 3])
    assert finding.summary.startswith("Rank 2 raised KeyError at cell 3, line 4 ('x'); ranks 0, 1, 3 wait")
    assert "batch = dict of 2" in describe(scene.diagnose())


def test_a_typo_on_all_ranks_is_a_finding_only_if_it_ended_them():
    assert Scene(cell=3).state(range(4), "raised", **raising("NameError: x")).verdict() == []
    assert Scene().state(range(4), "raised", **raising("NameError: x"), ended=True).verdict() == [
        ("raised", [0, 1, 2, 3])
    ]


def test_a_rejected_call_is_no_wait():
    scene = Scene(cell=1).open([0, 1, 3]).failed([2], flags=OpFlag.REJECTED, **tensor(3))
    assert scene.state([2], "raised", **raising("ValueError: bad")).verdict() == [("raised", [2])]


@pytest.mark.parametrize("detail", ["KeyboardInterrupt", "Aborted: by the user"])
def test_an_interrupt_is_no_cause(detail):
    scene = Scene(cell=3).open([0, 1, 3], at=NOW - 1).state([2], "raised", **raising(detail))
    assert scene.verdict() == []
    assert scene.verdict(NOW + 5) == [("missing", [2])]


def test_only_lasting_states_outlive_an_abort():
    scene = Scene().state([0], "raised", at=1, **raising("KeyError"), ended=True).state([1], "dead", at=1)
    assert scene.mark("abort", at=2, number=1).verdict() == [("dead", [1])]


def test_a_death_is_the_cause_of_what_its_peers_raise_and_of_their_teardown():
    scene = Scene().failed([0], at=90, end=90.01).open([1], at=89.9)
    scene.state([2], "dead", at=90, **killed_by("SIGKILL"), ended=True)
    scene.state([0], "raised", at=90.02, **raising(PEER_GONE), ended=True)
    scene.state([1], "dead", at=90.1, **killed_by("SIGTERM"), ended=True)
    scene.state([3], "running", ended=True, heartbeat_ns=ns(90.1))
    finding = scene.finding()
    assert (finding.kind, finding.culprits, finding.waiting) == ("dead", [2], [0, 1])


def test_a_peer_that_raises_before_the_death_is_noticed_is_not_blamed():
    scene = (
        Scene(2).failed([0], at=NOW - 0.05).state([0], "raised", NOW - 0.04, **raising(PEER_GONE), ended=True)
    )
    assert scene.verdict() == []


def test_a_death_in_mid_collective():
    scene = Scene().failed([0, 1, 3], end=91).open([2]).state([2], "dead", at=91, ended=True)
    finding = scene.state([0, 1, 3], "raised", at=91, **raising(PEER_GONE)).finding()
    assert (finding.kind, finding.culprits, finding.waiting) == ("dead", [2], [0, 1, 3])


@pytest.mark.parametrize(("state", "kind"), [("running", "missing"), ("dead", "missing"), ("gil", "gil")])
def test_a_job_that_a_gloo_timeout_ended_names_the_rank_that_was_awaited(state, kind):
    scene = Scene().failed([0, 1], at=90, end=92).open([3], at=90.5)
    scene.state([0, 1], "raised", at=92, **raising(TIMED_OUT), ended=True)
    scene.state([2], state, at=92.2 if state == "dead" else 80, ended=True, **killed_by("SIGTERM"))
    assert scene.state([3], "running", ended=True, heartbeat_ns=ns(92.2)).verdict() == [(kind, [2])]


def test_ranks_that_the_nccl_watchdog_killed_were_only_waiting():
    scene = Scene(backend="nccl")
    scene.open([0, 1, 3], at=10, group=scene.group(scene.all, timeout_s=60))
    scene.state([0, 1, 3], "dead", at=71, **killed_by("SIGABRT"), ended=True)
    finding = scene.state([2], "running", ended=True).finding()
    assert (finding.kind, finding.culprits, finding.proven) == ("missing", [2], True)


def test_a_rank_that_ran_on_after_an_nccl_timeout_until_it_was_killed_was_only_waiting():
    scene = Scene(backend="nccl")
    scene.failed([0, 1, 3], at=10, end=70.5, group=scene.group(scene.all, timeout_s=60))
    scene.state([0, 1, 3], "dead", at=80, **killed_by("SIGABRT"), ended=True)
    assert scene.state([2], "running", ended=True).verdict() == [("missing", [2])]


def test_killing_a_whole_job_keeps_the_hang_that_it_had():
    for began, expected in [(10, [("missing", [2])]), (49.9, [("dead", [0, 1, 2, 3])])]:
        scene = Scene().open([0, 1, 3], at=began)
        assert scene.state(range(4), "dead", at=50, **killed_by("SIGKILL")).verdict() == expected


@pytest.mark.parametrize("state", ["gil", "stopped"])
def test_a_frozen_rank_is_a_finding_once_others_have_waited(state):
    assert Scene().state([2], state).verdict() == []
    scene = Scene().open([2], at=1).done([0, 1, 3]).open([0, 1, 3]).state([2], state, stack=stack_at(77))
    assert scene.verdict(NOW - 9) == []
    finding = scene.finding()
    assert (finding.kind, finding.culprits, finding.locations[0].line) == (state, [2], 77)


def test_a_rank_suspended_in_mid_collective():
    assert Scene().open(range(4)).state([1], "stopped").verdict() == [("stopped", [1])]


def test_a_rank_that_holds_the_gil_while_it_waits_for_another_is_not_the_cause():
    scene = Scene(3, "nccl")
    scene.open([0], group=scene.group([0, 1])).open([1], group=scene.group([1, 2]))
    assert scene.state([1], "gil").verdict() == [("missing", [2])]
