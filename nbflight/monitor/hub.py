"""The monitor's end of the link: takes the relays' batches, and answers each with its wishes."""

from __future__ import annotations

import base64
import json
import os
import queue
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import zmq
from zmq.utils import z85

from nbflight.errors import FlightError
from nbflight.monitor import link, wire
from nbflight.monitor.head import Head
from nbflight.monitor.host import Batch
from nbflight.monitor.server import reply_to
from nbflight.monitor.watch import Origin

_RELAYED_CALLS = ("status", "abort", "view", "desync", "mark", "seal")
_GATHER_NS = 50_000_000


class _Arrival(NamedTuple):
    sender: bytes
    header: wire.Header
    batch: Batch | None
    received_ns: int


class Hub:
    def __init__(self, wanted: dict[str, Any], head: Head) -> None:
        self._head, self._watch = head, head.watch
        self._session = os.urandom(8).hex()  # A relay that sees a new one tells everything again.
        self._taken: dict[str, int] = {}  # The latest batch from each relay.
        self._arrived: list[_Arrival] = []
        self._replies: queue.SimpleQueue[list[bytes]] = queue.SimpleQueue()
        self._closed = False
        self._relay_key = wire.key_pair(wanted["secret"], "relay")[0]
        self._context: zmq.Context[Any] = zmq.Context()
        # The gate is there before the port: without it ZeroMQ would admit any key.
        self._gate = self._context.socket(zmq.REP)
        self._gate.bind("inproc://zeromq.zap.01")
        self._socket = wire.make_socket(self._context, zmq.ROUTER, wanted["secret"], "hub")
        self._socket.curve_server, self._socket.zap_domain = True, b"nbflight"
        self._socket.heartbeat_ivl, self._socket.heartbeat_timeout = 10_000, 60_000
        self._listen(wanted)
        threading.Thread(target=self._run, daemon=True).start()

    def _listen(self, wanted: dict[str, Any]) -> None:
        folder, name = self._watch.folder, wanted["hosts"][0]
        # A restarted monitor takes the port that the relays know.
        port = wanted["port"] or folder.read(link.PORT).get("port", 0)
        local, anywhere = ("::1", "::") if ":" in name else ("127.0.0.1", "0.0.0.0")
        try:
            self._socket.bind(wire.endpoint(self._socket, local if name in link.LOOPBACK else anywhere, port))
        except zmq.ZMQError as error:
            self._context.destroy(0)
            raise FlightError(
                f"other hosts are not watched: port {port} cannot be opened ({error})"
            ) from None
        bound = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
        folder.write(link.PORT, {"port": int(bound.rpartition(":")[2])})

    def close(self) -> None:
        self._closed = True

    def _run(self) -> None:
        poller = zmq.Poller()
        for polled in (self._gate, self._socket):
            poller.register(polled, zmq.POLLIN)
        while not self._closed:
            ready = dict(poller.poll(2 if self._arrived else 100))
            if self._gate in ready:
                self._admit(self._gate.recv_multipart())
            with self._warning_on_error():
                if self._socket in ready:
                    self._receive(self._socket.recv_multipart())
                if self._is_time_to_take():
                    self._take()
            while not self._replies.empty():
                self._socket.send_multipart(self._replies.get())
        self._context.destroy(0)

    @contextmanager
    def _warning_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            with self._watch.changed:
                text = f"Warning: a message from another host was dropped: {error}"
                if all(message["text"] != text for message in self._watch.journal.messages):
                    self._watch.journal.say(text)

    def _admit(self, request: list[bytes]) -> None:
        version, number, *_, mechanism, key = request
        known = mechanism == b"CURVE" and z85.encode(key) == self._relay_key
        self._gate.send_multipart([version, number, b"200" if known else b"400", b"", b"", b""])

    def _receive(self, frames: list[bytes]) -> None:
        received_ns, (sender, version, kind, body, *rest) = time.time_ns(), frames
        if version != wire.VERSION:
            raise ValueError("it runs another version of nbflight")
        if kind == wire.CALL:
            threading.Thread(target=self._serve, args=(sender, body), daemon=True).start()
            return
        header = wire.Header(**json.loads(body))
        # A batch is sent until it is answered, so it can come twice, or late.
        is_new = header.session == self._session and header.number > self._taken.get(header.relay, 0)
        if is_new and header.folder in {arrival.header.folder for arrival in self._arrived if arrival.batch}:
            self._take()
        self._arrived.append(_Arrival(sender, header, wire.unpack(rest) if is_new else None, received_ns))
        if is_new:
            self._taken[header.relay] = header.number

    def _is_time_to_take(self) -> bool:
        """Relays wait for their answers, so answering them together keeps them in step."""
        if not self._arrived:
            return False
        waited_ns = time.time_ns() - self._arrived[0].received_ns
        return len(self._arrived) >= len(self._watch.remotes) or not 0 <= waited_ns < _GATHER_NS

    def _take(self) -> None:
        watch, batches = self._watch, {}
        arrived, self._arrived = self._arrived, []
        with watch.changed:
            for _, header, batch, _ in arrived:
                if batch:
                    origin = watch.remotes.setdefault(header.folder, Origin(header.host))
                    origin.offset_ns, batches[origin] = header.offset_ns, batch
            watch.take(batches)
            shared = {"session": self._session, "wishes": asdict(watch.wishes)}
            messages = list(watch.journal.messages)
        for sender, header, _, received_ns in arrived:
            news = {"messages": [message for message in messages if message["n"] > header.heard]}
            times = {"asked_ns": header.asked_ns, "received_ns": received_ns, "sent_ns": time.time_ns()}
            self._socket.send_multipart([sender, json.dumps(shared | news | times).encode()])

    def _serve(self, sender: bytes, request: bytes) -> None:
        self._replies.put([sender, reply_to(request, self._answer)])

    def _answer(self, call: str, arguments: dict[str, Any]) -> Any:
        if call == "dump":  # Another host never says where a file is written here. It gets a copy.
            path = Path(self._head.dump())
            return {"name": path.name, "content": base64.b64encode(path.read_bytes()).decode()}
        if call not in _RELAYED_CALLS:
            raise FlightError(f"{call!r} cannot be asked from another host")
        return self._head.answer(call, arguments)
