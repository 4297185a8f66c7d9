"""Copies this process's GPU memory to its host memory by way of ``gpu_reader``."""

from __future__ import annotations

import json
import socket
import subprocess
import sys
from subprocess import PIPE
from typing import Any

from nbflight.rank.cuda import gpu_reader
from nbflight.rank.cuda.driver import CudaError, Gpu


class OutsideCopy:
    def __init__(self) -> None:
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            command = [sys.executable, "-I", "-S", gpu_reader.__file__]
            self._reader: Any = subprocess.Popen(command, stdin=theirs.fileno(), stdout=PIPE, stderr=PIPE)

    def copy(self, gpu: Gpu, address: int, destination: memoryview) -> None:
        """A tensor in an expandable segment can span many allocations."""
        while destination:
            with gpu.current():
                base, size = gpu.allocation_at(address)
                length = min(len(destination), base + size - address)
                with gpu.exported(base) as (handle, descriptors):
                    request = json.dumps([gpu.index, handle, size, address - base, length])
                    socket.send_fds(self._requests, [request.encode()], descriptors)
            if self._reader.stdout.readinto(destination[:length]) != length:
                raise CudaError(self._reader.stderr.read().decode().strip() or "the reader has ended")
            address, destination = address + length, destination[length:]

    def kill(self) -> None:
        """From any thread. A copy that is under way then fails."""
        self._reader.kill()

    def close(self) -> None:
        with self._requests, self._reader:
            self.kill()
