"""Backends of other names, and groups that cannot be recorded."""

import os
import subprocess
import sys
from contextlib import closing

import pytest
import torch

import nbflight
from nbflight.protocol.states import OpState
from nbflight.rank.pytorch.private import c10d
from nbflight.rank.pytorch.tap import functional
from nbflight.rank.pytorch.tap.calls import OPERATORS
from nbflight.recording.ring.reader import RingReader
from tests.support.hangs import hang_and_abort
from tests.support.scripts import START, Scripts
from tests.support.waiting import wait_for

# These issue their operations through the operators that the tap records.
BUILT_ON_C10D = {
    *("all_reduce", "all_reduce_", "all_reduce_coalesced", "all_reduce_coalesced_", "all_to_all_single"),
    *("all_gather_into_tensor", "all_gather_into_tensor_out", "all_gather_into_tensor_coalesced"),
    *("reduce_scatter_tensor", "reduce_scatter_tensor_out", "reduce_scatter_tensor_coalesced"),
    *("broadcast", "broadcast_", "reduce", "gather", "scatter", "_wrap_tensor_autograd"),
}

WRAPPERS = """
%%ranks
import gc, time
from torch import nn
from torch._C import _distributed_c10d as bindings
made = []  # PyTorch keeps only the C++ half of a subclass alive.

def register(name, create):
    def keep(request, _options):
        made.append(create(request))
        return made[-1]
    dist.Backend.register_backend(name, keep, extended_api=True, devices=[device.type])

def native(request, kind=None):
    place = request.store, request.group_rank, request.group_size
    if device.type == "cpu":
        return (kind or dist.ProcessGroupGloo)(*place, request.timeout)
    return (kind or dist.ProcessGroupNCCL)(*place, dist.ProcessGroupNCCL.Options())

Native = dist.ProcessGroupGloo if device.type == "cpu" else dist.ProcessGroupNCCL
class Renamed(Native):
    def name(self): return "renamed"
register("renamed", lambda request: native(request, Renamed))

class LikeNccl2(Native):
    '''It has that name, lacks the old backend's own methods, connects at once, and always returns a Work.'''
    def name(self): return "nccl2"
    def __getattribute__(self, name):
        if name in ("_is_initialized", "_group_end", "_group_start", "comm_split_count"):
            raise AttributeError(name)
        return super().__getattribute__(name)
    def allreduce(self, tensors, options):
        is_synchronous, options.asyncOp = not options.asyncOp, True
        work = super().allreduce(tensors, options)
        if is_synchronous: work.wait()
        return work
def connected(request):
    backend = native(request, LikeNccl2)
    backend.eager_connect_single_device(device)
    return backend
register("like_nccl2", connected)

class Waiting(bindings.Work):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner
    def wait(self, timeout=None): return self.inner.wait()
    def get_future(self): return self.inner.get_future()
class InPython(bindings.Backend):
    def __init__(self, request):
        super().__init__(request.group_rank, request.group_size)
        self.inner = native(request)
    def name(self): return "in_python"
    def allreduce(self, *arguments): return Waiting(self.inner.allreduce(*arguments))
    def broadcast(self, *arguments): return self.inner.broadcast(*arguments)
    def allgather(self, *arguments): return self.inner.allgather(*arguments)
register("in_python", InPython)

def train(model, optimizer, steps, leave_at=None):
    for step in steps:
        loss = model(torch.full([2, 4], step + rank / 3, device=device)).square().mean()
        if (step, rank) == (leave_at, 1):
            return
        loss.backward(); optimizer.step(); optimizer.zero_grad()
    return model.module.weight.tolist()
def build(group):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4).to(device), process_group=group)
    return model, torch.optim.Adam(model.parameters(), 0.1)
"""


def test_every_collective_operator_of_this_torch_is_known():
    with_group = {
        name
        for name in c10d.operator_names("c10d")
        if "process_group" in c10d.Operator("c10d", name).arguments
    }
    assert "allreduce_" in with_group
    assert with_group <= OPERATORS.keys()
    assert set(c10d.operator_names(functional.NAMESPACE)) <= BUILT_ON_C10D | functional.KERNELS.keys()


@pytest.fixture(scope="module")
def wrappers(shared_notebook):
    shared_notebook.run(WRAPPERS)


def notes(notebook):
    return " ".join(notebook.monitor().status()["diagnosis"]["notes"])


@pytest.mark.usefixtures("wrappers")
@pytest.mark.parametrize("name", ["renamed", "like_nccl2", "in_python"])
def test_a_backend_of_another_name_is_diagnosed_aborted_and_resumed(ranks, backend, name):
    if name == "like_nccl2" and backend != "nccl":
        pytest.skip("needs NCCL")
    if name == "in_python" and (backend != "gloo" or torch.__version__ < "2.15"):
        pytest.skip("this torch has no backends in Python")
    ranks.run(
        f"""
        %%ranks
        group = dist.new_group(backend={name!r})
        expected = train(*build(group), range(6))
        model, optimizer = build(group)
        train(model, optimizer, range(3))
        x = torch.ones(1, device=device)
        dist.all_reduce(x, group=group)
        """
    )
    wait_for(lambda: ("Abort may not be able" in notes(ranks)) == (name != "like_nccl2"), "the note on Abort")
    error = hang_and_abort(ranks, "%%ranks\ntrain(model, optimizer, range(3, 5), leave_at=3)")
    assert "Rank 1 never called all_reduce" in error
    assert ranks.rank_values("train(model, optimizer, range(3, 6)) == expected") == [True] * 3
    assert "Rank 0 never called" in hang_and_abort(ranks, "%%ranks\nif rank: dist.all_reduce(x, group=group)")
    recording = nbflight.load(ranks.monitor().dump())
    assert name.removeprefix("like_") in {group.backend for group in recording.groups}
    assert (recording.operations["state"] > OpState.STARTED).all()
    ranks.run("%%ranks\ndel model, optimizer; gc.collect()\ndist.destroy_process_group(group)")
    wait_for(lambda: not notes(ranks), "the note to go with its group")


@pytest.mark.usefixtures("wrappers")
def test_a_rebuilt_group_that_does_not_work_is_not_said_to(ranks):
    ranks.run(
        """
        %%ranks
        class Faulty(Renamed):
            def allreduce(self, tensors, options):
                return None if is_faulty else super().allreduce(tensors, options)
        register("faulty", lambda request: native(request, Faulty))
        group, is_faulty = dist.new_group(backend="faulty"), True
        """
    )
    assert "a trial all_reduce gave 1 instead of 3" in ranks.run("%flight abort").text
    use = "%%ranks\nx = torch.ones(1, device=device)\ndist.all_reduce(x, group=group)\nassert x.item() == 3"
    assert "Another abort tries again" in ranks.fail(use).error
    ranks.run("%%ranks\nis_faulty = False")
    assert "trial" not in ranks.run("%flight abort").text
    ranks.run(use)
    ranks.run("%%ranks\ndist.destroy_process_group(group)")


def test_an_accelerator_other_than_cuda_is_followed_by_public_calls(ranks, backend):
    if backend != "nccl":
        pytest.skip("the GPU stands in for another accelerator")
    ranks.run(
        """
        %%ranks
        from unittest import mock
        from nbflight.rank.pytorch.tap import issuer
        with mock.patch.object(issuer, "is_cuda", lambda _: False):
            group, x = dist.new_group(), torch.ones(1, device=device)
        dist.all_reduce(x, group=group)
        dist.all_reduce(x, group=group, async_op=True).wait()
        """
    )
    error = hang_and_abort(ranks, "%%ranks\nif rank: dist.all_reduce(x, group=group)")
    assert "Rank 0 never called all_reduce #3" in error
    assert "could not be rescued" in error
    ranks.run("%%ranks\ndist.destroy_process_group(group)")


BYPASSING = """
class Own(dist.ProcessGroup):
    def allreduce(self, tensors, options=None):
        print("hanging", flush=True)
        time.sleep(600)
    def getBackendName(self): return "own"
dist.Backend.register_backend("own", lambda store, rank, size, timeout: Own(rank, size), devices=["cpu"])
"""
UNLISTED = """
store = dist.HashStore()
group = dist.ProcessGroup(store, 0, 1)
group._register_backend(device, group.BackendType.GLOO, dist.ProcessGroupGloo(store, 0, 1))
group.allreduce([torch.ones(1)]).wait()
time.sleep(600)
"""
UNKNOWN_OPERATOR = """
import time, torch
library = torch.library.Library("c10d", "FRAGMENT")
library.define("shuffle_(Tensor tensor, __torch__.torch.classes.c10d.ProcessGroup process_group) -> ()")
library.impl("shuffle_", lambda tensor, group: time.sleep(600), "CPU")
"""
SHUFFLE = "torch.ops.c10d.shuffle_(torch.ones(1), dist.group.WORLD.boxed())"


@pytest.mark.parametrize(
    ("code", "subject"),
    [
        (
            START + BYPASSING + "dist.all_reduce(torch.ones(1), group=dist.new_group(backend='own'))",
            "group 1",
        ),
        (
            START.replace("dist.init_process_group(backend", BYPASSING + "dist.init_process_group('own'"),
            "Own, which bypasses",
        ),
        (START + UNLISTED, "a group that torch.distributed does not list"),
        (UNKNOWN_OPERATOR + START + SHUFFLE, "the operator c10d::shuffle_"),
    ],
    ids=["subgroup", "world", "unlisted", "operator"],
)
def test_a_job_with_something_unrecorded_is_never_healthy(tmp_path, code, subject):
    with Scripts(tmp_path, code) as job:
        wait_for(lambda: subject in job.monitor().status()["verdict"], "the note")
        verdict = job.monitor().status()["verdict"]
        assert verdict.startswith("Inconclusive")
        assert "is not recorded" in verdict
        assert nbflight.load(job.monitor().dump()).diagnose().status == "inconclusive"


def test_what_is_not_recorded_is_still_in_the_ring_after_its_log_has_wrapped(tmp_path):
    code = """
from nbflight.rank import session
from nbflight.recording.ring import layout
(own,) = session.active
own.limits.add("key", "unrecorded", "the mystery group")
for _ in range(layout.LOG_BYTES // 10_000 + 50):
    own.recorder.mark("dump", "x" * 10_000)
print("wrapped", flush=True)
time.sleep(600)
"""
    with Scripts(tmp_path, START + code) as job:
        wait_for(lambda: "wrapped" in job.output())
        (path,) = job.monitor().folder.path.glob("*.ring")

        def texts():
            with closing(RingReader(path)) as reader:
                return [entry.get("text") for _, entry in reader.poll().entries]

        wait_for(lambda: "the mystery group" in texts(), "the mark to be written again")


def test_pytorchs_own_recorder_misses_nothing_beside_the_tap(tmp_path):
    code = """
import json
dist.all_reduce(torch.ones(2))
entries = json.loads(torch._C._distributed_c10d._dump_fr_trace_json(True, False))["entries"]
print([entry["input_sizes"] for entry in entries])
"""
    with Scripts(tmp_path, START + code, TORCH_FR_BUFFER_SIZE="100") as job:
        assert job.wait() == [0]
        assert "[[[1]], [[2]]]" in job.output()


REAL_NCCL2 = """
import os, sys
from datetime import timedelta
from unittest import mock
import nbflight, torch, torch.distributed as dist
from nbflight.rank.pytorch.tap import issuer, kernels
from nbflight.rank.pytorch.private import backends
nbflight.record()
asked, store = sys.argv[1], dist.HashStore()
options = backends.lazy_options("nccl")
options.is_high_priority_stream, options.config.min_ctas = True, 3
with mock.patch.object(torch.cuda, "device_count", lambda: 1):  # As a restarted rank joins: with no peer.
    dist.init_process_group(
        asked, store=store, rank=0, world_size=2, pg_options=options, timeout=timedelta(seconds=77)
    )
(group,) = kernels.world.all_groups()
(backend,) = group.backends.values()
native = backend.native
assert backend.name == backends.built_name(asked) == {"nccl": "nccl2"}.get(asked, asked)
assert isinstance(group.issuers["cuda"], issuer.CudaIssuer) and backend.traits.can_abort
assert backend.counted.group.timeout_s == 77 and backend.error() == ""
assert backends.connects_later(group.group, native) and not backends.would_split(asked, None)
group.group.set_timeout(timedelta(seconds=55))
assert backend.counted.group.timeout_s == 55
backends.close_failed_batch(native)
for method in "allreduce _allgather_base _reduce_scatter_base eager_connect_single_device abort".split():
    assert callable(getattr(native, method))
request = backends._request(group.group, store, (0, 1), backend.timeout())
options = backends._options_like(native, request)
assert (options.lazy_init, native.options.lazy_init) == (False, True)
options.lazy_init, built, init = True, [], type(native).__init__  # Else it would connect, which needs a GPU.
def spy(*arguments, **keywords):
    built.append(keywords)
    init(*arguments, **keywords)
spy.__doc__, type(native).__init__ = init.__doc__, spy
with mock.patch.object(backends, "_options_like", lambda *_: options):
    fresh = backends.backend_like(native, request, group.group.bound_device_id)
kept = fresh.options
assert built == [{"device_id": torch.device("cuda", 0)}]
assert type(fresh) is type(native) and (fresh.rank(), fresh.size(), kept.group_name) == (0, 2, "0")
assert (kept.is_high_priority_stream, kept.config.min_ctas, kept._timeout.seconds) == (True, 3, 55)
print("checked", flush=True)
os._exit(0)  # Its destructor asks the CUDA driver.
"""


@pytest.mark.parametrize("asked", ["nccl", "nccl2", "nccl-lazy"])
def test_the_real_nccl2_classes_as_far_as_they_need_no_gpu(tmp_path, asked):
    if torch.__version__ < "2.15" or not torch.distributed.is_nccl_available():
        pytest.skip("needs a CUDA build of torch 2.15 or later")
    environment = os.environ | {"LOCAL_RANK": "0"}
    command = [sys.executable, "-c", REAL_NCCL2, asked]
    ran = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert "checked" in ran.stdout, ran.stderr
    assert "switched off" not in ran.stderr
    assert "not recorded" not in ran.stderr
