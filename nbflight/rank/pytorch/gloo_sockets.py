"""Frees whatever waits in Gloo, whose own ``abort()`` does nothing, by shutting down its sockets."""

from __future__ import annotations

import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

_SELF = Path("/proc/self")
# Gloo's threads have no name in torch 2.11. They are known by their epoll_wait: 64 events, 10 ms.
_GLOO_WAIT = ["0x40", "0xa"]
_LOOKS = 5  # A thread that is in other system calls this often is not one of them.
_PATIENCE_S = 1.0  # For a thread that is running, and so in none.


def cut() -> None:
    for poller in _pollers():
        with suppress(OSError):  # Gloo closes descriptors meanwhile, as its peers go away.
            lines = (_SELF / "fdinfo" / str(poller)).read_text().splitlines()
            for line in lines:
                if line.startswith("tfd:"):
                    _shut_down(int(line.split()[1]), int(line.partition("ino:")[2].split()[0], 16))


def _pollers() -> set[int]:
    """The epoll descriptors that Gloo's threads wait on. Other sockets are the user's, or ZeroMQ's."""
    pythons = {str(thread.native_id) for thread in threading.enumerate()}
    looks = {task: _LOOKS for task in (_SELF / "task").iterdir() if task.name not in pythons}
    found, deadline = set(), time.monotonic() + _PATIENCE_S
    while looks and time.monotonic() < deadline:
        for task in list(looks):
            try:
                call = (task / "syscall").read_text().split()
                looks[task] -= call != ["running"]
                if call[3:5] == _GLOO_WAIT and _is_poller(int(call[1], 16)):
                    found.add(int(call[1], 16))
                    looks[task] = 0
            except OSError:
                looks[task] = 0
        looks = {task: left for task, left in looks.items() if left}
        time.sleep(0.001)
    return found


def _is_poller(descriptor: int) -> bool:
    return str((_SELF / "fd" / str(descriptor)).readlink()) == "anon_inode:[eventpoll]"


def _shut_down(descriptor: int, inode: int) -> None:
    with suppress(OSError):
        copy = os.dup(descriptor)
        try:
            connection = socket.socket(fileno=copy)
        except OSError:
            os.close(copy)
            return
        with connection:
            listening = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
            # By the inode, since a descriptor that Gloo has just closed may already be someone else's.
            if os.fstat(copy).st_ino == inode and not listening:
                connection.shutdown(socket.SHUT_RDWR)
