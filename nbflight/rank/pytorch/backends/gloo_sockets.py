"""Frees whatever waits in Gloo, whose own ``abort()`` does nothing, by shutting down its sockets."""

from __future__ import annotations

import os
import socket
from contextlib import suppress
from pathlib import Path

_TIMEVAL_BYTES = 16


def cut() -> None:
    for entry in Path("/proc/self/fd").iterdir():
        with suppress(OSError):  # Gloo closes descriptors meanwhile, as its peers go away.
            # Closing a copy of any other file's descriptor would drop the process's locks on that file.
            if str(entry.readlink()).startswith("socket:"):
                _shut_down_if_gloos(int(entry.name))


def _shut_down_if_gloos(descriptor: int) -> None:
    copy = os.dup(descriptor)
    try:
        # Without that flag, a default timeout of Python's would stop the user's own sockets from blocking.
        connection = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=copy)
    except OSError:
        os.close(copy)
        return
    with connection:
        if _is_gloos(connection):
            connection.shutdown(socket.SHUT_RDWR)


def _is_gloos(connection: socket.socket) -> bool:
    """Gloo sets its group's timeout on sockets that never block, where it has no effect. That marks them.

    The socket itself is asked, because a sandbox such as gVisor shows nothing of it in ``/proc``.
    """
    sending, receiving = (
        connection.getsockopt(socket.SOL_SOCKET, option, _TIMEVAL_BYTES)
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO)
    )
    return (
        any(sending)
        and sending == receiving
        and not os.get_blocking(connection.fileno())
        and bool(connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY))
    )
