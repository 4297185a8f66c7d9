"""What is worth a look in a healthy job, and the reports."""

from random import Random

import pytest

from nbflight.diagnosis.report import describe, desync_report
from nbflight.recording.model import SETUP, Frame
from nbflight.recording.user_code import user_frame
from nbflight.text.phrases import rank_list
from tests.diagnosis.scene import Scene, stack_at, tensor


def stepping(delay_of, steps=20):
    scene = Scene()
    for step in range(steps):
        arrivals = [1 + step * 0.5 + delay_of(rank) for rank in scene.all]
        for rank, at in enumerate(arrivals):
            scene.done([rank], at=at, end=max(arrivals) + 0.001)
    return scene


def test_a_straggler_has_its_cost_and_leaves_the_job_healthy():
    diagnosis = stepping(lambda rank: 0.2 * (rank == 2)).diagnose()
    (finding,) = diagnosis.findings
    assert (diagnosis.status, finding.kind, finding.culprits) == ("healthy", "straggler", [2])
    assert "late 20 times, typically by 200 ms, which cost the others 4 s of 10 s" in finding.summary


def test_noise_and_trifles_make_no_straggler():
    for seed in range(30):
        random = Random(seed)
        assert stepping(lambda _, random=random: min(random.expovariate(15), 0.4)).verdict() == []
    assert stepping(lambda rank: 0.03 * (rank == 2)).verdict() == []


def test_one_late_start_of_many_overlapping_operations_is_one_delay():
    scene = Scene(2)
    for step in range(50):
        scene.done([0], at=1 + step / 1e4, end=1.1).done([1], at=1.05 + step / 1e4, end=1.1)
    assert scene.verdict() == []


def test_a_rank_that_only_passes_a_delay_on_is_no_straggler():
    scene = Scene(3)
    first, second = scene.group([0, 1]), scene.group([1, 2])
    for step in range(1, 21):
        scene.done([1], at=step, end=step + 0.5, group=first).done([0], at=step + 0.5, group=first)
        scene.done([2], at=step, end=step + 0.51, group=second).done([1], at=step + 0.51, group=second)
    assert scene.verdict() == [("straggler", [0])]


def test_different_lines_are_a_hint_and_explain_a_later_hang():
    scene = Scene().done([0, 1, 3], stack=stack_at(10)).done([2], stack=stack_at(12))
    diagnosis = scene.diagnose()
    assert diagnosis.status == "healthy"
    assert "ranks 0, 1, 3 from train.py:10; rank 2 from train.py:12" in diagnosis.notes[0]
    assert "all_reduce #1 from different lines" in scene.open([0, 1, 3]).finding().details[-1]


def test_a_collective_in_a_function_is_told_with_the_line_that_called_that():
    scene = Scene().open([0], stack=stack_at(3) + stack_at(40))
    assert "Rank 0 came to train.py:3 from train.py:40: `source of line 40`." in scene.finding().details
    scene.open([1, 2, 3], stack=stack_at(3) + stack_at(50), **tensor(2))
    assert scene.finding().details == [
        "Rank 0 came to train.py:3 from train.py:40: `source of line 40`.",
        "Ranks 1-3 came to train.py:3 from train.py:50: `source of line 50`.",
    ]


def test_the_advice_fits_what_the_culprit_is_doing():
    scene = Scene().open([1, 2, 3], stack=stack_at(9, ("autograd/graph.py", "_engine_run_backward")))
    assert "run backward equally often" in scene.finding().advice
    scene.state([0], "running", stack=stack_at(5, ("utils/data/dataloader.py", "_get_data")))
    assert "waiting for its DataLoader" in scene.finding().advice
    assert "`if rank == 0:`" in scene.open([0], "barrier").finding().advice


def test_hints_and_stragglers_are_of_the_latest_cell_that_issued_anything():
    scene = (
        stepping(lambda rank: 0.2 * (rank == 2)).done([0, 1, 3], at=20).done([2], at=20, stack=stack_at(12))
    )
    before = scene.mark("cell", at=30).diagnose()
    assert before.findings
    assert before.notes
    after = scene.done(scene.all, at=31).open([0, 1, 3]).diagnose()
    assert (len(after.findings), after.notes) == (1, [])
    assert "different lines" not in describe(after)


def test_an_exit_with_a_failing_status_is_noted():
    diagnosis = Scene(3).state([0], "exited").state([1, 2], "exited", returncode=2).diagnose()
    assert (diagnosis.status, diagnosis.notes) == ("healthy", ["Ranks 1, 2 exited with status 2."])


def in_pairs(is_own_only, use):
    """Two pairs make a group each, with its own description and timeout, and ``use`` it."""
    scene = Scene(backend="nccl")
    setup = scene.group(scene.all, backend=SETUP)
    for pair in ((0, 3), (1, 2)):
        scene.done(pair if is_own_only else scene.all, "new_group", group=setup, members=pair)
        group = scene.group(pair, f"pair of {pair[0]}", timeout_s=600.0 + pair[0])
        scene.groups[group] = scene.groups[group]._replace(name="7" if is_own_only else str(pair))
        use(scene, pair, group=group)
    return scene


def test_a_hang_at_the_first_use_of_groups_that_share_a_name_is_put_down_to_new_group():
    assert [finding.op for finding in in_pairs(True, Scene.open).diagnose().findings] == ["new_group"]
    assert {finding.op for finding in in_pairs(False, Scene.open).diagnose().findings} == {"all_reduce"}


@pytest.mark.parametrize("is_own_only", [True, False])
def test_groups_that_share_a_name_are_noted_though_they_have_worked(is_own_only):
    diagnosis = in_pairs(is_own_only, Scene.done).diagnose()
    assert (diagnosis.status, len(diagnosis.notes)) == ("healthy", is_own_only)
    assert all("of ranks 0, 3 and of ranks 1, 2 share the name 7" in note for note in diagnosis.notes)


def test_the_shadows_of_ddp_join_give_no_hint():
    shadow = stack_at(3, ("distributed/algorithms/join.py", "__exit__"))
    assert Scene().done([0, 1, 3]).done([2], stack=shadow).diagnose().notes == []


def test_the_desync_report_folds_ranks_that_are_alike():
    scene = Scene().done(range(4), "broadcast").open([0, 1, 3])
    assert desync_report(scene.recording()).splitlines() == [
        "the world group [0-3] (gloo)",
        "  ranks 0, 1, 3: entered all_reduce #2, finished broadcast #1",
        "  rank 2: entered broadcast #1, finished broadcast #1",
    ]


def test_a_users_text_cannot_steer_the_terminal():
    scene = Scene(2)
    scene.open([0], group=scene.group([0, 1], "\x1b[2Jtp\n\udcff"))
    for text in (describe(scene.diagnose()), desync_report(scene.recording())):
        assert r"\x1b[2Jtp\n\udcff" in text


def test_rank_lists():
    assert [rank_list(ranks) for ranks in ([3], [5, 0, 1, 2], [1, 2])] == [
        "rank 3",
        "ranks 0-2, 5",
        "ranks 1, 2",
    ]
    assert rank_list(range(0, 2000, 2)).endswith("22 and 988 more")


def test_the_users_own_frame_comes_before_a_package_and_never_torch():
    files = [
        "/env/site-packages/torch/nn/module.py",
        "/env/site-packages/lightning/loop.py",
        "/src/torch/train.py",
    ]
    frames = tuple(Frame(file, 1, "f") for file in files)
    assert [user_frame(frames[:depth]) for depth in (1, 2, 3)] == [None, frames[1], frames[2]]
    assert user_frame((Frame("/env/site-packages/tornado/platform/asyncio.py", 1, "start"),)) is None
    generated = Frame("/scratch/cache/lg/clgao3oicjzqk74r6f3ggvt6oakowpysc7hlmef4fw7hrmicnci2.py", 1, "call")
    assert user_frame((generated, frames[2])) == frames[2]
