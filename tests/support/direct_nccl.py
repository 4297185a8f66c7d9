"""For a rank: a communicator that is used without PyTorch, as an inference server does.

``Real`` calls NCCL. ``Imitated`` calls the plugin as NCCL would, over the driver in fake_driver.cpp.
"""

import contextlib
import ctypes
import os
import threading
from ctypes import CFUNCTYPE, POINTER, byref, c_bool, c_char_p, c_int, c_size_t, c_uint64, c_void_p

import torch
import torch.distributed as dist

FLOAT32, SUM = 7, 0
GROUP_API, COLLECTIVE_API, P2P_API = 1 << 8, 1 << 9, 1 << 10


class UniqueId(ctypes.Structure):
    _fields_ = (("words", c_uint64 * 16),)


class Real:
    def __init__(self):
        self.nccl = ctypes.CDLL("libnccl.so.2")
        self.tensor = torch.ones(64, device="cuda")
        unique = UniqueId()
        self.nccl.ncclGetUniqueId(byref(unique))
        dist.broadcast_object_list(shared := [bytes(unique)])
        self.communicator = c_void_p()
        unique = UniqueId.from_buffer_copy(shared[0])
        size, rank = dist.get_world_size(), dist.get_rank()
        assert self.nccl.ncclCommInitRank(byref(self.communicator), size, unique, rank) == 0

    def _call(self, function, *arguments):
        stream = c_void_p(torch.cuda.current_stream().cuda_stream)
        assert function(c_void_p(self.tensor.data_ptr()), *arguments, self.communicator, stream) == 0

    def all_reduce(self, count):
        self._call(self.nccl.ncclAllReduce, c_void_p(self.tensor.data_ptr()), c_size_t(count), FLOAT32, SUM)

    def send(self, peer):
        self._call(self.nccl.ncclSend, c_size_t(1), FLOAT32, peer)

    def recv(self, peer):
        self._call(self.nccl.ncclRecv, c_size_t(1), FLOAT32, peer)

    @contextlib.contextmanager
    def group(self):
        self.nccl.ncclGroupStart()
        yield
        assert self.nccl.ncclGroupEnd() == 0

    def capture(self, function):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            function()
        return graph.replay

    def expect_hang(self):
        """A real one needs no help."""

    def wait(self):
        torch.cuda.synchronize()


def _description(*fields):
    head = ("type", c_uint64), ("parent", c_void_p), ("rank", c_int)
    call = ("op", c_char_p), ("count", c_size_t), ("dtype", c_char_p)
    tail = ("stream", c_void_p), ("is_captured", c_bool)
    return type("Description", (ctypes.Structure,), {"_fields_": (*head, *call, *fields, *tail)})


class Interface(ctypes.Structure):
    """ncclProfiler_v5_t"""

    _fields_ = (
        ("name", c_char_p),
        (
            "init",
            CFUNCTYPE(c_int, c_void_p, c_uint64, POINTER(c_int), c_char_p, c_int, c_int, c_int, c_void_p),
        ),
        ("start", CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)),
        ("stop", CFUNCTYPE(c_int, c_void_p)),
        ("state", CFUNCTYPE(c_int, c_void_p, c_int, c_void_p)),
        ("finalize", CFUNCTYPE(c_int, c_void_p)),
    )


class Imitated:
    Collective = _description(("root", c_int))
    P2p = _description()

    def __init__(self, id_=0xC0FFEE << 32):
        self.plugin = Interface.in_dll(ctypes.CDLL(os.environ["NCCL_PROFILER_PLUGIN"]), "ncclProfiler_v5")
        self.driver = ctypes.CDLL("libcuda.so.1")
        self.context, self.mask = c_void_p(), c_int()
        self.depth = 0
        self.is_capturing = False
        size, rank = dist.get_world_size(), dist.get_rank()
        assert self.plugin.init(byref(self.context), id_, self.mask, None, 1, size, rank, None) == 0

    def _start(self, description):
        handle = c_void_p()
        if self.mask.value & description.type:
            assert self.plugin.start(self.context, byref(handle), byref(description)) == 0
        return handle

    @contextlib.contextmanager
    def group(self):
        handle = None if self.depth else self._start(self.Collective(GROUP_API))
        self.depth += 1
        yield
        self.depth -= 1
        assert not handle or self.plugin.stop(handle) == 0

    def _call(self, kind, type_, op, count):
        with self.group():
            self._start(kind(type_, op=op, count=count, dtype=b"ncclFloat32", is_captured=self.is_capturing))

    def all_reduce(self, count):
        self._call(self.Collective, COLLECTIVE_API, b"AllReduce", count)

    def send(self, _):
        self._call(self.P2p, P2P_API, b"Send", 1)

    def recv(self, _):
        self._call(self.P2p, P2P_API, b"Recv", 1)

    def capture(self, function):
        from nbflight.rank import session
        from nbflight.rank.cuda import driver

        graphs = session.active[0].graphs
        graphs.begin_capture(function)
        self.is_capturing = True
        function()
        self.is_capturing = False
        graphs.end_capture()
        return lambda: graphs.replay(function, driver.gpu(0), 0, lambda: None)

    def expect_hang(self):
        c_int.in_dll(self.driver, "is_stuck").value = 1

    def wait(self):
        if c_int.in_dll(self.driver, "is_stuck").value:
            threading.Event().wait()
