"""The connection from a host's monitor to the hub: sends one batch at a time, and compares the clocks.

The rings are read again only when the last batch has been answered. While the link is cut the rings are
the buffer, so memory is level and nothing waits for the link.
"""

from __future__ import annotations

import itertools
import json
import os
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections import deque

import zmq

from nbflight.errors import FlightError
from nbflight.job.link import Link
from nbflight.monitor.journal import Journal
from nbflight.monitor.local.host import Batch, Host
from nbflight.monitor.multihost import wire

_RECONNECT_S = 3.0  # TCP backs off for minutes on a cut link; a new connection does not.
_LOST_S = 5.0
_AFTER_ERROR_S = 0.5
_CLOCK_SAMPLES = 5
# A read costs by the ring more than by the record, here and in the hub, so more are read half as often.
_MANY_RINGS = 32


class Uplink(ABC):
    def __init__(self, wanted: Link, host: Host, journal: Journal, changed: threading.Condition) -> None:
        self._wanted = wanted
        self._host = host
        self._journal = journal
        self._changed = changed
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._names = itertools.cycle(wanted["hosts"])
        self._name = next(self._names)
        self._socket = self._connect()
        self._identity = host.folder.id, socket.gethostname(), os.urandom(8).hex()
        self._session = ""
        self._number = self._polls = self._delivered_polls = 0
        self._offsets: deque[tuple[int, int]] = deque(maxlen=256)  # Round trips, and the offsets they gave.
        self._heard_at = time.monotonic()
        self._over_at_poll = 0
        self._errors: set[type] = set()
        self._closed = self.hurry = False
        threading.Thread(target=self._run, daemon=True).start()

    @abstractmethod
    def _read(self) -> Batch:
        """What is new on this host."""

    @abstractmethod
    def _rewind(self) -> None:
        """Make the next batch hold everything, for a hub that has heard nothing yet."""

    @abstractmethod
    def _obey(self, reply: wire.BatchReply) -> None:
        """Act on the hub's answer to a batch."""

    def _connect(self) -> zmq.Socket[bytes]:
        made = wire.make_socket(self._context, zmq.DEALER, self._wanted["secret"], "relay")
        # The hub answers to this id. ZeroMQ's own ids count up, so another peer could ask for one.
        made.routing_id = os.urandom(16).hex().encode()
        try:
            made.curve_serverkey = (
                self._wanted.get("hub_key", "").encode() or wire.key_pair(self._wanted["secret"], "hub")[0]
            )
            made.connect(wire.endpoint(made, self._name, self._wanted["port"]))
        except zmq.ZMQError as error:
            made.close()
            raise FlightError(f"the job's monitor cannot be reached at {self._name}: {error}") from None
        return made

    def close(self) -> None:
        self._closed = True

    def poll(self, elapsed_s: float) -> None:
        self._polls += 1
        self._over_at_poll = (self._over_at_poll or self._polls) if self._host.over else 0
        self._changed.notify_all()

    @property
    def _lost(self) -> bool:
        return time.monotonic() - self._heard_at > _LOST_S

    @property
    def _has_sent_all(self) -> bool:
        return 0 < self._over_at_poll <= self._delivered_polls

    @property
    def settled(self) -> bool:
        """The ranks' last records have been delivered, or cannot be."""
        return self._has_sent_all or self._lost

    def settle(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.settled, 2 * _LOST_S)

    def _run(self) -> None:
        while not self._closed:
            try:
                self._send_news()
            except Exception as error:
                self._start_again(error)
        self._socket.close()

    def _start_again(self, error: Exception) -> None:
        """A batch may have been read and not sent, so everything is sent again."""
        self._socket.close()
        self._session = ""
        if type(error) not in self._errors:
            self._errors.add(type(error))
            self._journal.say(
                f"Warning: the link to the job's monitor met an error and starts again: {error!r:.200}"
            )
        time.sleep(_AFTER_ERROR_S)

    def _send_news(self) -> None:
        with self._changed:
            stride = 2 if len(self._host.ranks) > _MANY_RINGS and not self.hurry else 1
            self._changed.wait_for(lambda: self._polls >= self._delivered_polls + stride)
            polls = self._polls
            batch = self._read() if self._session and not self._closed else Batch()
        self._number += 1
        if reply := self._deliver(wire.pack(batch)):
            self._follow(reply, polls)

    def _deliver(self, frames: list[bytes]) -> wire.BatchReply | None:
        wait_s = _RECONNECT_S + sum(map(len, frames)) / 1e6
        while not self._closed:
            if self._socket.closed:
                # Stay with an address that has answered.
                self._name = self._name if self._offsets else next(self._names)
                self._socket = self._connect()
            place = self._session, self._number, self._journal.heard
            header = wire.Header(
                *self._identity, *place, min(self._offsets, default=(0, 0))[1], time.time_ns()
            )
            self._socket.send_multipart(
                [wire.VERSION, wire.BATCH, json.dumps(header._asdict()).encode(), *frames]
            )
            if self._socket.poll(int(wait_s * 1000)):
                return self._timed(json.loads(self._socket.recv()))
            self._socket.close()
        return None

    def _timed(self, reply: wire.BatchReply) -> wire.BatchReply:
        """NTP's estimate. The shortest recent round trip gives the best one."""
        out_ns, back_ns = reply["received_ns"] - reply["asked_ns"], time.time_ns() - reply["sent_ns"]
        self._offsets.append((out_ns + back_ns, (out_ns - back_ns) // 2))
        self._heard_at = time.monotonic()
        return reply

    def _follow(self, reply: wire.BatchReply, polls: int) -> None:
        with self._changed:
            if self._closed:
                return
            if reply["session"] != self._session:
                # The first round trip includes the handshake, so it tells the clocks badly.
                if len(self._offsets) >= _CLOCK_SAMPLES:
                    self._session = reply["session"]
                    self._rewind()
                return
            self._delivered_polls = polls
            self._obey(reply)
            self._changed.notify_all()
