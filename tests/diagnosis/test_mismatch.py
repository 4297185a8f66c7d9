import pytest

from nbflight.protocol.states import OpFlag
from tests.diagnosis.scene import NOW, Scene, killed_by, raising, stack_at, tensor


def shapes(inputs, outputs):
    return {"input_shapes": tuple((n,) for n in inputs), "output_shapes": tuple((n,) for n in outputs)}


@pytest.mark.parametrize(
    ("op", "usual", "odd", "words"),
    [
        (
            "all_reduce",
            tensor(8),
            tensor(2, 5),
            "with shape [2, 5] at train.py:10, but ranks 1-3 called it with shape [8]",
        ),
        ("all_reduce", tensor(8), tensor(8, dtype="int64"), "with int64"),
        ("all_reduce", {"reduce_op": "sum"}, {"reduce_op": "max"}, "with reduce op max"),
        ("broadcast", {"root": 1}, {"root": 0}, "with root 0"),
        ("all_gather", shapes([3], [3] * 4), shapes([5], [5] * 4), "with shape [5]"),
        ("gather", shapes([3], []), shapes([5], [5] * 4), "with shape [5]"),
        ("reduce_scatter_tensor", shapes([8], [2]), shapes([4], [1]), "with shape [4]"),
    ],
)
def test_the_minority_is_blamed_even_if_it_is_rank_0_and_nothing_hangs(op, usual, odd, words):
    finding = Scene().done([0], op, **odd).done([1, 2, 3], op, **usual).finding()
    assert (finding.kind, finding.proven, finding.culprits) == ("mismatch", True, [0])
    assert words in finding.summary
    assert "without an error" in finding.details[0]


@pytest.mark.parametrize(
    "calls",
    [
        [("all_reduce", tensor(2, 4)), ("all_reduce", tensor(8))],
        [("all_gather", shapes([1], [1, 2])), ("all_gather", shapes([2], [1, 2]))],
        [("all_gather", shapes([2], [2, 2])), ("all_gather_into_tensor", shapes([2], [4]))],
        [("reduce_scatter", shapes([1, 2], [1])), ("reduce_scatter", shapes([1, 2], [2]))],
        [("scatter", shapes([2, 2], [2])), ("scatter", shapes([], [2]))],
        [("gather", shapes([2], [2, 2])), ("gather", shapes([2], []))],
        [("something_new", shapes([2], [2])), ("something_new", shapes([3], [7]))],
        [
            ("all_to_all_single", {"input_splits": (1, 2), "output_splits": (1, 3)}),
            ("all_to_all_single", {"input_splits": (3, 4), "output_splits": (2, 4)}),
        ],
    ],
)
def test_what_may_rightly_differ(calls):
    scene = Scene(2)
    for rank, (op, arguments) in enumerate(calls):
        scene.done([rank], op, **arguments)
    assert scene.verdict() == []


def test_bad_splits_name_the_pair():
    scene = Scene(3).done([0, 2], "all_to_all_single", input_splits=(4, 4, 4), output_splits=(4, 4, 4))
    finding = scene.done([1], "all_to_all_single", input_splits=(4, 4, 3), output_splits=(4, 4, 4)).finding()
    assert finding.culprits == [1, 2]
    assert "rank 1 sends 3 elements to rank 2, which expects 4" in finding.summary


def test_equal_calls_can_still_have_bad_splits():
    scene = Scene(2).done([0, 1], "all_to_all_single", input_splits=(1, 2), output_splits=(1, 2))
    assert scene.verdict() == [("mismatch", [0, 1])]


def test_ties_blame_all_sides():
    assert Scene().done([0, 1]).done([2, 3], **tensor(9)).verdict() == [("mismatch", [0, 1, 2, 3])]
    scene = Scene(2).done([0], "send", peer=1).done([1], "recv", peer=0, **tensor(9))
    assert scene.verdict() == [("mismatch", [0, 1])]


def test_the_first_divergence_explains_what_follows():
    scene = Scene(backend="nccl").done(range(4))
    for step, (usual, odd) in enumerate([(8, 16), (16, 8), (8, 16)]):
        scene.done([0, 1, 3], at=2 + step, **tensor(usual)).done([2], at=2 + step, **tensor(odd))
    finding = scene.open([0, 1, 3]).finding()
    assert (finding.kind, finding.culprits, finding.seq, finding.waiting) == ("mismatch", [2], 2, [0, 1, 3])


def test_a_mismatch_does_not_hide_an_unrelated_hang():
    scene = Scene(backend="nccl").done([0], **tensor(9)).done([1, 2, 3]).open([0, 1, 2])
    assert scene.verdict() == [("mismatch", [0]), ("missing", [3])]


def test_a_silent_mismatch_stands_until_its_cell_is_run_again_and_hides_nothing_later():
    scene = Scene(cell=2).mark("cell", at=1, text="a").done([0], at=2, **tensor(9)).done([1, 2, 3], at=2)
    assert scene.mark("cell", at=3, text="b").open([1, 2, 3]).verdict() == [
        ("mismatch", [0]),
        ("missing", [0]),
    ]
    assert scene.mark("cell", at=4, text="a").verdict() == [("missing", [0])]


def test_votes_are_not_counted_where_the_rings_have_lost_calls():
    scene = Scene()
    for step in range(2):
        scene.done([0], at=step + 1, **tensor(9)).done([1, 2, 3], at=step + 1)
    assert scene.verdict(keep=[2, 2, 1, 1]) == [("mismatch", [0])]


def test_a_refusal_is_a_mismatch_and_waits_a_moment_for_a_majority():
    scene = Scene(cell=1).open([1], at=NOW - 0.3, **tensor(9)).failed([0], at=NOW - 0.3, flags=OpFlag.REFUSED)
    scene.state([0], "raised", **raising("RuntimeError: sizes differ"))
    assert scene.verdict() == []
    assert scene.verdict(NOW + 0.5) == [("mismatch", [0, 1])]
    scene.failed([2, 3], at=NOW - 0.1, flags=OpFlag.REFUSED).state(
        [2, 3], "raised", **raising("RuntimeError")
    )
    assert scene.verdict() == [("mismatch", [1])]


def test_a_rank_that_gloo_killed_over_a_mismatch_is_not_the_cause():
    scene = Scene().open([0, 1, 2]).open([3], **tensor(9)).state([0], "dead", **killed_by("SIGABRT"))
    assert scene.verdict() == [("mismatch", [3])]


@pytest.mark.parametrize(
    ("op", "frames", "phrase"),
    [
        ("all_reduce", [("autograd/graph.py", "_engine_run_backward")], "gradient all_reduce in backward"),
        (
            "all_gather",
            [("distributed/fsdp/_fully_shard/a.py", "unshard")],
            "parameter all_gather in forward",
        ),
        ("all_gather", [("distributed/checkpoint/state_dict.py", "get_state_dict")], "sharded state_dict"),
        ("broadcast", [("nn/parallel/distributed.py", "_sync_buffers")], "DDP's synchronisation"),
    ],
)
def test_operations_are_described_by_their_purpose_at_the_users_line(op, frames, phrase):
    finding = Scene().open([0, 1, 2], op, stack=stack_at(41, *frames)).open([3], "barrier").finding()
    assert phrase in finding.summary
    assert "train.py:41" in finding.summary


def test_each_rank_waits_in_the_operation_that_it_called():
    waits = Scene().open([0, 2, 3]).open([1], "barrier").diagnose().waits
    assert [(wait.ranks, wait.op) for wait in waits] == [([0, 2, 3], "all_reduce"), ([1], "barrier")]
