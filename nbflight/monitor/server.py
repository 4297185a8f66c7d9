"""The monitor's Unix socket. The job folder's permissions are its authentication."""

from __future__ import annotations

import json
import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from nbflight.errors import FlightError
from nbflight.job.client import PATIENCE_S, socket_address
from nbflight.job.folder import JobFolder

MAX_REQUEST_BYTES = 1 << 22
_AFTER_ERROR_S = 0.05
Answer = Callable[[str, Mapping[str, object]], object]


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
            try:
                self._start_serving(self._listener.accept()[0])
            except Exception:  # As when descriptors or threads have run out. The client asks again.
                time.sleep(_AFTER_ERROR_S)

    def _start_serving(self, connection: socket.socket) -> None:
        try:
            thread = threading.Thread(target=self._serve, args=(connection,), daemon=True)
            thread.start()
        except Exception:
            connection.close()
            raise
        self._serving = {thread, *filter(threading.Thread.is_alive, self._serving)}

    def _serve(self, connection: socket.socket) -> None:
        with suppress(OSError), connection, connection.makefile("rb") as stream:
            connection.settimeout(PATIENCE_S)
            connection.sendall(reply_to(stream.readline(MAX_REQUEST_BYTES + 1), self._answer) + b"\n")

    def finish(self) -> None:
        """Let the answers that are on their way arrive."""
        for thread in self._serving:
            thread.join(0.5)
