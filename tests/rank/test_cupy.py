from importlib.util import find_spec

import pytest

import nbflight
from nbflight.recording.states import OpState
from tests.conftest import needs_gpu
from tests.launch.support import free_port
from tests.support.hangs import wait_for_finding
from tests.support.scripts import Scripts
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.nccl, needs_gpu, pytest.mark.skipif(not find_spec("cupy"), reason="needs CuPy")]

START = """
import os, socket, sys, time, nbflight
nbflight.record()
import cupy, cupyx.distributed
from cupy.cuda import nccl
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
"""
HOLD = """
assert "torch" not in sys.modules
cupy.cuda.Device().synchronize()
print("finished")
while not os.path.exists("done"): time.sleep(0.05)
"""


def finished_recording(job):
    wait_for(lambda: all("finished" in job.output(n) or p.poll() for n, p in enumerate(job.processes)))
    monitor = job.monitor()
    wait_for(lambda: all(nbflight.load(monitor.dump()).operations["state"] > OpState.STARTED), timeout=10)
    recording = nbflight.load(monitor.dump())
    (job.folder / "done").touch()
    assert job.wait() == [0] * len(job.processes)
    assert recording.diagnose().status == "healthy"
    return recording


def test_a_hang_is_diagnosed_and_aborted_and_the_communicator_works_on(tmp_path):
    code = f"""
comm = cupyx.distributed.init_process_group(size, rank, port={free_port()})
x, y = cupy.ones(4, "f"), cupy.zeros(4, "f")
comm.all_reduce(x, y)
comm.send_recv(x, y, (rank + 1) % 2) if rank < 2 else None
y.get()
try:
    if rank == 1: time.sleep(600)
    comm.all_reduce(x, y, "max")
    y.get()
except nbflight.Aborted:
    print("caught")
comm.all_reduce(x, y)
assert y.get()[0] == 3
comm.stop()
"""
    with Scripts(tmp_path, START + code + HOLD, 3, NBFLIGHT_STALL_AFTER="1") as job:
        monitor = job.monitor()
        wait_for(
            lambda: "time.sleep(600)" in monitor.status()["verdict"], "the sleeping rank to be named", 60
        )
        finding = wait_for_finding(monitor, "missing")
        assert (finding["culprits"], finding["op"], finding["seq"]) == ([1], "all_reduce", 2)
        assert 'comm.all_reduce(x, y, "max")' in [each["source"] for each in finding["locations"]]
        assert monitor.abort()["stuck"] == []
        recording = finished_recording(job)
        assert all("caught" in job.output(rank) for rank in range(3))
    rows = recording.operations[recording.operations["rank"] == 0]
    ops = [recording.signatures[index].op for index in rows["signature"]]
    assert ops == ["NcclCommunicator", "all_reduce", "send", "recv", "all_reduce", "all_reduce"]
    assert rows["batch"][2] == rows["batch"][3] == rows["id"][2]
    assert list(rows["state"][-2:]) == [OpState.ABORTED, OpState.COMPLETED]
    assert rows["gpu_ns"][-1] > 0


def test_init_all_group_calls_and_splits_are_recorded(tmp_path):
    code = """
(comm,) = nccl.NcclCommunicator.initAll([0])
assert isinstance(comm, nccl.NcclCommunicator) and comm.size() == 1
x = cupy.ones(4, "f")
nccl.groupStart()
comm.allReduce(x.data.ptr, x.data.ptr, 4, nccl.NCCL_FLOAT32, nccl.NCCL_MAX, 0)
comm.bcast(x.data.ptr, 4, nccl.NCCL_FLOAT32, root=0, stream=0)
nccl.groupEnd()
part = comm.commSplit(1, 0)
part.allGather(x.data.ptr, x.data.ptr, 4, nccl.NCCL_FLOAT32, 0)
"""
    with Scripts(tmp_path, START + code + HOLD + "part.destroy(); comm.destroy()") as job:
        recording = finished_recording(job)
    rows = recording.operations
    calls = [recording.signatures[index] for index in rows["signature"]]
    assert [(call.op, call.reduce_op) for call in calls] == [
        ("all_reduce", "max"),
        ("broadcast", ""),
        ("all_gather_into_tensor", ""),
    ]
    assert list(rows["batch"]) == [0, 0, -1]
    assert rows["group"][0] != rows["group"][2]
