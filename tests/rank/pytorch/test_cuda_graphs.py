from importlib.util import find_spec

import pytest

from nbflight.protocol.states import OpFlag, OpState
from nbflight.recording.model import NONE
from nbflight.recording.user_code import user_frame
from tests.support.hangs import hang_and_abort, wait_for_finding
from tests.support.recorded import record, signatures

CAPTURE = """
%%ranks
import time
x, small, large = torch.ones(19, device=device), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
dist.all_reduce(x)
with torch.cuda.graph(small):
    time.sleep(0.3)  # The watchdog queries the last operation's events meanwhile.
    dist.all_reduce(x)
    dist.broadcast(x[:5], 0, async_op=True).wait()
with torch.cuda.graph(large):
    dist.all_gather_into_tensor(torch.empty(57, device=device), x)
"""


@pytest.fixture(autouse=True)
def _on_cuda(backend, request):
    if backend != "nccl":
        pytest.skip("only CUDA has graphs")
    request.getfixturevalue("ranks").monitor().dismiss()  # That an earlier abort has reset graphs.


def test_each_replay_is_recorded_once_with_the_line_that_captured_it(ranks):
    _, rows = record(ranks, CAPTURE)
    assert len(rows) == 1
    recording, rows = record(ranks, "%%ranks\nfor _ in range(2): small.replay()\nassert x[0] == 27")
    assert [call.op for call in signatures(recording, rows)] == ["all_reduce", "broadcast"] * 2
    assert list(rows["seq"] - rows["seq"][0]) == [0, 1, 2, 3]
    assert (rows["state"] == OpState.COMPLETED).all()
    assert (rows["flags"] & OpFlag.REPLAYED).all()
    stack = recording.stacks[rows["stack"][0]]
    assert (user_frame(stack).source, stack[-1].line) == ("dist.all_reduce(x)", 2)
    assert not [mark for mark in recording.marks if mark.kind in ("graph", "unabortable")]
    ranks.run("%%ranks\ndel small, large")


@pytest.mark.skipif(not find_spec("cupy"), reason="needs CuPy")
def test_the_batches_of_pytorch_and_of_cupy_are_replayed_as_batches(ranks):
    code = """
        %%ranks
        from cupy.cuda import nccl
        dist.broadcast_object_list(ids := [nccl.get_unique_id()], device=device)
        comm, graph = nccl.NcclCommunicator(3, ids[0], rank), torch.cuda.CUDAGraph()
        x, y = torch.ones(2, 29, device=device)
        def add(it):
            stream = torch.cuda.current_stream().cuda_stream
            comm.allReduce(it.data_ptr(), it.data_ptr(), 29, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream)
        def step():
            add(x)
            nccl.groupStart(); add(x); add(y); nccl.groupEnd()
            ring = [dist.P2POp(dist.isend, x, (rank + 1) % 3), dist.P2POp(dist.irecv, y, (rank - 1) % 3)]
            for work in dist.batch_isend_irecv(ring): work.wait()
        step(); torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            step()
    """
    ranks.run(code)
    recording, rows = record(ranks, "%%ranks\ngraph.replay()\nassert y[0] == 81")
    assert [call.op for call in signatures(recording, rows)] == ["all_reduce"] * 3 + ["send", "recv"]
    ids = list(rows["id"])
    assert list(rows["batch"]) == [NONE, ids[1], ids[1], ids[3], ids[3]]
    ranks.run("%%ranks\nimport weakref\ngraph = weakref.ref(graph)\nassert not graph()\ncomm.destroy()")


def test_a_rank_that_skips_a_replay_is_named_and_abort_frees_the_others(ranks):
    ranks.run(CAPTURE)
    code = """
        %%ranks
        for step in range(3):
            if rank != 1 or step < 2:
                small.replay()
            x.sum().item()
    """
    error = hang_and_abort(ranks, code)
    assert "Rank 1 never called all_reduce" in error
    assert "capture them again" in error


def test_a_rank_that_replays_another_graph_is_named(ranks):
    ranks.run(CAPTURE)
    cell = ranks.begin("%%ranks\n(large if rank == 2 else small).replay()\nx.sum().item()")
    assert wait_for_finding(ranks.monitor(), "mismatch")["culprits"] == [2]
    assert cell.wait(60).error_name == "Aborted", cell.text


def test_the_graphs_of_torch_compile_are_seen(ranks):
    code = """
        %%ranks
        import torch.distributed._functional_collectives as functional
        @torch.compile(mode="reduce-overhead")
        def total(x):
            return functional.all_reduce(x * 2, "sum", dist.group.WORLD) + 1
        for _ in range(6):
            assert total(torch.ones(23, device=device)).sum() == 7 * 23
        torch.compiler.reset()
    """
    recording, rows = record(ranks, code)
    assert [call.input_shapes for call in signatures(recording, rows)] == [((23,),)] * 6
    assert (rows["flags"][-3:] & OpFlag.REPLAYED).all()
