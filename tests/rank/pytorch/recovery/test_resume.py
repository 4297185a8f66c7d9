"""Abort, and go on with the same objects."""

import pytest

from tests.support.hangs import hang_and_abort

TRAINING = """
%%ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
mesh = init_device_mesh(device.type, (world_size,))

def build(kind):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(9, 33), nn.BatchNorm1d(33), nn.Tanh(), nn.Linear(33, 3)).to(device)
    if kind == "fsdp":
        for part in (model[0], model[3], model):
            fully_shard(part, mesh=mesh)
    elif kind.startswith("fsdp1"):
        options = dict(auto_wrap_policy=ModuleWrapPolicy([nn.Linear]), use_orig_params=kind == "fsdp1_views")
        model = FullyShardedDataParallel(model, device_id=device, **options)
    else:
        model = nn.parallel.DistributedDataParallel(model, static_graph=kind == "static")
    return model, torch.optim.Adam(model.parameters(), lr=0.05)

def train(model, optimizer, steps, leave_at=None):
    losses = []
    for step in steps:
        batch = torch.sin(torch.arange(72.0, device=device) * (1 + step + 10 * rank)).view(8, 9)
        loss = (model(batch) - batch[:, :3]).square().mean()
        if step == leave_at and rank == 1:
            break
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return [loss.item() for loss in losses]
"""


@pytest.fixture(scope="module", autouse=True)
def _training(shared_notebook):
    shared_notebook.run(TRAINING)


def all_reduce_works(ranks, group="None", total=3):
    code = f"probe = torch.ones(1, device=device)\ndist.all_reduce(probe, group={group})"
    ranks.run(f"%%ranks\n{code}\nassert probe.item() == {total}")


@pytest.mark.parametrize(
    ("kind", "at"),
    [("ddp", 3), ("fsdp", 3), ("fsdp1_views", 3), ("ddp", 0), ("fsdp", 0), ("fsdp1", 0), ("static", 0)],
)
def test_training_resumes_with_the_losses_of_an_uninterrupted_run(ranks, backend, kind, at):
    ranks.run(
        f"""
        %%ranks
        expected = train(*build({kind!r}), range(8))
        model, optimizer = build({kind!r})
        losses = train(model, optimizer, range({at}))
        """
    )
    # On NCCL the others run ahead, and queue optimizer steps behind the hang.
    error = hang_and_abort(ranks, f"%%ranks\ntrain(model, optimizer, range({at}, {at + 2}), leave_at={at})")
    assert "differ" not in error
    assert "could not" not in error, error
    assert "Do not trust" not in error, error
    assert ("as they were at the hang" in error) == (backend == "nccl"), error
    ranks.run(f"%%ranks\nlosses += train(model, optimizer, range({at}, 8))")
    for losses, expected in ranks.rank_values("(losses, expected)"):
        assert losses == expected


SCHEDULED = """
%%ranks
def build_scheduled(kind):
    model, _ = build("ddp")
    rate = torch.tensor(0.01, device=device) if kind == "tensor_rate" else 0.01
    optimizer = torch.optim.Adam(model.parameters(), rate, fused=kind in ("fused", "tensor_rate"))
    schedules = torch.optim.lr_scheduler
    parts = [schedules.LinearLR(optimizer, total_iters=4), schedules.ExponentialLR(optimizer, 0.5)]
    scaler = torch.amp.GradScaler(device.type, growth_interval=2, enabled=kind in ("scaled", "fused"))
    return model, optimizer, schedules.SequentialLR(optimizer, parts, [4]), scaler

def train_scheduled(model, optimizer, scheduler, scaler, steps, leave_at=None):
    losses = []
    for step in steps:
        batch = torch.sin(torch.arange(72.0, device=device) * (1 + step + 10 * rank)).view(8, 9)
        loss = (model(batch) - batch[:, :3]).square().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        if step == leave_at and rank == 1:
            break
        dist.all_reduce(loss.detach().clone())
        scaler.step(optimizer); scaler.update(); scheduler.step(); optimizer.zero_grad()
        losses.append(loss.detach())
    return [loss.item() for loss in losses] + [scaler.get_scale()] * (steps[-1] == 7)
"""


@pytest.mark.parametrize("kind", ["plain", "scaled", "fused", "tensor_rate"])
def test_schedulers_and_loss_scalers_resume_too(ranks, backend, kind):
    if backend == "gloo" and kind != "scaled":
        pytest.skip("only on a GPU does a rank run ahead of the hang")
    ranks.run(SCHEDULED)
    ranks.run(
        f"""
        %%ranks
        expected = train_scheduled(*build_scheduled({kind!r}), range(8))
        parts = model, optimizer, scheduler, scaler = build_scheduled({kind!r})
        losses = train_scheduled(*parts, range(3))
        """
    )
    error = hang_and_abort(ranks, "%%ranks\ntrain_scheduled(*parts, range(3, 5), leave_at=3)")
    assert "differ" not in error
    ranks.run("%%ranks\nlosses += train_scheduled(*parts, range(3, 8))")
    for losses, expected in ranks.rank_values("(losses, expected)"):
        assert losses == expected


def test_schedulers_and_scalers_that_are_behind_are_repaired(ranks):
    ranks.run(SCHEDULED)
    ranks.run("%%ranks\nparts = model, optimizer, scheduler, scaler = build_scheduled('scaled')")
    code = """
        %%ranks
        scaler.scale(model(torch.rand(8, 9, device=device)).sum()).backward()
        scaler.step(optimizer)
        if rank: scaler.update(); scheduler.step(); dist.barrier()
    """
    error = hang_and_abort(ranks, code)
    assert "On rank 0, `scheduler`, `scaler` are now as on rank 1" in error
    assert "differ" not in error
    ranks.run("%%ranks\ntrain_scheduled(*parts, range(2))")
    first, *others = ranks.rank_values("(scheduler.get_last_lr(), scaler.state_dict(), scheduler.last_epoch)")
    assert others == [first, first]
    ranks.run("%%ranks\ndel parts, scheduler, scaler")


@pytest.mark.parametrize(
    "blocker",
    [
        "train(model, optimizer, range(5000))",
        "torch.ones(1 << 22).to(device)",
        "torch.ones(9, device=device).erfinv().cumsum(0).sort()",
        "torch.ones(9, device=device).cpu()",
        "torch.empty(1 << 28, device=device); torch.cuda.empty_cache()",
        "torch.save(model.state_dict(), f'{rank}.pt')",
    ],
    ids=["full_queue", "pageable_copy", "kernel_loading", "copy_back", "freeing", "saving"],
)
def test_a_rank_that_is_blocked_inside_the_driver_is_rescued(ranks, backend, blocker):
    if backend != "nccl":
        pytest.skip("only a GPU has a driver")
    ranks.run(
        """
        %%ranks
        model, optimizer = build("ddp")
        train(model, optimizer, range(12))  # DDP waits for the GPU in its first ten steps, to time them.
        def state():
            return [t.tolist() for p in model.parameters() for t in (p, *optimizer.state[p].values())]
        """
    )
    step = "model(torch.rand(8, 9, device=device)).sum().backward(); optimizer.step()"
    ranks.run(f"%%ranks\n{step}\nbefore = state()")
    error = hang_and_abort(ranks, f"%%ranks\nif rank != 1: {step}; {step}; {blocker}")
    assert "optimizer steps were undone" in error, error
    assert ranks.rank_values("state() == before") == [True] * 3


def test_a_healthy_job_that_works_off_a_long_queue_is_rescued(ranks, backend):
    if backend != "nccl":
        pytest.skip("only a GPU has a queue")
    ranks.run("%%ranks\nmodel, optimizer = build('ddp')\ntrain(model, optimizer, range(12))")
    code = """
        %%ranks
        x = torch.ones(1, device=device)
        model(torch.rand(8, 9, device=device)).sum().backward(); dist.all_reduce(x); torch.cuda._sleep(1)
        for _ in range(40):
            torch.cuda._sleep(500_000_000); dist.all_reduce(x)
        optimizer.step()
        print(f"rank {rank} has queued", flush=True)
        torch.ones(1 << 22).to(device)
    """
    cell = ranks.begin(code)
    for rank in range(3):
        cell.wait_for_text(f"rank {rank} has queued")
    assert ranks.monitor().abort()["stuck"] == []
    assert cell.wait().error_name == "Aborted"
    print(cell.error)
    assert "could not" not in cell.error


def test_a_replica_that_is_one_step_behind_is_repaired(ranks):
    ranks.run("%%ranks\nmodel, optimizer = build('ddp')\ntrain(model, optimizer, range(2))")
    error = hang_and_abort(
        ranks,
        """
        %%ranks
        model(torch.rand(8, 9, device=device)).sum().backward()
        if rank != 0:
            optimizer.step()
            dist.barrier()
        """,
    )
    assert "On rank 0, `model` and its optimizers are now as on rank 1" in error
    assert "differ" not in error
    ranks.run("%%ranks\ntrain(model, optimizer, range(2))")
    state = "[(p.sum().item(), optimizer.state[p]['step'].item()) for p in model.parameters()]"
    first, *others = ranks.rank_values(state)
    assert others == [first, first]
    assert first[0][1] == 5


def test_a_rank_inside_an_optimizers_closure_is_freed(ranks):
    ranks.run("%%ranks\nmodel, optimizer = build('ddp')\ntrain(model, optimizer, range(2))")
    code = """
        %%ranks
        import functools, time
        def closure(batch):
            loss = model(batch).sum()
            time.sleep(600) if rank == 1 else loss.backward()
            loss.item()
        optimizer.step(closure=functools.partial(closure, torch.rand(8, 9, device=device)))
    """
    error = hang_and_abort(ranks, code)
    assert "half done" not in error
    assert "differ" not in error


def test_training_resumes_after_one_rank_evaluated_alone(ranks):
    ranks.run("%%ranks\nmodel, optimizer = build('ddp')\ntrain(model, optimizer, range(3))")
    code = """
        %%ranks
        with torch.set_grad_enabled(rank != 0):
            loss = model(torch.rand(8, 9, device=device)).sum()
        if rank: loss.backward()
    """
    hang_and_abort(ranks, code)
    ranks.run("%%ranks\ntrain(model, optimizer, range(1))")


def test_a_half_done_step_is_reported_and_its_model_repaired(ranks, backend):
    if backend != "gloo":
        pytest.skip("on NCCL the step is only queued, and is undone")
    ranks.run(
        """
        %%ranks
        from torch.distributed.optim import ZeroRedundancyOptimizer
        model, _ = build("ddp")
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
        model(torch.rand(8, 9)).sum().backward()
        """
    )
    error = hang_and_abort(ranks, "%%ranks\nif rank: optimizer.step()")
    assert "half done" in error
    assert "On ranks 1, 2, `model` is now as on rank 0" in error
    assert len(set(ranks.rank_values("sum(p.sum().item() for p in model.parameters())"))) == 1


@pytest.mark.parametrize("spoil", ["optimizer.zero_grad()", "model[0].bias.grad.mul_(torch.nan)"])
def test_shards_that_cannot_catch_up_are_reported(ranks, spoil):
    ranks.run("%%ranks\nmodel, optimizer = build('fsdp')\ntrain(model, optimizer, range(1))")
    code = f"""
        %%ranks
        model(torch.rand(8, 9, device=device)).sum().backward()
        if rank: optimizer.step(); dist.barrier()
        else: {spoil}
    """
    assert "`optimizer` has not taken the same number of steps" in hang_and_abort(ranks, code)
    ranks.run("%%ranks\ndel model, optimizer")


def test_subgroups_and_meshes_work_on_and_written_variables_are_named(ranks):
    ranks.run(
        """
        %%ranks
        from torch.distributed.tensor import Shard, distribute_tensor
        pair, everyone = dist.new_group([0, 2]), dist.new_group()
        sharded = distribute_tensor(torch.arange(6.0, device=device), mesh, [Shard(0)])
        totals, untouched = {"loss": torch.ones(8, device=device)}, torch.ones(8, device=device)
        dist.all_reduce(untouched, group=everyone)
        """
    )
    error = hang_and_abort(ranks, "%%ranks\nif rank: dist.all_reduce(totals['loss'][2:], group=everyone)")
    assert "`totals['loss']` on ranks 1, 2" in error
    assert "untouched" not in error
    ranks.run("%%ranks\nby_user = {'hf_ZqXvKp': torch.ones(8, device=device)}")
    error = hang_and_abort(ranks, "%%ranks\nif rank: dist.all_reduce(*by_user.values(), group=everyone)")
    assert "`by_user['***']` on ranks 1, 2" in error
    all_reduce_works(ranks, "everyone")
    ranks.run("%%ranks 0,2\ndist.all_reduce(untouched, group=pair)\nassert untouched[0] == 6")
    assert ranks.rank_values("sharded.full_tensor().sum().item()") == [15] * 3
    all_reduce_works(ranks, "dist.new_group()")


def test_the_wrong_result_of_a_freed_call_is_never_seen(ranks):
    ranks.run("%%ranks\nseen = None")
    code = """
        %%ranks
        x = torch.ones(1, device=device)
        try:
            if rank: dist.all_reduce(x); seen = x.item()
        except Exception:
            seen = "swallowed"
    """
    hang_and_abort(ranks, code)
    assert ranks.rank_values("seen") == [None] * 3


@pytest.mark.parametrize(
    "stuck",
    [
        "dist.recv(torch.ones(1, device=device), 0)",
        "dist.batch_isend_irecv([dist.P2POp(dist.irecv, torch.ones(1, device=device), 0)])[0].wait()",
        "dist.new_group()",
        "dist.group.WORLD.split_group([0, 1, 2])",
        "dist.all_gather_object([None] * 3, rank)",
    ],
    ids=["recv", "batch", "new_group", "split", "objects"],
)
def test_ranks_are_freed_wherever_they_wait(ranks, stuck):
    hang_and_abort(ranks, f"%%ranks\nif rank: {stuck}")
    all_reduce_works(ranks)
    all_reduce_works(ranks, "dist.new_group()")


def test_aborting_twice_is_harmless(ranks):
    hang_and_abort(ranks, "%%ranks\nif rank: dist.barrier()")
    assert ranks.monitor().abort()["stuck"] == []
    assert ranks.monitor().abort()["stuck"] == []
    all_reduce_works(ranks)


def test_a_rank_that_waits_to_make_a_communicator_is_freed(ranks, backend):
    """Last, since it replaces the world by one that is bound to no device."""
    ranks.run(
        f"""
        %%ranks
        dist.barrier()
        dist.destroy_process_group()
        store = "file://{ranks.folder}/store"
        dist.init_process_group({backend!r}, store, rank=rank, world_size=world_size)
        """
    )
    hang_and_abort(ranks, "%%ranks\nif rank != 2: dist.all_reduce(torch.ones(1, device=device))")
    hang_and_abort(ranks, "%%ranks\nif rank == 0: dist.recv(torch.ones(1, device=device), 2)")
    all_reduce_works(ranks)
