"""The monitor's end of the link: takes the relays' batches, and answers each with its orders."""

from __future__ import annotations

import base64
import json
import os
import queue
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import zmq
from zmq.utils import z85

from nbflight.errors import FlightError
from nbflight.job import link, user_key
from nbflight.job.link import Link
from nbflight.monitor.head import Head
from nbflight.monitor.local.host import Batch
from nbflight.monitor.multihost import wire
from nbflight.monitor.multihost.limited import check_ranges, only_operations
from nbflight.monitor.server import reply_to
from nbflight.monitor.tracker import Origin
from nbflight.text.phrases import shorten

_RELAYED_CALLS = ("status", "overview", "abort", "dismiss", "view", "desync", "stacks", "mark", "seal")
_GATHER_NS = 50_000_000
_MAX_NAME = 64
_FULL, _LIMITED = "full", "limited"


class _Arrival(NamedTuple):
    sender: bytes
    header: wire.Header
    batch: Batch | None
    received_ns: int
    is_limited: bool


class Hub:
    def __init__(self, wanted: Link, head: Head) -> None:
        self._head = head
        self._tracker = head.tracker
        self._session = os.urandom(8).hex()  # A relay that sees a new one tells everything again.
        self._taken: dict[str, int] = {}  # The latest batch from each relay.
        self._arrived: list[_Arrival] = []
        self._replies: queue.SimpleQueue[list[bytes]] = queue.SimpleQueue()
        self._closed = False
        self._users = {wire.key_pair(wanted["secret"], "relay")[0]: _FULL}  # By their public keys.
        if "ticket" in wanted:
            self._users[wire.key_pair(wanted["ticket"], "relay")[0]] = _LIMITED
        self._limited_warning = (
            "Warning: another host does not have this host's key. Its operations are diagnosed here, without "
            f"source lines, but its ranks cannot be aborted from here. {link.how_to_link_fully(wanted)}"
        )
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        # The gate is there before the port: without it ZeroMQ would admit any key.
        self._gate = self._context.socket(zmq.REP)
        self._gate.bind("inproc://zeromq.zap.01")
        self._socket = wire.make_socket(self._context, zmq.ROUTER, wanted["secret"], "hub")
        self._socket.curve_server = True
        self._socket.zap_domain = b"nbflight"
        self._socket.heartbeat_ivl = 10_000
        self._socket.heartbeat_timeout = 60_000
        self._listen(wanted)
        threading.Thread(target=self._run, daemon=True).start()

    def _listen(self, wanted: Link) -> None:
        folder = self._tracker.folder
        name = wanted["hosts"][0]
        # A restarted monitor takes the port that the relays know.
        port = wanted["port"] or folder.read(link.PORT).get("port", 0)
        local = "::1" if wire.needs_ipv6(name) else "127.0.0.1"
        anywhere = "::" if any(map(wire.needs_ipv6, wanted["hosts"])) else "0.0.0.0"  # "::" takes both.
        try:
            self._socket.bind(wire.endpoint(self._socket, local if name in link.LOOPBACK else anywhere, port))
        except zmq.ZMQError as error:
            self._context.destroy(0)
            raise FlightError(
                f"other hosts are not watched: port {port} cannot be opened ({error})"
            ) from None
        bound = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
        key = wire.key_pair(wanted["secret"], "hub")[0].decode()
        folder.write(link.PORT, {"port": int(bound.rpartition(":")[2]), "key": key})

    def close(self) -> None:
        self._closed = True

    def _run(self) -> None:
        poller = zmq.Poller()
        for polled in (self._gate, self._socket):
            poller.register(polled, zmq.POLLIN)
        while not self._closed:
            with self._warning_on_error():
                ready = dict(poller.poll(2 if self._arrived else 100))
                if self._gate in ready:
                    self._admit(self._gate.recv_multipart())
                if self._socket in ready:
                    self._receive(self._socket.recv_multipart(copy=False))
            with self._warning_on_error():
                if self._is_time_to_take():
                    self._take()
                while not self._replies.empty():
                    self._socket.send_multipart(self._replies.get())
        self._context.destroy(0)

    @contextmanager
    def _warning_on_error(self, is_limited: bool = False) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            why = "it cannot be read" if is_limited else error  # An error can quote the sender.
            self._tracker.journal.say_once(f"Warning: a message from another host was dropped: {why}")

    def _admit(self, request: list[bytes]) -> None:
        """ZeroMQ attaches the answer's user id to each message of that connection."""
        version, number, *_, mechanism, key = request
        user = self._users.get(z85.encode(key), "") if mechanism == b"CURVE" else ""
        self._gate.send_multipart([version, number, b"200" if user else b"400", b"", user.encode(), b""])

    def _receive(self, frames: list[zmq.Frame]) -> None:
        received_ns = time.time_ns()
        is_limited = frames[-1].get("User-Id") != _FULL
        with self._warning_on_error(is_limited):
            sender, version, kind, body, *rest = (frame.bytes for frame in frames)
            if version != wire.VERSION:
                self._tracker.journal.say_once(
                    "Warning: another host runs another version of nbflight, and is not watched."
                )
            elif kind != wire.CALL:
                self._receive_batch(_Arrival(sender, wire.header(body), None, received_ns, is_limited), rest)
            elif is_limited:
                self._replies.put([sender, json.dumps({"error": "a limited link takes no calls"}).encode()])
            else:
                threading.Thread(target=self._serve, args=(sender, body), daemon=True).start()

    def _receive_batch(self, arrival: _Arrival, frames: list[bytes]) -> None:
        header = arrival.header
        if arrival.is_limited:  # Names of its own keep it from passing for another host.
            header = header._replace(folder=_LIMITED + header.folder, relay=_LIMITED + header.relay)
        # A batch is sent until it is answered, so it can come twice, or late.
        is_current = header.session == self._session_for(arrival.is_limited)
        if is_current and header.number > self._taken.get(header.relay, 0):
            if header.folder in {other.header.folder for other in self._arrived if other.batch}:
                self._take()
            batch = wire.unpack(frames)
            arrival = arrival._replace(
                batch=only_operations(batch, _LIMITED) if arrival.is_limited else batch
            )
            self._taken[header.relay] = header.number
        self._arrived.append(arrival._replace(header=header))

    def _session_for(self, is_limited: bool) -> str:
        """A limited host cannot begin an attempt. So it sends its rings again when another host has."""
        collector = self._tracker.collector
        return (
            f"{self._session}-{collector.job.attempt}-{collector.world_size}" if is_limited else self._session
        )

    def _is_time_to_take(self) -> bool:
        """Relays wait for their answers, so answering them together keeps them in step."""
        if not self._arrived:
            return False
        waited_ns = time.time_ns() - self._arrived[0].received_ns
        return len(self._arrived) >= len(self._tracker.remotes) or not 0 <= waited_ns < _GATHER_NS

    def _take(self) -> None:
        tracker = self._tracker
        batches = {}
        arrived, self._arrived = self._arrived, []
        with tracker.changed:
            for _, header, batch, _, is_limited in arrived:
                if batch and is_limited:
                    with self._warning_on_error(is_limited):
                        self._take_limited(header, batch)
                elif batch:
                    origin = tracker.remotes.setdefault(header.folder, Origin(header.host))
                    origin.offset_ns = header.offset_ns
                    batches[origin] = batch
            tracker.take(batches)
            host_orders = asdict(tracker.host_orders)
            messages = list(tracker.journal.messages)
        for sender, header, _, received_ns, is_limited in arrived:
            reply = wire.BatchReply(
                session=self._session_for(is_limited),
                asked_ns=header.asked_ns,
                received_ns=received_ns,
                sent_ns=time.time_ns(),
            )
            if not is_limited:
                reply |= {
                    "host_orders": host_orders,
                    "messages": [it for it in messages if it["n"] > header.heard],
                }
            self._socket.send_multipart([sender, json.dumps(reply).encode()])

    def _take_limited(self, header: wire.Header, batch: Batch) -> None:
        tracker = self._tracker
        world_size = tracker.collector.world_size
        check_ranges(batch, world_size)
        if header.folder not in tracker.remotes:
            if sum(origin.is_limited for origin in tracker.remotes.values()) >= world_size:
                return
            tracker.remotes[header.folder] = Origin(shorten(header.host, _MAX_NAME), is_limited=True)
            self._tracker.journal.say_once(self._limited_warning)
        origin = tracker.remotes[header.folder]
        origin.offset_ns = header.offset_ns
        batch.sampled = tracker.host_orders.sample
        tracker.take({origin: batch})

    def _serve(self, sender: bytes, request: bytes) -> None:
        self._replies.put([sender, reply_to(request, self._answer)])

    def _answer(self, call: str, arguments: Mapping[str, object]) -> object:
        if call == "dump":  # Another host never says where a file is written here. It gets a copy.
            path = Path(self._head.dump())
            return {"name": path.name, "content": base64.b64encode(path.read_bytes()).decode()}
        if call == "inspect":
            return self._head.answer(call, {**arguments, "only_reads": not user_key.allows_remote_code()})
        if call not in _RELAYED_CALLS:
            raise FlightError(f"{call!r} cannot be asked from another host")
        return self._head.answer(call, arguments)
