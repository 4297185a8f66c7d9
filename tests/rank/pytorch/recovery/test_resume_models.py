"""Abort and go on, with the less usual things that people do to a model."""

import pytest

from tests.support.hangs import hang_and_abort

SETUP = """
%%ranks
import copy, gc, time
import torch._dynamo  # DDP would, in a cell whose first suspicion is aborted.
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
def layers(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(9, 33), nn.Tanh(), nn.Linear(33, 33), nn.Linear(33, 3)).to(device)
def train(model, optimizer, steps):
    for step in steps:
        batch = torch.sin(torch.arange(72.0, device=device) * (1 + step + 10 * rank)).view(8, 9)
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [parameter.tolist() for parameter in model.parameters()]
"""
HANG = "%%ranks\nif rank: dist.barrier()"


@pytest.fixture(scope="module", autouse=True)
def _setup(shared_notebook):
    shared_notebook.run(SETUP)


@pytest.fixture(autouse=True)
def _no_models_left(ranks):
    ranks.run("%%ranks\nmodel = optimizer = net = ema = trainer = None; gc.collect()")


@pytest.mark.full
def test_a_layer_that_is_frozen_at_the_abort_is_synchronised_once_it_thaws(ranks):
    ranks.run(
        """
        %%ranks
        model = DDP(layers(), find_unused_parameters=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        ema = copy.deepcopy(model).requires_grad_(False)
        net = DDP(nn.Embedding(4, 4, sparse=device.type == "cpu").to(device))
        model.module[0].requires_grad_(False)
        train(model, optimizer, range(2))
        """
    )
    assert "could not" not in hang_and_abort(ranks, HANG)
    assert ranks.rank_values("model.module[0].weight.requires_grad") == [False] * 3
    first, *others = ranks.rank_values("train(model.requires_grad_(True), optimizer, range(2))")
    assert others == [first, first]


def test_parameters_that_ddp_ignores_are_neither_compared_nor_repaired(ranks):
    ranks.run(
        """
        %%ranks
        net = layers(seed=rank)
        DDP._set_params_and_buffers_to_ignore_for_model(net, ["3.weight", "3.bias"])
        model = DDP(net)
        optimizer = torch.optim.Adam(model.parameters())
        train(model, optimizer, range(1))
        """
    )
    own = "(net[3].weight.tolist(), optimizer.state[net[3].weight]['exp_avg'].tolist())"
    before = ranks.rank_values(own)
    assert "differ" not in hang_and_abort(ranks, HANG)
    ranks.run("%flight repair --from 0")
    assert ranks.rank_values(own) == before


def test_later_aborts_do_not_change_the_order_of_sums(ranks):
    ranks.run(
        """
        %%ranks
        net, model = DDP(layers()), DDP(layers())
        expected = train(net, torch.optim.Adam(net.parameters(), 0.05), range(9))
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        train(model, optimizer, range(4))
        """
    )
    hang_and_abort(ranks, HANG)
    ranks.run("%flight abort")
    ranks.run("%%ranks\ntrain(model, optimizer, range(4, 7))")
    hang_and_abort(ranks, HANG)  # `net` is built like `model`, and has been idle since the first abort.
    assert ranks.rank_values("train(model, optimizer, range(7, 9)) == expected") == [True] * 3


def test_every_rank_names_what_was_being_written_despite_a_model_on_a_destroyed_group(ranks):
    ranks.run(
        """
        %%ranks
        from torch.distributed import _functional_collectives as functional
        model = DDP(layers(), process_group=dist.new_group())
        dist.destroy_process_group(model.process_group)
        plain = torch.ones(3, device=device)
        functional.all_reduce(plain, "sum", dist.group.WORLD) + 1
        """
    )
    code = """
        %%ranks
        if rank:
            result = functional.all_reduce(plain, "sum", dist.group.WORLD)
            dist.all_reduce(plain, async_op=True).wait()
    """
    error = hang_and_abort(ranks, code)
    assert "Do not trust `plain`, `result` on ranks 1, 2" in error
    assert "backward" not in error


def test_a_hooks_state_and_a_half_done_step_of_lbfgs_are_reported(ranks):
    ranks.run(
        """
        %%ranks
        from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
        model, calls = DDP(layers()), []
        model.register_comm_hook(PowerSGDState(None), powerSGD_hook)
        optimizer = torch.optim.LBFGS(model.parameters(), 0.1)
        def closure():
            calls.append(None)
            if (len(calls), rank) == (3, 1): time.sleep(600)
            loss = model(torch.ones(2, 9, device=device)).square().mean()
            loss.backward()
            return loss
        """
    )
    error = hang_and_abort(ranks, "%%ranks\noptimizer.step(closure)")
    assert "On ranks 0-2, the abort came inside an optimizer's step" in error
    assert "model (its communication hook keeps state" in error


def test_a_pipeline_resumes_from_the_middle_of_a_step(ranks):
    ranks.run(
        """
        %%ranks
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B
        torch.manual_seed(rank)
        part, calls = nn.Linear(4, 4).to(device), []
        schedule = Schedule1F1B(PipelineStage(part, rank, 3, device), 4, nn.MSELoss())
        def step():
            batch, losses = torch.arange(32.0, device=device).view(8, 4), []
            part.zero_grad()
            schedule.step(*[batch][: rank == 0], **({"target": batch, "losses": losses} if rank == 2 else {}))
            return [loss.item() for loss in losses], part.weight.grad.tolist()
        step()
        expected = step()
        def dawdle(*_):
            calls.append(None)
            if (len(calls), rank) == (3, 1): time.sleep(600)
        part.register_forward_hook(dawdle)
        """
    )
    hang_and_abort(ranks, "%%ranks\nstep()")
    assert ranks.rank_values("step() == expected") == [True] * 3


def test_models_deep_inside_other_objects_are_repaired_with_their_averages(ranks):
    ranks.run(
        """
        %%ranks
        from types import SimpleNamespace
        from torch.optim.swa_utils import AveragedModel
        def make():
            inner = SimpleNamespace(model=DDP(layers()))
            inner.wrapper = {"inner": [torch.optim.Adam(inner.model.parameters())]}
            inner.average = AveragedModel(inner.model.module)
            inner.average.update_parameters(inner.model.module)
            inner.own = [torch.full_like(each, rank) for each in inner.model.parameters()]
            return SimpleNamespace(a=SimpleNamespace(b=[SimpleNamespace(c=inner)]))
        trainer = make()
        get = lambda: trainer.a.b[0].c
        get().model(torch.ones(2, 9, device=device)).sum().backward()
        """
    )
    step = "get().wrapper['inner'][0].step(); get().average.update_parameters(get().model.module)"
    error = hang_and_abort(ranks, f"%%ranks\nif rank: {step}; dist.barrier()")
    assert "On rank 0, `trainer.a.b[0].c.model` and its optimizers are now as on rank 1" in error
    assert "On rank 0, `trainer.a.b[0].c.average` is now as on rank 1" in error
    averages = "[each.tolist() for each in get().average.state_dict().values()]"
    first, *others = ranks.rank_values(
        f"(train(get().model, get().wrapper['inner'][0], range(2)), {averages})"
    )
    assert others == [first, first]
    assert ranks.rank_values("get().own[0].max().item()") == [0, 1, 2]


def test_replicas_that_are_meant_to_differ_are_left_alone(ranks):
    ranks.run(
        """
        %%ranks
        model = DDP(layers())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with model.no_sync():
            before = train(model, optimizer, range(3 + (rank > 0)))
        """
    )
    assert "model" not in hang_and_abort(ranks, HANG)
    assert ranks.rank_values("train(model, optimizer, ()) == before") == [True] * 3


def test_a_step_into_nan_is_not_copied_to_the_rank_that_refused_it(ranks):
    code = """
        %%ranks
        model = DDP(layers())
        optimizer = torch.optim.Adam(model.parameters())
        before = train(model, optimizer, range(2))
        model(torch.full((2, 9), torch.nan, device=device)).sum().backward()
        if rank != 2: optimizer.step(); dist.barrier()
    """
    assert "On ranks 0, 1, `model` and its optimizers are now as on rank 2" in hang_and_abort(ranks, code)
    assert ranks.rank_values("train(model, optimizer, ()) == before") == [True] * 3


def test_tensors_outside_the_model_are_kept_and_what_moved_on_is_named(ranks, backend):
    ranks.run(
        """
        %%ranks
        model = DDP(layers())
        optimizer = torch.optim.Adam(model.parameters())
        ema = [each.detach().clone() for each in model.parameters()]
        class Meter:
            total = torch.zeros((), device=device)
        progress = {"steps": 0, "epochs": 3}
        batches, done = iter(torch.utils.data.DataLoader(range(99))), 0
        def step(leave=False):
            global done, doubled
            next(batches)
            loss = model(torch.rand(8, 9, device=device)).square().mean()
            if leave: return
            loss.backward(); optimizer.step(); optimizer.zero_grad()
            for average, parameter in zip(ema, model.parameters()):
                average.data.mul_(0.9).add_(parameter.data, alpha=0.1)
            Meter.total += loss.detach()
            doubled = model.module[0].bias.detach() * 2 + done
            done += 1; progress["steps"] += 1
        for _ in range(12): step()
        def state():
            return [each.tolist() for each in (*ema, Meter.total)]
        before = state()
        """
    )
    error = hang_and_abort(ranks, "%%ranks\nfor _ in range(1 if rank == 1 else 2): step(leave=rank == 1)")
    assert ranks.rank_values("state() == before") == [True] * 3
    assert "`batches` has already yielded the dropped step's batch" in error
    assert "ema" not in error
    assert "Meter" not in error
    assert ("Do not trust `doubled` on ranks 0, 2" in error) == (backend == "nccl")
    assert ("`done` is 14 and was 12" in error) == (backend == "nccl")
    assert ("`progress['steps']` is 14 and was 12" in error) == (backend == "nccl")
    assert "epochs" not in error


def test_a_tensor_that_is_made_behind_the_hang_is_not_overwritten(ranks, backend):
    if backend != "nccl":
        pytest.skip("only a GPU has a queue")
    ranks.run("%%ranks\nx = torch.ones(1, device=device)\ntorch.full((999,), 7.0, device=device);")
    hang_and_abort(
        ranks, "%%ranks\nif rank: dist.all_reduce(x)\nfresh = torch.full((999,), 3.0, device=device)"
    )
    assert ranks.rank_values("fresh.unique().tolist()") == [[3]] * 3


def test_pinned_tensors_are_kept_from_queued_transfers(ranks, backend):
    if backend != "nccl":
        pytest.skip("only a GPU has a queue")
    ranks.run(
        """
        %%ranks
        x, kept, plain = torch.ones(9, device=device), torch.zeros(9, pin_memory=True), torch.zeros(9)
        x.to("cpu", non_blocking=True); torch.cuda.synchronize()  # Pinning memory behind a hang would block.
        """
    )
    code = """
        %%ranks
        if rank: dist.all_reduce(x); kept.copy_(x, non_blocking=True); late = x.to("cpu", non_blocking=True)
        plain += 1
    """
    error = hang_and_abort(ranks, code)
    assert ranks.rank_values("(kept.sum().item(), plain.sum().item())") == [(0, 9)] * 3
    assert "`kept`" not in error
    assert "Do not trust `late` on ranks 1, 2" in error


def test_tensors_that_do_not_fit_are_named(ranks, backend):
    if backend != "nccl":
        pytest.skip("only a GPU is rescued")
    ranks.run(
        """
        %%ranks
        from unittest import mock
        limit = mock.patch("nbflight.rank.abort.host_memory.free_bytes", lambda: 3 << 26)
        small, large = torch.ones(9, device=device), torch.ones(1 << 25, device=device)
        x = torch.ones(1, device=device)
        small.add_(0), limit.start()
        """
    )
    error = hang_and_abort(ranks, "%%ranks\nif rank: dist.all_reduce(x); small.add_(1)")
    ranks.run("%%ranks\nlimit.stop(); del large")
    assert "no room or time to rescue `large` on ranks 1, 2" in error
    assert ranks.rank_values("small[0].item()") == [1] * 3


def test_a_loader_that_was_left_in_the_middle_of_a_message_serves_the_next_epoch(ranks):
    code = """
        %%ranks
        class Slow:
            def __reduce__(self): return (load, ())
        def load():
            if is_slow and rank == 0: time.sleep(600)
        is_slow = True
        options = dict(num_workers=1, persistent_workers=True, multiprocessing_context="fork")
        loader = torch.utils.data.DataLoader([Slow()] * 4, None, **options)
        list(loader)
        first = loader._iterator
        dist.barrier()
    """
    hang_and_abort(ranks, code)
    assert ranks.rank_values("loader._iterator is None") == [True, False, False]
    ranks.run("%%ranks\nis_slow = False\nassert len(list(loader)) == 4\nloader = first = None")


def test_a_loops_variable_does_not_pair_different_models(ranks):
    ranks.run("%%ranks\nnet = [DDP(layers(seed)) for seed in range(2)]\nmodel = net[rank % 2]")
    weights = "[each.module[0].weight.tolist() for each in net]"
    before = ranks.rank_values(weights)
    assert "differ" not in hang_and_abort(ranks, HANG)
    ranks.run("%flight repair --from 0")
    assert ranks.rank_values(weights) == before
