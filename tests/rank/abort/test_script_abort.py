"""Abort in a program that is not one of a notebook's ranks."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.hangs import wait_for_finding
from tests.support.scripts import START, Scripts
from tests.support.waiting import wait_for


def abort_the_sleeper(job):
    """Once rank 1 sleeps while rank 0 waits for it. Returns the ranks that stay stuck."""
    monitor = job.monitor()
    wait_for(lambda: "time.sleep(600)" in monitor.status()["verdict"], "the sleeping rank to be named")
    assert wait_for_finding(monitor, "missing")["culprits"] == [1]
    return monitor.abort()["stuck"]


def test_a_script_that_catches_the_abort_goes_on(tmp_path, backend):
    code = """
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1, bias=False).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=1)
def step():
    model(torch.ones(2, device=device)).sum().backward()
    optimizer.step(); optimizer.zero_grad()
    return model.module.weight.sum().item()
step(); step(); before = step()
try:
    time.sleep(600) if rank else step()
except nbflight.Aborted as error:
    print("caught:", error)
print("moved by", round(before - step(), 3))
dist.destroy_process_group()
"""
    with Scripts(tmp_path, START + code, 2, BACKEND=backend, NBFLIGHT_STALL_AFTER="1") as job:
        assert abort_the_sleeper(job) == []
        assert job.wait() == [0, 0]
        for rank in range(2):
            assert "caught:" in job.output(rank)
            assert "moved by 2.0" in job.output(rank)


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("runsc") or os.geteuid() != 0, reason="needs gVisor's runsc, and root")
def test_gloo_is_aborted_under_gvisor():
    test = f"{__file__}::{test_a_script_that_catches_the_abort_goes_on.__name__}[gloo]"
    sandbox = ["runsc", "--network=none", "--ignore-cgroups", "do"]
    # By name, gVisor's loopback gives one rank an IPv4 address and another an IPv6 address.
    environment = os.environ | {"GLOO_SOCKET_IFNAME": ""}
    command = [*sandbox, sys.executable, "-m", "pytest", "-q", test]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert "1 passed" in result.stdout, result.stdout + result.stderr


def test_an_abort_leaves_no_mode_on_in_a_rank_that_was_switching_it(tmp_path, backend):
    code = """
try:
    print("looping")
    while True:
        with torch.no_grad(), torch.autocast(device.type): pass
except nbflight.Aborted:
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled(device.type)
"""
    with Scripts(tmp_path, START + code, 3, BACKEND=backend) as job:
        for rank in range(3):
            job.wait_for_output("looping", rank)
        assert job.monitor().abort()["stuck"] == []
        assert job.wait() == [0, 0, 0]


LIBRARY = """
import sys, time
print("importing")
while IS_STUCK or not sys.gettrace():  # The tracer shows that an exception is waiting.
    if not IS_STUCK:
        sys.modules[f"library.part{len(sys.modules)}"] = sys
    time.sleep(0.01)
IS_WHOLE = True
"""


def test_an_abort_lets_a_librarys_import_finish_unless_it_is_stuck(tmp_path, backend):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "library.py").write_text(LIBRARY)
    code = """
import builtins
builtins.IS_STUCK = rank == 1
sys.path.append(os.path.abspath("site-packages"))
try:
    import library
    time.sleep(600)
except nbflight.Aborted:
    assert hasattr(sys.modules.get("library"), "IS_WHOLE") != IS_STUCK
"""
    with Scripts(tmp_path, START + code, 2, BACKEND=backend) as job:
        for rank in range(2):
            job.wait_for_output("importing", rank)
        assert job.monitor().abort()["stuck"] == []
        assert job.wait() == [0, 0]


@pytest.mark.full
def test_a_scripts_replicas_are_compared_and_repaired(tmp_path, backend):
    code = """
def main():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1, bias=False).to(device))
    optimizer = torch.optim.Adam(model.parameters())
    def step(leave=False):
        model(torch.rand(2, device=device)).sum().backward()
        if leave: time.sleep(600)
        optimizer.step(); optimizer.zero_grad()
        return model.module.weight.tolist()
    step(); step()
    try:
        step(leave=rank == 1); step()
    except nbflight.Aborted:
        pass
    print("weights", step(), optimizer.state[model.module.weight]["step"])
main()
"""
    with Scripts(tmp_path, START + code, 2, BACKEND=backend, NBFLIGHT_STALL_AFTER="1") as job:
        assert abort_the_sleeper(job) == []
        assert job.wait() == [0, 0]
        assert "On rank 1, `model` and its optimizers are now as on rank 0" in job.output(1)
        (line,) = {line for rank in range(2) for line in job.output(rank).splitlines() if "weights" in line}
        assert "tensor(4.)" in line


SHARDED = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)).to(device)
if KIND == "fsdp1":
    model = FullyShardedDataParallel(model, device_id=device)
else:
    mesh = init_device_mesh(device.type, (2,))
    for part in model if KIND == "several_roots" else [model]:
        fully_shard(part, mesh=mesh)
optimizer = torch.optim.Adam(model.parameters())
def step(leave=False):
    model(torch.rand(2, 4, device=device)).sum().backward()
    if leave: time.sleep(600)
    optimizer.step(); optimizer.zero_grad()
    torch.ones(1, device=device).item()
step(); step()
try:
    if IS_BEHIND: step(leave=rank == 1)
    time.sleep(600) if rank else step()
except nbflight.Aborted:
    pass
step(); step()
"""


@pytest.mark.parametrize(
    ("kind", "is_behind"),
    [
        ("fsdp2", True),
        *(
            pytest.param(*each, marks=pytest.mark.full)
            for each in [("fsdp2", False), ("fsdp1", True), ("several_roots", True)]
        ),
    ],
)
def test_a_scripts_shards_from_different_steps_are_reported_once(tmp_path, backend, kind, is_behind):
    code = f"{START}KIND, IS_BEHIND = {kind!r}, {is_behind}{SHARDED}"
    with Scripts(tmp_path, code, 2, BACKEND=backend, NBFLIGHT_STALL_AFTER="1") as job:
        assert abort_the_sleeper(job) == []
        assert job.wait() == [0, 0]
        for rank in range(2):
            assert job.output(rank).count("(rank 0: 3; rank 1: 2), so the shards") == is_behind


@pytest.mark.full
def test_pytorchs_watchdog_spares_a_waiting_rank_that_is_slow_to_cut(tmp_path, backend):
    code = """
from nbflight.rank import session
x, world = torch.ones(1, device=device), session.active[0].libraries[0]
dist.all_reduce(x); x.item()
if rank == 0:
    world.cut = lambda cut=world.cut: (time.sleep(0.8), cut())
try:
    if rank: time.sleep(600)
    dist.all_reduce(x); x.item()
except nbflight.Aborted:
    dist.all_reduce(x.fill_(1))
    print("sum", x.item())
"""
    with Scripts(tmp_path, START + code, 2, BACKEND=backend, NBFLIGHT_STALL_AFTER="1") as job:
        assert abort_the_sleeper(job) == []
        assert job.wait() == [0, 0]
        assert "sum 2.0" in job.output()
        assert "failure detected by watchdog" not in job.output()


def test_a_rebuilt_group_is_destroyed_while_gloos_thread_still_needs_the_gil(tmp_path):
    code = """
import threading
try:
    print("asleep")
    time.sleep(600)
except nbflight.Aborted:
    called = threading.Event()
def linger(_):
    if threading.current_thread() is not threading.main_thread():
        called.set()
        time.sleep(1)
source, copy = torch.ones(2, 1 << 24)
while not called.is_set():  # The callback runs in Gloo's thread only if it is added before the copy ends.
    future = dist.all_gather([copy], source, async_op=True).get_future()
    future.add_done_callback(linger)
    future.wait()
dist.destroy_process_group()
"""
    with Scripts(tmp_path, START + code) as job:
        wait_for(lambda: "asleep" in job.output())
        job.monitor().abort()
        assert job.wait() == [0]


@pytest.mark.full
def test_the_abort_policy_frees_a_script_at_its_groups_timeout(tmp_path, backend):
    code = """
from datetime import timedelta
group, x = dist.new_group(timeout=timedelta(seconds=10)), torch.ones(1, device=device)
dist.all_reduce(x, group=group); x.item()
try:
    if rank: time.sleep(600)
    dist.all_reduce(x, group=group); x.item()
except nbflight.Aborted as error:
    print("caught:", error)
dist.all_reduce(x.fill_(1), group=group)
print("sum", x.item())
"""
    with Scripts(tmp_path, START + code, 2, BACKEND=backend, NBFLIGHT_ON_TIMEOUT="abort") as job:
        assert job.wait() == [0, 0]
        for rank in range(2):
            assert "its group's timeout" in job.output(rank).partition("caught:")[2]
            assert "sum 2.0" in job.output(rank)


@pytest.mark.full
def test_compiled_code_and_evaluation_go_through_a_scripts_abort(tmp_path):
    code = """
class Sleepy(torch.nn.Linear):
    @torch.compiler.disable(recursive=False)
    def forward(self, x):
        print("asleep")
        time.sleep(600)
model, x = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1)), torch.ones(2)
try:
    torch.compile(Sleepy(2, 1), backend="eager")(x)
except nbflight.Aborted:
    torch.compile(lambda: model.module(x), backend="eager", fullgraph=True)()
    with torch.inference_mode():
        model.module(x)
    model(x).sum().backward()
    print("trained")
"""
    with Scripts(tmp_path, START + code) as job:
        wait_for(lambda: "asleep" in job.output())
        assert job.monitor().abort()["stuck"] == []
        assert job.wait() == [0]
        assert "trained" in job.output()
        assert "failed" not in job.output()


@pytest.mark.full
def test_a_rank_that_is_slow_to_come_free_is_not_called_stuck(tmp_path, backend):
    """Its GPU has seconds of work queued behind the hang, or it takes seconds to put its state back."""
    code = """
from nbflight.rank import session
x = torch.ones(1, device=device)
if x.is_cuda:
    torch.cuda._sleep(1)
else:
    session.active[0].libraries[0].restore = lambda written: time.sleep(6)
dist.all_reduce(x); x.item()
try:
    if rank: time.sleep(600)
    for _ in range(40):
        dist.all_reduce(x)
        torch.cuda._sleep(300_000_000)
    x.item()
except nbflight.Aborted:
    print("freed")
"""
    quick = {"NBFLIGHT_STALL_AFTER": "1", "NBFLIGHT_ABORT_WAIT": "4"}
    with Scripts(tmp_path, START + code, 2, BACKEND=backend, **quick) as job:
        assert abort_the_sleeper(job) == []
        assert job.wait() == [0, 0]
        assert "freed" in job.output()


@pytest.mark.parametrize(
    ("allocator", "outcome"),
    [
        ("expandable_segments:True", ["unchanged: True"]),
        ("backend:cudaMallocAsync", ["reading from outside failed", "refused: Rank 0 could not undo a step"]),
    ],
    ids=["expandable", "pool"],
)
def test_a_blocked_ranks_state_is_read_from_outside_or_reported_lost(tmp_path, backend, allocator, outcome):
    if backend != "nccl":
        pytest.skip("only a GPU has a driver")
    code = """
model = torch.nn.Linear(4000, 3000).to(device)  # Its weight spans several of a segment's allocations.
optimizer = torch.optim.Adam(model.parameters())
def step():
    model(torch.ones(4000, device=device)).sum().backward()
    dist.all_reduce(model.bias.grad)
    optimizer.step(); optimizer.zero_grad()
    pinned.copy_(model.bias.detach(), non_blocking=True)
def state():
    own = [t.detach().cpu().clone() for p in model.parameters() for t in (p, *optimizer.state[p].values())]
    return [*own, pinned.clone()]
pinned = torch.zeros(3000, pin_memory=True)
step(); step(); before = state()
checkpoint = {name: each.clone() for name, each in model.state_dict().items()}
try:
    if rank: time.sleep(600)
    step(); torch.ones(1 << 22).to(device)
except nbflight.Aborted:
    print("unchanged:", all(map(torch.equal, state(), before)))
try:
    optimizer.step()  # With no gradients, it would change nothing.
except nbflight.FlightError as error:
    print("refused:", error)
    model.load_state_dict(checkpoint)
step()
"""
    variables = {"BACKEND": backend, "NBFLIGHT_STALL_AFTER": "1", "PYTORCH_CUDA_ALLOC_CONF": allocator}
    with Scripts(tmp_path, START + code, 2, **variables) as job:
        assert abort_the_sleeper(job) == []
        assert job.wait() == [0, 0]
        assert all(each in job.output() for each in outcome)
        assert ("refused" in job.output()) == ("unchanged: True" not in outcome)
