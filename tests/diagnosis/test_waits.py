"""Who waits for whom, and when that becomes a ``missing``, a ``deadlock`` or a ``stalled``."""

import pytest

from nbflight.protocol.states import OpFlag, OpState
from nbflight.recording.model import NONE, SETUP, Frame
from tests.diagnosis.scene import NOW, Scene, stack_at


def skipped(cell=5, at=NOW - 12, **more):
    scene = Scene(cell=cell)
    return scene.done(scene.all).open(scene.but(2), at=at, **more)


def grid(backend="gloo"):
    scene = Scene(backend=backend)
    tp = [scene.group(pair, "tp") for pair in ([0, 1], [2, 3])]
    dp = [scene.group(pair, "dp") for pair in ([0, 2], [1, 3])]
    for group in (*tp, *dp) * 2:
        scene.done(scene.groups[group].ranks, group=group)
    return scene, tp, dp


def test_a_wait_shows_at_once_and_a_suspicion_after_the_stall_time():
    early = skipped(at=NOW - 0.1).diagnose()
    assert (early.status, early.findings) == ("healthy", [])
    assert [(wait.ranks, wait.waits_for, wait.seq) for wait in early.waits] == [([0, 1, 3], [2], 2)]

    finding = skipped().state([2], "running", stack=stack_at(7, cell=5)).finding()
    assert finding.summary == (
        "Rank 2 has not called all_reduce #2 for 12 s and is at cell 5, line 7; "
        "ranks 0, 1, 3 wait for it at cell 5, line 10."
    )
    assert (finding.proven, finding.culprits, finding.waiting) == (False, [2], [0, 1, 3])
    assert [(place.ranks, place.line) for place in finding.locations] == [([0, 1, 3], 10), ([2], 7)]


@pytest.mark.parametrize(
    ("state", "cell", "proven"), [("idle", 5, True), ("exited", 0, True), ("idle", 4, False)]
)
def test_missing_is_proven_only_when_the_culprit_is_past_it(state, cell, proven):
    assert bool(skipped(at=NOW - 0.5).state([2], state, cell=cell).verdict()) == proven
    assert skipped().state([2], state, cell=cell).finding().proven == proven


def test_a_waiter_whose_status_is_a_cell_behind_proves_nothing():
    scene = skipped(at=NOW - 1, stack=stack_at(3, cell=6))
    assert scene.state([2], "idle").verdict() == []


def test_when_few_called_it_the_summary_leads_with_their_line():
    scene = Scene(cell=2).open([0], "barrier")
    assert scene.state([1, 2, 3], "idle").finding().summary == (
        "Only rank 0 called barrier #1 at cell 2, line 10; ranks 1-3 never did and have finished cell 2."
    )


def test_work_left_open_across_cells_is_healthy():
    assert skipped().state(range(4), "idle").diagnose().waits == []


def test_detached_work_is_suspected_only_when_its_rank_has_gone_quiet():
    scene = skipped(flags=OpFlag.DETACHED).state([2], "idle")
    assert not scene.finding().proven
    assert scene.done([0, 1, 3], at=NOW - 1, group=scene.group([0, 1, 3])).verdict() == []


def test_a_chain_has_one_culprit_and_names_the_first_operation_left_out():
    scene, tp, dp = grid()
    scene.done([0, 1], group=tp[0]).open([1], group=dp[1], at=80).open([0], group=dp[0]).open(
        [2], group=tp[1]
    )
    finding = scene.finding()
    assert (finding.culprits, finding.waiting) == ([3], [0, 1, 2])
    assert "all_reduce #3 on tp [2, 3]" in finding.summary


def test_a_rank_that_has_just_been_released_is_not_blamed():
    scene, tp, dp = grid()
    scene.open([0], group=dp[0]).done([2], group=tp[1], at=NOW - 10, end=NOW - 0.1)
    assert scene.done([3], group=tp[1], at=NOW - 0.1).verdict() == []


def test_a_rank_that_is_busy_in_another_group_stays_suspected_while_it_passes_through_operations():
    scene, tp, _ = grid()
    scene.open([0, 1]).done([2, 3], group=tp[1], at=NOW - 1).open([2], group=tp[1], at=NOW - 0.01)
    assert scene.verdict() == [("missing", [2, 3])]


def test_independent_faults_come_earliest_first():
    scene, tp, _ = grid()
    assert scene.open([0], group=tp[0]).open([3], group=tp[1], at=50).verdict() == [
        ("missing", [2]),
        ("missing", [1]),
    ]


def test_a_cpu_that_ran_ahead_has_waited_only_since_its_stream_got_there():
    scene = Scene(2, "nccl").done([0, 1], at=1, end=NOW - 1).queued([0], at=2)
    assert scene.verdict() == []


def test_an_operation_that_only_reads_open_hides_nothing():
    scene = Scene(backend="nccl")
    side = scene.group([0, 1])
    scene.open([0], flags=OpFlag.END_IS_BOUND).done([1, 2, 3]).open([0], group=side)
    assert scene.verdict() == [("missing", [1])]


def test_skipping_a_subgroup_is_told_from_the_other_subgroups():
    scene, tp, _ = grid()
    scene.done([2, 3], group=tp[1]).open([1], group=tp[0]).open([0, 2, 3])
    assert scene.verdict() == [("deadlock", [0])]


def test_a_tie_blames_the_whole_cycle():
    scene = Scene(2).open([0], "recv", peer=1).open([1], "recv", peer=0)
    assert scene.verdict() == [("deadlock", [0, 1])]
    assert scene.verdict(NOW - 9) == []


def test_a_long_cycle_needs_no_recursion():
    scene = Scene(1500)
    for rank in scene.all:
        scene.open([rank], "send", peer=(rank + 1) % 1500)
    assert scene.verdict() == [("deadlock", scene.all)]


def test_an_early_irecv_in_a_dump_is_no_deadlock():
    scene = Scene(3, "nccl").open([0], "recv", peer=1).queued([0], "recv", peer=2).open([1], "recv", peer=0)
    assert scene.verdict(None) == [("missing", [2])]


def test_tags_and_receives_from_any_rank():
    scene = Scene(3).done([0], "recv", peer=NONE).done([1], "send", peer=0).open([0], "recv", peer=1)
    assert scene.verdict() == [("missing", [1])]
    scene = Scene(2).open([0], "recv", peer=1, tag=1).open([1], "send", peer=0, tag=2)
    assert "with tag 2" in scene.finding().summary
    assert Scene(3).open([0], "recv", peer=NONE).state([1], "exited").verdict() == [("missing", [2])]


def test_stalled_names_a_rank_only_when_one_stands_out():
    assert Scene(backend="nccl").open([0, 1, 3]).queued([2]).verdict() == [("stalled", [2])]
    assert Scene(backend="nccl").done([0, 1, 3]).open([2]).verdict() == [("stalled", [2])]
    assert Scene(backend="nccl").open(range(4)).verdict() == [("stalled", [])]
    assert Scene(backend="nccl").done([0], "broadcast").open([1, 2, 3], "broadcast").verdict() == [
        ("stalled", [])
    ]


def test_stalls_that_blame_nobody_are_one_finding():
    scene, tp, _ = grid()
    finding = scene.open([0, 1], group=tp[0]).open([2, 3], group=tp[1]).finding()
    assert (finding.culprits, finding.waiting) == ([], [0, 1, 2, 3])


def test_a_batch_that_is_held_by_a_waiting_neighbour_is_no_stall():
    scene = Scene(backend="nccl")
    for rank in scene.but(2):
        scene.open([rank], "send", peer=(rank + 1) % 4, batch=0).open(
            [rank], "recv", peer=(rank - 1) % 4, batch=0
        )
    assert scene.verdict() == scene.verdict(None) == [("missing", [2])]


def test_a_stall_is_timed_from_the_last_arrival():
    assert Scene().open([0, 1, 3]).open([2], at=NOW - 1).verdict() == []


def test_ranks_that_see_a_long_stall_end_a_moment_later_are_not_blamed():
    assert Scene().done([0, 3], at=1, end=NOW - 0.01).open([1, 2], at=1).verdict() == []


def test_setup_calls_are_operations_too():
    scene = Scene()
    setup = scene.group(scene.all, backend=SETUP)
    scene.done([0, 1], "new_group", group=setup, members=(0, 1))
    assert scene.verdict() == []
    scene.open([2], "new_group", group=setup, members=(0, 1, 2), at=NOW - 1)
    assert scene.verdict() == []
    assert scene.verdict(NOW + 9)[0] == ("mismatch", [2])


@pytest.mark.parametrize("finished", [[], [0, 1, 3]])
def test_ranks_get_a_minute_to_connect(finished):
    scene = Scene()
    call = {"op": "init_process_group", "group": scene.group(scene.all, backend=SETUP), "at": NOW - 10}
    scene.done(finished, **call).open(scene.but(*finished), **call).open(finished, at=NOW - 9)
    assert scene.verdict() == []
    finding = scene.finding(NOW + 60)
    assert (finding.kind, finding.culprits) == ("stalled", [2] if finished else [])
    assert "still connecting" in finding.advice


@pytest.mark.parametrize("issue", [Scene.queued, Scene.open])
def test_nccl_connects_only_in_a_groups_first_operation(issue):
    first = issue(Scene(backend="nccl"), range(4))
    in_call = (
        Frame("/lib/python3.12/site-packages/torch/distributed/distributed_c10d.py", 9, "all_reduce", ""),
    )
    first.state([2], "running", stack=in_call)
    assert (first.verdict(), first.verdict(NOW + 60)) == ([], [("stalled", [])])
    assert issue(Scene(backend="nccl").done(range(4)), range(4)).verdict() == [("stalled", [])]


def test_a_rank_that_was_never_heard_from_is_not_called_dead():
    scene = Scene(2)
    scene.open([0], "init_process_group", group=scene.group([0, 1], backend=SETUP))
    finding = scene.state([1], "unknown", recorded=False).finding()
    assert (finding.kind, finding.culprits, finding.proven) == ("missing", [1], False)
    assert "Nothing has been heard from rank 1" in finding.summary


@pytest.mark.parametrize("recorded", [True, False])
def test_an_unreachable_rank_is_never_blamed(recorded):
    diagnosis = skipped().state([2], "unreachable", recorded=recorded).diagnose()
    assert (diagnosis.status, diagnosis.findings) == ("inconclusive", [])
    assert ("host of rank 2 cannot be reached" if recorded else "heard from rank 2") in diagnosis.notes[0]


@pytest.mark.parametrize(("mark", "note"), [("off", "Recording is off"), ("graph", "CUDA graph")])
def test_what_cannot_be_seen_is_said_and_not_blamed(mark, note):
    diagnosis = skipped().mark(mark, rank=2).state([2], "exited").diagnose()
    assert (diagnosis.status, diagnosis.findings) == ("inconclusive", [])
    assert note in diagnosis.notes[0]


def test_a_gap_causes_no_finding():
    scene = Scene(2, "nccl").done([0]).call([1], "all_reduce", OpState.LOST, 1).state([1], "running", lost=9)
    assert scene.verdict(keep=[1, 0]) == []
    assert scene.open([0]).queued([1]).verdict() == [("stalled", [])]


def test_what_an_abort_or_a_new_world_ended_is_over():
    assert skipped().mark("abort", NOW - 1, number=1).diagnose().waits == []
    scene = skipped()
    assert scene.done(scene.all, group=scene.group(scene.all, generation=1)).diagnose().waits == []


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("in_order", [False, True])
def test_lone_isends_and_irecvs_on_nccl_are_a_deadlock_only_if_their_orders_form_a_cycle(size, in_order):
    scene = Scene(size, "nccl").done(range(size))
    for rank in range(size):
        calls = [("send", (rank + 1) % size), ("recv", (rank - 1) % size)]
        first, second = calls[::-1] if in_order and rank == 0 else calls
        scene.open([rank], first[0], peer=first[1], flags=OpFlag.END_IS_BOUND)
        scene.open([rank], second[0], peer=second[1])
    (finding,) = scene.recording().diagnose().findings
    assert (finding.kind, finding.culprits) == (("stalled", []) if in_order else ("deadlock", scene.all))
