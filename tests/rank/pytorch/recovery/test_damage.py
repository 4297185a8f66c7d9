"""A model that an abort has damaged does not train on."""

import pytest

from tests.support.hangs import hang_and_abort

SETUP = """
%%ranks
import contextlib, gc
import torch._dynamo  # DDP would, in a cell whose first suspicion is aborted.
import torch.distributed.checkpoint as dcp
from unittest import mock
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from nbflight.rank import session
aborter, mesh = session.active[0].aborter, init_device_mesh(device.type, (world_size,))
def build(kind):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6)).to(device)
    if kind == "fsdp2":
        fully_shard(model[0], mesh=mesh), fully_shard(model, mesh=mesh)
    elif kind.startswith("fsdp1"):
        model = FullyShardedDataParallel(model, device_id=device, use_orig_params=kind == "fsdp1_views")
    elif kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    return model, torch.optim.SGD(model.parameters(), 0.1)
def step(model, optimizer):
    model(torch.ones(2, 6, device=device)).sum().backward()
    optimizer.step(); optimizer.zero_grad()
"""
STEP = "%%ranks\nstep(model, optimizer)"
REFUSAL = "could not undo a step of `optimizer`"


@pytest.fixture(scope="module", autouse=True)
def _setup(shared_notebook):
    shared_notebook.run(SETUP)


@pytest.fixture(autouse=True)
def _no_models_left(ranks):
    ranks.run("%%ranks\nmodel = optimizer = other = None; gc.collect()")


def abort_with_late(ranks, late, kind, then="pass"):
    """The ``late`` ranks are told that they missed the hold, and had taken a step since waking."""
    ranks.run(
        f"""
        %%ranks
        model, optimizer = build({kind!r})
        step(model, optimizer)
        lateness = mock.patch.object(aborter, "missed_hold_at", lambda: 0.0 if rank in {late} else None)
        lateness.start()
        {then}
        """
    )
    try:
        return hang_and_abort(ranks, "%%ranks\nif rank: dist.barrier()")
    finally:
        ranks.run("%%ranks\nlateness.stop()")


@pytest.mark.parametrize(
    "kind",
    ["fsdp2", "plain", *(pytest.param(each, marks=pytest.mark.full) for each in ("fsdp1", "fsdp1_views"))],
)
def test_training_is_refused_until_the_weights_are_loaded(ranks, kind):
    assert "could not be rescued on rank 1" in abort_with_late(ranks, [1], kind)
    assert f"Rank 1 {REFUSAL}" in hang_and_abort(ranks, f"{STEP}; dist.barrier()", "raised")
    ranks.run("%%ranks\nwith torch.no_grad(): model(torch.ones(2, 6, device=device))")
    ranks.run("%%ranks\nother = build('plain')\nstep(*other)")
    assert REFUSAL in ranks.fail("%%ranks 1\noptimizer.step()").error
    ranks.run("%%ranks\nmodel.load_state_dict(model.state_dict())")
    ranks.run(STEP)


@pytest.mark.full
def test_a_distributed_checkpoint_counts_though_it_is_loaded_in_place(ranks):
    save = "dcp.save(model.state_dict(), checkpoint_id='saved')"
    abort_with_late(ranks, [1], "fsdp2", f"{save}; step(model, optimizer)")
    ranks.run("%%ranks\ndcp.load(model.state_dict(), checkpoint_id='saved')")
    ranks.run(STEP)


@pytest.mark.parametrize("harm", ["model.module[0].bias.data += rank == 1", "pass"], ids=["harmed", "equal"])
def test_a_replica_that_is_like_an_intact_one_trains_on(ranks, harm):
    abort_with_late(ranks, [1], "ddp", harm)
    ranks.run(STEP)
    assert len(set(ranks.rank_values("model.module[0].bias.sum().item()"))) == 1


def test_replicas_of_which_none_is_intact_are_refused_before_they_communicate(ranks):
    abort_with_late(ranks, [0, 1, 2], "ddp")
    ranks.run("%flight abort")  # This one damages nothing, which must not clear them.
    assert REFUSAL in ranks.fail(STEP).error
    assert ranks.rank_values("model.module[0].bias.grad") == [None] * 3
