import pytest

from nbflight.protocol.states import OpFlag, OpState
from nbflight.recording.model import NONE
from tests.support.hangs import hang_and_abort
from tests.support.kernel import Notebook
from tests.support.recorded import record, signatures
from tests.support.waiting import wait_for

FUNCTIONAL = """
%%ranks
from nbflight.rank.pytorch.tap import functional, kernels
operators = torch.ops._c10d_functional
def pass_round():
    given = ["isend", "irecv"], [(rank + 1) % 3, (rank - 1) % 3], [0, 0]
    tensors = [torch.full([1], float(rank), device=device), torch.empty(1, device=device)]
    if hasattr(operators, "batch_p2p_ops"):
        results = operators.batch_p2p_ops(*given, tensors, dist.group.WORLD.group_name)
    else:  # What the tap does for that operator on a GPU.
        results = functional.issue_batch(kernels.world, dist.group.WORLD, *given, tensors)
    if hasattr(operators, "wait_tensors"):
        return operators.wait_tensors(results)[1].item()
    return [operators.wait_tensor(result) for result in results][1].item()
"""


@pytest.fixture(scope="module", params=["1", "0"], ids=["compiled", "python"])
def shared_notebook(request, backend, stall_after, tmp_path_factory):
    with Notebook(tmp_path_factory.mktemp("my notebooks"), NBFLIGHT_COMPILED=request.param) as notebook:
        notebook.start_ranks(3, backend, f"--stall-after {stall_after}")
        yield notebook


def test_every_collective_is_recorded_with_its_arguments(ranks, backend):
    recording, rows = record(
        ranks,
        """
        %%ranks
        def ones(*shape): return torch.ones(shape, device=device)
        x = ones(2, 3) * rank
        dist.all_reduce(x, dist.ReduceOp.MAX)
        dist.broadcast(ones(5).long(), 2)
        dist.reduce(ones(4), 1, dist.ReduceOp.MIN)
        dist.all_gather([ones(2) for _ in range(3)], ones(2))
        dist.all_gather_into_tensor(ones(6), ones(2))
        dist.reduce_scatter_tensor(ones(2), ones(6))
        dist.all_to_all_single(ones(3 * (rank + 1), 2), ones(6, 2), [rank + 1] * 3, [1, 2, 3])
        dist.gather(ones(1), [ones(1) for _ in range(3)] if rank == 0 else None, 0)
        dist.scatter(ones(1), [ones(1) for _ in range(3)] if rank == 2 else None, 2)
        dist.barrier()
        assert x.sum() == 12
        """,
    )
    calls = signatures(recording, rows)
    assert [call.op for call in calls] == [
        *("all_reduce", "broadcast", "reduce", "all_gather", "all_gather_into_tensor"),
        *("reduce_scatter_tensor", "all_to_all_single", "gather", "scatter", "barrier"),
    ]
    assert (calls[0].input_shapes, calls[0].input_dtypes, calls[0].reduce_op) == (
        ((2, 3),),
        ("float32",),
        "max",
    )
    assert (calls[1].root, calls[1].input_dtypes) == (2, ("int64",))
    assert (calls[2].root, calls[2].reduce_op) == (1, "min")
    assert (calls[5].input_shapes, calls[5].output_shapes, calls[5].reduce_op) == (((6,),), ((2,),), "sum")
    assert (calls[6].input_splits, calls[6].output_splits) == ((2, 4, 6), (4, 4, 4))
    assert list(rows["seq"] - rows["seq"][0]) == list(range(10))
    assert (rows["state"] == OpState.COMPLETED).all()
    assert (rows["issued_ns"] <= rows["started_ns"]).all()
    assert (rows["started_ns"] <= rows["ended_ns"]).all()
    assert (rows["gpu_ns"] > 0).all() == (backend == "nccl")
    caller = recording.stacks[rows["stack"][0]][-1]
    assert (caller.line, caller.source) == (4, "dist.all_reduce(x, dist.ReduceOp.MAX)")


def test_p2p_batches_and_subgroups_use_global_ranks(ranks, backend):
    recording, rows = record(
        ranks,
        """
        %%ranks
        pair, x = dist.new_group([1, 2]), torch.ones(4, device=device)
        if rank:
            dist.broadcast(x, 2, pair)
            dist.send(x, 2, pair) if rank == 1 else dist.recv(x, 1, pair)
        ring = [dist.P2POp(dist.isend, x, (rank + 1) % 3), dist.P2POp(dist.irecv, x.clone(), (rank - 1) % 3)]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        """,
    )
    calls = signatures(recording, rows)
    assert [(call.op, call.root, call.peer) for call in calls] == [
        *[("new_group", NONE, NONE), ("broadcast", 2, NONE)],
        *[("send", NONE, 2), ("send", NONE, 2), ("recv", NONE, 0)],
    ]
    assert calls[0].members == recording.groups[rows["group"][1]].ranks == (1, 2)
    assert (rows["state"] == OpState.COMPLETED).all()
    assert list(rows["batch"][-2:]) == [rows["id"][-2] if backend == "nccl" else NONE] * 2


def test_calls_from_cpp_threads_and_modes_are_seen(ranks):
    recording, rows = record(
        ranks,
        """
        %%ranks
        import threading
        import torch.distributed._functional_collectives as functional
        x = torch.ones(7, device=device)
        assert functional.all_reduce(x, "sum", dist.group.WORLD).sum() == 21
        assert functional.reduce_scatter_tensor(x[:6], "sum", 0, dist.group.WORLD).sum() == 6
        with torch.inference_mode():
            dist.all_reduce(torch.ones(8, device=device))
        thread = threading.Thread(target=lambda: dist.all_reduce(torch.ones(9, device=device)))
        thread.start(); thread.join()
        dist.all_reduce(torch.ones(10, device=device), async_op=True).wait()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(10, 1).to(device))
        model(torch.ones(10, device=device)).sum().backward()
        """,
    )
    calls = signatures(recording, rows)
    assert [call.input_shapes[0][0] for call in calls if "reduce" in call.op] == [7, 6, 8, 9, 10, 11]
    assert (rows["state"] == OpState.COMPLETED).all()
    assert "backward()" in recording.stacks[rows["stack"][-1]][-1].source


def test_a_thread_without_python_frames_takes_the_main_threads_stack(ranks):
    """As autograd's has none, on a GPU."""
    recording, rows = record(
        ranks,
        """
        %%ranks
        import _thread, time
        from nbflight.rank import session
        ring, x = session.active[0].recorder.ring, torch.ones(3, device=device)
        head = ring.head; _thread.start_new_thread(dist.group.WORLD.broadcast, ([x],))
        while ring.head == head: time.sleep(0.01)
        """,
    )
    assert recording.stacks[rows["stack"][0]][-1].cell is not None


def test_meta_tensors_and_the_users_modes_are_left_alone(ranks):
    recording, rows = record(
        ranks,
        """
        %%ranks
        from torch._subclasses import FakeTensorMode
        from torch.utils._python_dispatch import TorchDispatchMode
        seen, x = [], torch.ones(3, device=device)
        class Functions(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                seen.append(function.__name__)
                return function(*args, **kwargs or {})
        class Operators(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                seen.append(str(function))
                return function(*args, **kwargs or {})
        with Functions():
            dist.group.WORLD.allreduce([x]).wait()
        assert "data_ptr" not in seen and "__get__" not in seen, seen
        with Operators():
            dist.all_reduce(x)
        assert "c10d.allreduce_.default" in seen
        import contextlib
        with contextlib.suppress(NotImplementedError):
            dist.all_reduce(torch.ones(4, device="meta"))
        with contextlib.suppress(NotImplementedError, RuntimeError), FakeTensorMode():
            dist.all_reduce(torch.ones(5))
        """,
    )
    assert [call.input_shapes for call in signatures(recording, rows)] == [((3,),), ((3,),)]


def test_compiled_code_is_seen_without_a_graph_break(ranks):
    recording, rows = record(
        ranks,
        """
        %%ranks
        from torch._dynamo.utils import counters
        @torch.compile(backend="aot_eager", fullgraph=True)
        def twice(x):
            dist.all_reduce(x)
            return x * 2
        assert twice(torch.ones(13, device=device)).sum() == 78
        assert not counters["graph_break"] and counters["stats"]["unique_graphs"] == 1
        """,
    )
    assert [call.input_shapes for call in signatures(recording, rows)] == [((13,),)]


def test_functional_sends_batches_and_waits_are_seen_to_their_end(ranks, backend):
    if not ranks.rank_values("hasattr(torch.ops._c10d_functional, 'batch_p2p_ops')")[0] and backend != "nccl":
        pytest.skip("this torch has no functional sends")
    ranks.run(FUNCTIONAL)
    for _ in range(2):
        recording, rows = record(ranks, "%%ranks\nassert pass_round() == (rank - 1) % 3")
        assert [call.op for call in signatures(recording, rows)] == ["send", "recv"]
        assert (rows["state"] == OpState.COMPLETED).all()
        assert list(rows["batch"]) == [rows["id"][0] if backend == "nccl" else NONE] * 2
        assert "Rank 0 never called" in hang_and_abort(ranks, "%%ranks\nif rank: pass_round()")


def test_a_send_is_followed_for_as_long_as_its_work_is_held(ranks, backend):
    if backend != "gloo":
        pytest.skip("a GPU shows the end without a wait")
    code = """
        %%ranks
        import time
        from nbflight.rank import session
        from nbflight.recording.ring import layout
        x, words = torch.ones(1), session.active[0].recorder.ring.words
        works = [dist.isend(x, 0, tag=rank)] if rank else [dist.irecv(x + n, n, tag=n) for n in (1, 2)]
        stamps = set()
        while len(stamps) < 8:  # Rounds of the watchdog.
            stamps.add(words[layout.AT_WATCHDOG]); time.sleep(0.01)
        for work in works: work.wait()
    """
    assert list(record(ranks, code)[1]["state"]) == [OpState.COMPLETED]


def test_records_outlive_their_names_tensors_and_groups_and_keep_none_alive(ranks):
    recording, rows = record(
        ranks,
        """
        %%ranks
        import gc, time, weakref
        scope = {}
        source = "def gone(dist, x, g): dist.all_reduce(x, group=g, async_op=True).wait()"
        exec(compile(source, "gone.py", "exec"), scope)
        group, x = dist.new_group(group_desc="short-lived"), torch.ones(17, device=device)
        scope["gone"](dist, x, group)
        x.sum().item()
        alive = [weakref.ref(x), weakref.ref(group)]
        dist.barrier()
        dist.destroy_process_group(group)
        del scope, group, x
        for _ in range(200):
            gc.collect()
            if not any(each() is not None for each in alive): break
            time.sleep(0.05)
        assert [each() for each in alive] == [None, None]
        """,
    )
    row = rows[1]
    assert recording.signatures[row["signature"]].input_shapes == ((17,),)
    assert recording.groups[row["group"]].description == "short-lived"
    assert ("gone.py", "gone") in [(frame.file, frame.function) for frame in recording.stacks[row["stack"]]]


def test_a_call_that_pytorch_rejects_takes_no_place_in_the_order(ranks):
    _, rows = record(
        ranks,
        """
        %%ranks
        if rank == 1:
            try:
                dist.all_gather_into_tensor(torch.ones(6, device=device).long(), torch.ones(1, device=device))
            except (RuntimeError, TypeError, ValueError):
                pass
        dist.all_reduce(torch.ones(1, device=device))
        """,
    )
    assert rows["flags"][0] & OpFlag.REJECTED
    assert rows["seq"][0] == rows["seq"][1]


def test_an_error_in_the_recorder_switches_it_off_with_one_warning(ranks):
    """Last, since it leaves rank 1 unrecorded."""
    cell = ranks.run(
        """
        %%ranks
        from nbflight.rank import session
        if rank == 1:
            session.active[0].recorder.ring.append = None
        x = torch.ones(1, device=device)
        dist.all_reduce(x); dist.all_reduce(x)
        assert x.item() == 9
        """
    )
    assert cell.text.count("recording is switched off") == 1
    wait_for(lambda: ranks.monitor().status()["diagnosis"]["status"] == "inconclusive", "no claim of health")
    assert ranks.monitor().status()["diagnosis"]["findings"] == []
