"""A program that copies another process's GPU memory to standard output.

While a rank's main thread is blocked in the CUDA driver (in a copy from pageable memory, on a full
launch queue, loading a kernel), no other thread of that process can copy anything. Another process
can. It imports nothing slow.

Standard input is a socket. Each message asks for one piece: a JSON list of device, IPC handle, size of the
allocation, offset in it and length. Mapped memory, as in PyTorch's expandable segments, has no IPC
handle, and its message carries a descriptor instead.
"""

import ctypes
import json
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from functools import cache

BY_DESCRIPTOR = 1
_CHUNK = 1 << 25
_LAZY_PEER_ACCESS = 1
_ON_DEVICE, _READ_WRITE = 1, 3


class Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if code := getattr(_driver(), name)(*arguments):
        error = ctypes.c_char_p(b"an unknown CUDA error")
        _driver().cuGetErrorName(code, byref(error))
        sys.exit(f"{(error.value or b'').decode()} in {name}")


@cache
def _context(device: int) -> c_void_p:
    context = c_void_p()
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    return context


@cache
def _opened(handle: str) -> int:
    base, shared = c_uint64(), Handle.from_buffer_copy(bytes.fromhex(handle))
    _call("cuIpcOpenMemHandle_v2", byref(base), shared, _LAZY_PEER_ACCESS)
    return base.value


@contextmanager
def _mapped(descriptor: int, device: int, size: c_size_t) -> Iterator[int]:
    memory, base, zero = c_uint64(), c_uint64(), c_uint64()
    _call("cuMemImportFromShareableHandle", byref(memory), c_void_p(descriptor), BY_DESCRIPTOR)
    os.close(descriptor)
    _call("cuMemAddressReserve", byref(base), size, zero, zero, zero)
    _call("cuMemMap", base, size, zero, memory, zero)
    _call("cuMemSetAccess", base, size, (c_int * 3)(_ON_DEVICE, device, _READ_WRITE), c_size_t(1))
    yield base.value
    _call("cuMemUnmap", base, size)
    _call("cuMemRelease", memory)
    _call("cuMemAddressFree", base, size)


def main() -> None:
    requests = socket.socket(fileno=0)
    buffer = ctypes.create_string_buffer(_CHUNK)
    _call("cuInit", 0)
    while (request := socket.recv_fds(requests, 1024, 1))[0]:
        device, handle, size, offset, length = json.loads(request[0])
        _call("cuCtxSetCurrent", _context(device))
        with (
            nullcontext(_opened(handle)) if handle else _mapped(request[1][0], device, c_size_t(size)) as base
        ):
            for done in range(0, length, _CHUNK):
                count = min(_CHUNK, length - done)
                _call("cuMemcpyDtoH_v2", buffer, c_uint64(base + offset + done), c_size_t(count))
                sys.stdout.buffer.write(memoryview(buffer)[:count])
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
