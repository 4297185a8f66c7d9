"""Frees whatever waits in Gloo, whose own ``abort()`` does nothing, by shutting down its sockets."""

from __future__ import annotations

import os
import socket
import time
from contextlib import suppress
from pathlib import Path

_SELF = Path("/proc/self")


def cut() -> None:
    for poller in _pollers():
        with suppress(OSError):  # Gloo closes descriptors meanwhile, as its peers go away.
            lines = (_SELF / "fdinfo" / str(poller)).read_text().splitlines()
            for line in lines:
                if line.startswith("tfd:"):
                    _shut_down(int(line.split()[1]), int(line.partition("ino:")[2].split()[0], 16))


def _pollers() -> set[int]:
    """The epoll descriptors that Gloo's threads wait on. Other sockets are the user's, or ZeroMQ's."""
    found = set()
    for task in (_SELF / "task").iterdir():
        with suppress(OSError):
            if (task / "comm").read_text().strip() == "gloo_tcp_loop":
                found |= _poller_of(task)
    return found


def _poller_of(task: Path) -> set[int]:
    for _ in range(1000):
        call = (task / "syscall").read_text().split()
        with suppress(OSError, IndexError):  # It is running, or in some other system call.
            descriptor = int(call[1], 16)
            if str((_SELF / "fd" / str(descriptor)).readlink()) == "anon_inode:[eventpoll]":
                return {descriptor}
        time.sleep(0.001)
    return set()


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
