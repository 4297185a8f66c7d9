"""The monitor's Unix socket. The job folder's permissions are its authentication."""

from __future__ import annotations

import json
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbflight.errors import FlightError
from nbflight.monitor.client import PATIENCE_S, socket_address
from nbflight.monitor.jobs import JobFolder

MAX_REQUEST_BYTES = 1 << 22
Answer = Callable[[str, dict[str, Any]], Any]


def reply_to(request: bytes, answer: Answer) -> bytes:
    try:
        if len(request) > MAX_REQUEST_BYTES:
            raise FlightError(f"a request to the monitor can have {MAX_REQUEST_BYTES:,} bytes at most")
        asked = json.loads(request)
        return json.dumps({"result": answer(asked["call"], asked["arguments"])}).encode()
    except Exception as error:
        problem = str(error) if isinstance(error, FlightError) else f"the monitor could not answer: {error!r}"
        return json.dumps({"error": problem}).encode()


class Server:
    """A thread for each request, so a slow one, such as an abort, holds up no other."""

    def __init__(self, folder: JobFolder, answer: Answer) -> None:
        self._answer = answer
        self._serving: set[threading.Thread] = set()
        self._listener = socket.socket(socket.AF_UNIX)
        with socket_address(folder) as address:
            Path(address).unlink(missing_ok=True)
            self._listener.bind(address)
        self._listener.listen(128)
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        while True:
            with suppress(OSError):
                thread = threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True)
                thread.start()
                self._serving = {thread, *filter(threading.Thread.is_alive, self._serving)}

    def _serve(self, connection: socket.socket) -> None:
        with suppress(OSError), connection, connection.makefile("rb") as stream:
            connection.settimeout(PATIENCE_S)
            connection.sendall(reply_to(stream.readline(MAX_REQUEST_BYTES + 1), self._answer) + b"\n")

    def finish(self) -> None:
        """Let the answers that are on their way arrive."""
        for thread in self._serving:
            thread.join(0.5)
