"""Abort and go on, with the ways in which people combine PyTorch's parts."""

import pytest

from tests.support.hangs import hang_and_abort
from tests.support.kernel import Notebook

pytestmark = pytest.mark.full

RECIPES = """
%%ranks
import contextlib
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint
line = init_device_mesh(device.type, (4,))
square = init_device_mesh(device.type, (2, 2), mesh_dim_names=("dp", "tp"))

class Block(nn.Module):
    def __init__(self, recompute):
        super().__init__()
        self.up, self.down, self.recompute = nn.Linear(8, 16), nn.Linear(16, 8), recompute
    def body(self, x):
        return x + self.down(self.up(x).tanh())
    def forward(self, x):
        return checkpoint(self.body, x, use_reentrant=False) if self.recompute else self.body(x)

SHARDINGS = {
    "fsdp_mixed_precision": dict(mesh=line, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)),
    "fsdp_recomputed": dict(mesh=line),
    "fsdp_offloaded": dict(mesh=line, offload_policy=CPUOffloadPolicy(pin_memory=device.type == "cuda")),
    "fsdp_hybrid": dict(mesh=square),
    "fsdp_tensor_parallel": dict(mesh=square["dp"]),
}

def build(kind):
    torch.manual_seed(0)
    model = nn.Sequential(*(Block(kind == "fsdp_recomputed") for _ in range(3))).to(device)
    if kind == "fsdp_tensor_parallel":
        for block in model:
            parallelize_module(block, square["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    if kind in SHARDINGS:
        for part in (*model, model):
            fully_shard(part, **SHARDINGS[kind])
    else:
        model = nn.parallel.DistributedDataParallel(
            model, find_unused_parameters=kind == "ddp_unused", gradient_as_bucket_view=kind == "ddp_hook"
        )
        if kind == "ddp_hook":
            model.register_comm_hook(None, allreduce_hook)
        if kind == "ddp_compiled":
            model = torch.compile(model, backend="aot_eager")
    return model, torch.optim.AdamW(model.parameters(), lr=0.02)

@contextlib.contextmanager
def syncing(model, wanted):
    if hasattr(model, "set_requires_gradient_sync"):
        model.set_requires_gradient_sync(wanted)
    with contextlib.nullcontext() if wanted or not hasattr(model, "no_sync") else model.no_sync():
        yield

def train(kind, model, optimizer, steps, leave_at=None):
    losses, reader = [], rank // 2 if kind == "fsdp_tensor_parallel" else rank
    for step in steps:
        for part in range(2):
            batch = torch.sin(torch.arange(32.0, device=device) * (1 + step + 10 * reader + 0.5 * part))
            with syncing(model, part == 1):
                loss = model(batch.view(4, 8)).float().square().mean()
                if (step, part, rank) == (leave_at, 1, 1):
                    return
                loss.backward()
        if kind != "fsdp_offloaded":
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return [loss.item() for loss in losses]
"""
KINDS = [
    *("ddp_unused", "ddp_hook", "ddp_compiled", "fsdp_mixed_precision", "fsdp_recomputed"),
    *("fsdp_offloaded", "fsdp_hybrid", "fsdp_tensor_parallel"),
]


@pytest.fixture(scope="module")
def shared_notebook(backend, tmp_path_factory):
    with Notebook(tmp_path_factory.mktemp("recipes")) as notebook:
        notebook.start_ranks(4, backend, "--stall-after 2")
        notebook.run(RECIPES)
        yield notebook


@pytest.mark.parametrize("kind", KINDS)
def test_accumulating_and_clipping_resume_with_the_same_losses(ranks, kind):
    ranks.run(
        f"""
        %%ranks
        expected = train({kind!r}, *build({kind!r}), range(6))
        model, optimizer = build({kind!r})
        losses = train({kind!r}, model, optimizer, range(3))
        """
    )
    error = hang_and_abort(ranks, f"%%ranks\ntrain({kind!r}, model, optimizer, range(3, 5), leave_at=3)")
    assert "differ" not in error
    assert "could not" not in error
    ranks.run(f"%%ranks\nlosses += train({kind!r}, model, optimizer, range(3, 6))")
    for losses, expected in ranks.rank_values("(losses, expected)"):
        assert losses == expected


@pytest.mark.parametrize("kind", ["ddp_hook", "fsdp_hybrid", "compiled"])
def test_ranks_that_have_run_ahead_until_the_launch_queue_is_full_are_freed(ranks, backend, kind):
    if backend != "nccl":
        pytest.skip("only a GPU has a launch queue")
    ranks.run(
        f"""
        %%ranks
        model, optimizer = build({kind!r})
        train({kind!r}, model, optimizer, range(12))
        x = torch.ones(9, device=device)
        fused = torch.compile(lambda x: x.sin() + 1, disable={kind != "compiled"})
        fused(x), fused(x)
        def state():
            return [getattr(p, "_local_tensor", p).tolist() for p in model.parameters()]
        before = state()
        """
    )
    more = (
        "[fused(x) for _ in range(9999)]" if kind == "compiled" else "train('', model, optimizer, range(999))"
    )
    hang_and_abort(ranks, f"%%ranks\nif rank != 1: train('', model, optimizer, range(1)); {more}")
    assert ranks.rank_values("state() == before") == [True] * 4
