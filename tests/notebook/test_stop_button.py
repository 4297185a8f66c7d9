"""Stopping healthy training, by the button or by one rank's exception, leaves the model as it should be."""

import random

import pytest

from tests.support.hangs import hang_and_abort
from tests.support.waiting import wait_for

SETUP = """
%%ranks
import contextlib, copy, gc, os, time
from types import SimpleNamespace
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
mesh = init_device_mesh(device.type, (world_size,))

def build(kind):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(9, 33), nn.BatchNorm1d(33), nn.Dropout(0.1), nn.Linear(33, 3)).to(device)
    if kind == "fsdp2":
        for part in (model[0], model[3], model):
            fully_shard(part, mesh=mesh)
    elif kind == "fsdp1":
        policy = ModuleWrapPolicy([nn.Linear])
        model = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=device)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(1 + rank)
    run = SimpleNamespace(kind=kind, model=model, steps=0)
    run.optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    run.scheduler = torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.999)
    run.ema = [] if "fsdp" in kind else [each.detach().clone() for each in model.parameters()]
    return run

def step(run, at=lambda place: None):
    parts = 3 if run.kind == "accumulating" else 1
    for part in range(parts):
        batch = torch.randn(8, 9, device=device)
        at("batch")
        with run.model.no_sync() if part < parts - 1 else contextlib.nullcontext():
            loss = run.model(batch).square().mean()
            at("forward")
            loss.backward()
    at("backward")
    if run.kind == "manual":
        with torch.no_grad():
            for parameter in run.model.parameters():
                parameter -= 0.01 * parameter.grad
    else:
        for optimizer in [run.optimizer]:
            optimizer.step()
        at("step")
        run.scheduler.step()
    for average, parameter in zip(run.ema, run.model.parameters()):
        average.lerp_(parameter.detach(), 0.1)
    run.model.zero_grad()
    run.steps += 1

def values(run):
    tensors = [*run.model.parameters(), *run.ema, *(run.model.buffers() if rank == 0 else ())]
    return [getattr(each, "_local_tensor", each).tolist() for each in tensors], run.scheduler.get_last_lr()

def is_as_if_never_stopped(run, steps):
    mine, twin = values(run), build(run.kind)
    for _ in range(steps):
        step(twin)
    return values(twin) == mine

def announce():
    if rank == 0:
        open("going", "w").close()
"""
LOOPS = [
    "while True: step(run)",
    "for epoch in range(10**9):\n    for _ in range(7):\n        step(run)",
    "def train():\n    while True:\n        with torch.enable_grad():\n            step(run)\ntrain()",
]


@pytest.fixture(scope="module", autouse=True)
def _setup(shared_notebook):
    shared_notebook.run(SETUP)


def begin_loop(ranks, code):
    going = ranks.folder / "going"
    going.unlink(missing_ok=True)
    cell = ranks.begin(f"%%ranks\n{code}")
    wait_for(lambda: going.exists() or cell.done)
    return cell


def interrupt_at_random(ranks, kind, times):
    """Each interrupt comes once the ranks have issued a random number of operations."""
    chance, monitor = random.Random(kind), ranks.monitor()
    before = monitor.status()["abort"]
    ranks.run(f"%%ranks\nrun = None; gc.collect()\nrun = build({kind!r})")
    for number in range(times):
        code = LOOPS[number % len(LOOPS)].replace("step(run)", "go()")
        announcing = f"until = run.steps + {chance.randrange(1, 9)}\ndef go():\n"
        announcing += (
            "    step(run, lambda place: run.steps == until and place == 'forward' and announce())\n"
        )
        cell = begin_loop(ranks, announcing + code)
        ranks.interrupt()
        assert cell.wait().error_name == "KeyboardInterrupt", cell.text + cell.error
        assert "stopped at the end of a training step" in cell.error, cell.text + cell.error
    ranks.run("%%ranks\nstep(run)")
    assert len(set(ranks.rank_values("run.steps"))) == 1
    # This takes all the steps again.
    again = ranks.begin("%%ranks\nassert is_as_if_never_stopped(run, run.steps)").wait(
        timeout=120 + 3 * times
    )
    assert again.reply["status"] == "ok", again.error
    assert monitor.status()["abort"] == before


@pytest.mark.parametrize("kind", ["ddp", "accumulating", "fsdp2", "fsdp1"])
def test_interrupted_training_goes_on_as_if_it_had_never_stopped(ranks, kind):
    interrupt_at_random(ranks, kind, 4)


@pytest.mark.full
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_so_it_does_over_many_interrupts(ranks, backend, kind):
    interrupt_at_random(ranks, kind, 200 if backend == "gloo" else 30)


def test_a_loop_with_no_optimizer_stops_between_its_iterations(ranks):
    ranks.run(
        "%%ranks\nrun = build('manual')\nrun.optimizer = run.scheduler = optimizer = None; gc.collect()"
    )
    cell = begin_loop(ranks, "while True:\n    step(run)\n    announce()")
    ranks.interrupt()
    assert "stopped at the end of a training step" in cell.wait().error
    first, *others = ranks.rank_values("(run.steps, run.model.module[0].weight.tolist())")
    assert others == [first, first]


def test_a_cell_that_catches_the_interrupt_is_left_alone_until_the_next(ranks):
    code = """
run = build("ddp")
try:
    while True: step(run); announce()
except KeyboardInterrupt:
    print("saving", flush=True)
    time.sleep(5 if rank == 0 else 0)  # Longer than ranks may be idle.
    dist.barrier()
    print("saved", flush=True)
time.sleep(600)"""
    cell = begin_loop(ranks, code)
    ranks.interrupt()
    cell.wait_for_text("saved")
    ranks.interrupt()
    assert cell.wait().error_name == "KeyboardInterrupt"
    assert ranks.rank_values("is_as_if_never_stopped(run, run.steps)") == [True] * 3


def test_ranks_that_have_gone_on_to_something_else_are_interrupted(ranks):
    cell = begin_loop(ranks, "run = build('ddp')\nstep(run)\ndist.barrier()\nannounce()\ntime.sleep(600)")
    ranks.interrupt()
    assert cell.wait().error_name == "KeyboardInterrupt"
    assert "time.sleep(600)" in cell.error


def test_an_interrupt_is_not_lost_when_the_cell_ends_first(ranks):
    code = """
run = build("ddp")
from nbflight.protocol import stop_file
from nbflight.rank import session
def hold(place):
    while place == "forward" and orders.order().state != stop_file.ORDERED:
        announce(); time.sleep(0.01)
with contextlib.closing(stop_file.StopFile(session.active[0].folder.path)) as orders:
    step(run, hold)"""
    cell = begin_loop(ranks, code)
    ranks.interrupt()
    assert cell.wait().error_name == "KeyboardInterrupt"
    assert ranks.rank_values("is_as_if_never_stopped(run, 1)") == [True] * 3


@pytest.mark.parametrize("kind", ["ddp", "fsdp2", "fsdp1"])
def test_an_interrupt_in_the_middle_of_a_slow_pass_drops_that_step(ranks, kind):
    code = f"""
run = build({kind!r})
for _ in range(3): step(run)
def dawdle(*_):
    dist.barrier(); announce(); time.sleep(600)
last = list(run.model.modules())[-1]
hook = last.register_forward_hook(dawdle)
step(run)"""
    cell = begin_loop(ranks, code)
    ranks.interrupt()
    assert "The unfinished step was dropped" in cell.wait().error
    ranks.run("%%ranks\nhook.remove()\nfor _ in range(3): step(run)")
    assert ranks.rank_values("is_as_if_never_stopped(run, 6)") == [True] * 3


def test_an_optimizers_step_is_never_cut_short(ranks):
    code = """
class Slow(torch.optim.SGD):
    def step(self):
        announce()
        for parameter in self.param_groups[0]["params"]:
            parameter.data += 1
            time.sleep(1)
weights = [torch.zeros(1, requires_grad=True) for _ in range(2)]
Slow(weights).step()
time.sleep(600)"""
    cell = begin_loop(ranks, code)
    ranks.interrupt()
    assert cell.wait().error_name == "KeyboardInterrupt"
    assert set(ranks.rank_values("(weights[0] - weights[1]).item()")) == {0}


SWITCHING = """
run = build("ddp")
stream = torch.cuda.Stream() if device.type == "cuda" else None
dist.barrier(); announce()
while True:
    with torch.no_grad(), torch.autocast(device.type), torch.cuda.stream(stream), run.model.no_sync():
        pass
"""


@pytest.mark.parametrize("how", ["KeyboardInterrupt", "Aborted"])
def test_no_mode_is_left_on_by_a_stop_that_comes_while_it_is_switched(ranks, how):
    for _ in range(2):
        cell = begin_loop(ranks, SWITCHING)
        ranks.monitor().abort() if how == "Aborted" else ranks.interrupt()
        assert cell.wait().error_name == how, cell.text + cell.error
        modes = "torch.is_grad_enabled(), run.model.require_backward_grad_sync"
        others = (
            "torch.is_autocast_enabled(device.type), bool(stream) and torch.cuda.current_stream() == stream"
        )
        assert ranks.rank_values(f"({modes}, {others})") == [(True, True, False, False)] * 3


RAISING = """
    %%ranks
    def fail(place):
        assert (rank, run.steps, place) != ({rank}, 3, {place!r})
    while run.steps < {until}: step(run, fail)
"""


@pytest.mark.parametrize("kind", ["ddp", "fsdp2", "fsdp1"])
@pytest.mark.parametrize(("place", "culprit"), [("batch", 0), ("forward", 1), ("backward", 0), ("step", 2)])
def test_one_ranks_exception_while_the_others_go_on(ranks, kind, place, culprit):
    ranks.run(f"%%ranks\nrun = None; gc.collect()\nrun = build({kind!r})")
    error = hang_and_abort(ranks, RAISING.format(rank=culprit, place=place, until=9), "raised")
    assert "differ" not in error
    assert "not taken" not in error
    assert "`run.steps` is not the same" in error or place in ("batch", "forward")
    ranks.run("%%ranks\nfor _ in range(3): step(run)")
    done = 3 if place in ("batch", "forward") else 4
    assert ranks.rank_values(f"is_as_if_never_stopped(run, {done + 3})") == [True] * 3


def test_a_counter_is_named_though_one_rank_raised_before_the_cell_first_changed_it(ranks):
    ranks.run("%%ranks\nrun = None; gc.collect()\nrun = build('ddp')\nfor _ in range(3): step(run)")
    error = hang_and_abort(ranks, RAISING.format(rank=2, place="step", until=9), "raised")
    assert "`run.steps` is not the same" in error


@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_one_ranks_exception_in_the_last_step_needs_no_abort(ranks, kind):
    ranks.run(f"%%ranks\nrun = None; gc.collect()\nrun = build({kind!r})")
    cell = ranks.fail(RAISING.format(rank=1, place="backward", until=4))
    assert cell.error_name == "RankError"
    assert "`run.scheduler` is now as on rank 0" in cell.error
    ranks.run("%%ranks\nfor _ in range(3): step(run)")
    assert ranks.rank_values("is_as_if_never_stopped(run, 7)") == [True] * 3


def test_an_error_on_every_rank_leaves_the_gradients_to_be_looked_at(ranks):
    ranks.run("%%ranks\nrun = build('ddp')")
    assert "dropped" not in ranks.fail("%%ranks\nstep(run, lambda place: 1 / (place != 'backward'))").error
    assert ranks.rank_values("run.model.module[0].weight.grad is not None") == [True] * 3
