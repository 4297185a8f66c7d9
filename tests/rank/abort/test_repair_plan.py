"""Which rank's state the others take unasked."""

import random

import pytest

from nbflight.protocol.replicas import CopyPlan
from nbflight.rank.abort.repair_plan import plan_catch_up, plan_helpers, plan_model


def replicas(*rows):
    """Each row has a digest, the optimizers' steps, and whether the rank is intact."""
    common = {"name": "model", "ranks": list(range(len(rows))), "steps_alone": False, "averages": {}}
    return [
        common | {"rank": rank, "digest": digest, "steps": steps, "is_intact": is_intact}
        for rank, (digest, steps, is_intact) in enumerate(rows)
    ]


def optimizers(*changes):
    common = {"is_sharded": True, "is_intact": True, "steps_alone": False, "steps": 5, "epochs": 5}
    common |= {"last_step": [1, 0], "next_step": [], "helpers": ["step 5"], "awaits_update": False}
    return [common | {"rank": rank} | change for rank, change in enumerate(changes)]


@pytest.mark.parametrize(
    ("rows", "plan"),
    [
        ([(1, [4], True), (1, [4], True), (2, [5], True)], CopyPlan(2, [0, 1])),
        ([(1, [5, 4], True), (2, [5, 5], True)], CopyPlan(1, [0])),
        ([(1, [4], True), (2, [5], False)], CopyPlan(0, [1])),
        ([(1, [5], True), (2, [5], True), (2, [5], True)], None),
        ([(1, [3], True), (2, [5], True)], None),
        ([(1, [4], True), (2, [5], True), (3, [5], True)], None),
        ([(1, [5], False), (2, [5], False)], None),
    ],
    ids=["behind", "second_optimizer", "damaged", "unexplained", "far_behind", "two_leaders", "all_damaged"],
)
def test_a_model_is_copied_only_from_a_rank_that_is_plainly_right(rows, plan):
    assert plan_model(replicas(*rows)) == plan


@pytest.mark.parametrize("seed", range(5))
def test_a_plan_makes_replicas_equal_and_loses_no_intact_step(seed):
    chance, plans = random.Random(seed), 0
    for _ in range(400):
        count = chance.randint(2, 4)
        rows = [(chance.randrange(3), [chance.randrange(3)], chance.random() < 0.8) for _ in range(count)]
        copies = replicas(*rows)
        plan = plan_model(copies)
        shuffled = plan_model(chance.sample(copies, count))
        assert plan == (shuffled and CopyPlan(shuffled.source, sorted(shuffled.receivers)))
        if plan is not None:
            plans += 1
            digest, steps, is_intact = rows[plan.source]
            assert is_intact
            assert all(rank in plan.receivers or row[0] == digest for rank, row in enumerate(rows))
            assert all(not rows[rank][2] or rows[rank][1] < steps for rank in plan.receivers)
            assert plan_model(copies[1:]) is None
            assert plan_model([each | {"steps_alone": True} for each in copies]) is None
    assert plans > 20


@pytest.mark.parametrize(
    ("behind", "catches_up"),
    [
        ({"steps": 4, "next_step": [1, 0]}, True),
        ({"steps": 4, "next_step": [1, 1]}, False),
        ({"steps": 4, "next_step": []}, False),
        ({"steps": 3, "next_step": [1, 0]}, False),
        ({"steps": 4, "next_step": [1, 0], "is_intact": False}, False),
    ],
    ids=["ready", "other_gradients", "no_gradients", "far_behind", "damaged"],
)
def test_a_shard_catches_up_only_from_the_gradients_that_its_peers_used(behind, catches_up):
    assert plan_catch_up(optimizers({}, behind)) == [1] * catches_up


def test_schedulers_follow_the_rank_that_came_furthest():
    assert plan_helpers(optimizers({"epochs": 4, "helpers": ["step 4"]}, {})) == CopyPlan(1, [0])
    assert plan_helpers(optimizers({"epochs": 2, "helpers": ["step 2"]}, {})) is None
    assert plan_helpers(optimizers({"helpers": ["scale 2"]}, {})) is None
