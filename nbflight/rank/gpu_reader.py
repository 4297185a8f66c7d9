"""A program that copies another process's GPU memory to standard output.

While a rank's main thread is blocked in the CUDA driver (in a copy from pageable memory, on a full
launch queue, loading a kernel), no other thread of that process can copy anything. Another process
can. Standard input has a JSON list of [device, IPC handle, offset, size]. It imports nothing slow.
"""

import ctypes
import json
import sys
from ctypes import byref, c_size_t, c_uint64, c_void_p

CHUNK = 1 << 25
_LAZY_PEER_ACCESS = 1


class Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


def check(code: int) -> None:
    if code:
        sys.exit(f"CUDA error {code}")


def main() -> None:
    driver, buffer = ctypes.CDLL("libcuda.so.1"), ctypes.create_string_buffer(CHUNK)
    check(driver.cuInit(0))
    opened: dict[str, c_uint64] = {}
    for device, handle, offset, size in json.load(sys.stdin):
        context = c_void_p()
        check(driver.cuDevicePrimaryCtxRetain(byref(context), device))
        check(driver.cuCtxSetCurrent(context))
        base = opened.setdefault(handle, c_uint64())
        if not base.value:
            shared = Handle.from_buffer_copy(bytes.fromhex(handle))
            check(driver.cuIpcOpenMemHandle_v2(byref(base), shared, _LAZY_PEER_ACCESS))
        for done in range(0, size, CHUNK):
            length = min(CHUNK, size - done)
            check(driver.cuMemcpyDtoH_v2(buffer, c_uint64(base.value + offset + done), c_size_t(length)))
            sys.stdout.buffer.write(memoryview(buffer)[:length])


if __name__ == "__main__":
    main()
