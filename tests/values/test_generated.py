"""Seeded jobs on real ranks: no warning about a healthy one, and the right one about each planted fault."""

import random

import pytest

KINDS = {
    "nan_batch": ("nonfinite", "in its batch"),
    "nan_loss": ("nonfinite", "in its loss"),
    "nan_gradients": ("nonfinite", "in its gradients"),
    "rate": ("diverged", "learning rate differs"),
    "skip": ("diverged", "skipped an optimizer step"),
    "same_data": ("same_data", "train on the same batches"),
    "no_set_epoch": ("same_data", "set_epoch"),
}
REPLICATED = ("ddp", "ddp_hook", "ddp_views", "by_hand", "hsdp")
LAYOUTS = {
    "nonfinite": (*REPLICATED, "zero", "fsdp"),
    "diverged": REPLICATED,
    "same_data": (*REPLICATED, "fsdp"),
}
WARNING_TAGS = ("[nonfinite]", "[diverged]", "[same_data]", "[crossed]")


def check_healthy(checked, job):
    warnings = checked.run(f"job = {job}\njob.run()")
    assert not warnings, f"{job}\n{checked.cell.text}"
    assert not any(tag in checked.cell.text for tag in WARNING_TAGS), f"{job}\n{checked.cell.text}"


def check_fault(checked, fault, seed):
    choose = random.Random(f"{fault} {seed}")
    kind, phrase = KINDS[fault]
    layout, rank, step = choose.choice(LAYOUTS[kind]), choose.randrange(4), choose.randrange(2, 14)
    if (fault, layout) == ("nan_batch", "by_hand"):  # It is put in after the loader, and no wrapper sees it.
        phrase = "in its loss"
    job = f"Job({seed}, device, {layout!r}, Fault({fault!r}, {rank}, {step}))"
    warnings = checked.run(f"job = {job}\njob.run()")
    told = f"{job}\n{checked.cell.text}"
    assert [each["kind"] for each in warnings] == [kind], told
    culprits = [0, 1, 2, 3] if kind == "same_data" else [rank]
    if kind == "diverged" and layout == "hsdp":  # Of two replicas, neither is the odd one.
        culprits = [rank % 2, rank % 2 + 2]
    assert warnings[0]["culprits"] == culprits, told
    assert warnings[0]["step"] == (None if kind == "same_data" else step), told
    assert phrase in " ".join([warnings[0]["summary"], *warnings[0]["details"]]), told
    assert checked.cell.text.count(f"[{kind}]") == 1, told


def test_each_way_to_train_is_left_alone(checked):
    from_ranks = checked.notebook.rank_values("__import__('tests.values.jobs', fromlist='*').OTHERS")[0]
    for seed, layout in enumerate(("ddp", "zero", "hsdp", *from_ranks)):
        check_healthy(checked, f"Job({seed}, device, {layout!r})")


@pytest.mark.parametrize("fault", KINDS)
def test_a_planted_fault_is_found_once(checked, fault):
    check_fault(checked, fault, 0)


@pytest.mark.full
@pytest.mark.parametrize("first", range(100, 340, 40))
def test_many_healthy_jobs_get_no_warning(checked, first):
    for seed in range(first, first + 40):
        check_healthy(checked, f"Job({seed}, device)")


@pytest.mark.full
@pytest.mark.parametrize("fault", KINDS)
def test_many_planted_faults_are_found(checked, fault):
    for seed in range(1, 11):
        checked.monitor.dismiss()
        check_fault(checked, fault, seed)
