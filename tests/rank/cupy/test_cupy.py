from importlib.util import find_spec

import pytest

import nbflight
from nbflight.protocol.states import OpState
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


def test_what_was_imported_before_record_is_recorded(tmp_path):
    early = """
import cupyx.distributed, cupyx.distributed.array
from cupy.cuda.nccl import groupEnd, groupStart
from cupyx.distributed.array._data_transfer import _create_communicators
"""
    code = """
comm = _create_communicators([0])[0]  # As a distributed array makes them.
x = cupy.ones(4, "f")
groupStart()
comm.allReduce(x.data.ptr, x.data.ptr, 4, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, 0)
comm.bcast(x.data.ptr, 4, nccl.NCCL_FLOAT32, 0, 0)
groupEnd()
"""
    with Scripts(tmp_path, early + START + code + HOLD + "comm.destroy()") as job:
        recording = finished_recording(job)
    rows = recording.operations
    assert [recording.signatures[index].op for index in rows["signature"]] == ["all_reduce", "broadcast"]
    assert list(rows["batch"]) == [0, 0]


def test_rebuilt_communicators_keep_their_config(tmp_path):
    """CuPy cannot be asked for a communicator's config, so this watches what its class is called with."""
    code = """
config, own = nccl.NcclConfig(split_share=0), nccl.NcclConfig(split_share=0)
if rank == 0:
    with open("id.part", "wb") as file: file.write(nccl.get_unique_id())
    os.rename("id.part", "id")
while not os.path.exists("id"): time.sleep(0.05)
comm = nccl.NcclCommunicator(size, open("id", "rb").read(), rank, config=config)
heir, other = comm.commSplit(0, rank), comm.commSplit(0, rank, own)
x, y = cupy.ones(4, "f"), cupy.zeros(4, "f")
def total(on):
    on.allReduce(x.data.ptr, y.data.ptr, 4, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, 0)
    return y.get()[0]
assert total(comm) == total(heir) == total(other) == 2

setup, passed = type(comm).setup, []
real_class = setup.real_class
setup.real_class = lambda *arguments: passed.append(arguments[3:]) or real_class(*arguments)
try:
    if rank == 1: time.sleep(600)
    total(comm)
except nbflight.Aborted:
    print("caught")
assert total(comm) == total(heir) == total(other) == 2
assert [list(map(id, each)) for each in passed] == [[id(config)], [id(config)], [id(own)]], passed
"""
    end = "other.destroy(); heir.destroy(); comm.destroy()"
    with Scripts(tmp_path, START + code + HOLD + end, 2, NBFLIGHT_STALL_AFTER="1") as job:
        monitor = job.monitor()
        wait_for(
            lambda: "time.sleep(600)" in monitor.status()["verdict"], "the sleeping rank to be named", 60
        )
        assert monitor.abort()["stuck"] == []
        finished_recording(job)
        assert all("caught" in job.output(rank) for rank in range(2))
