"""The monitor of a host other than rank 0's: it sends its rings to the hub, and passes on calls and orders.

It reads the rings again only when the last batch has been answered. While the link is cut the rings are
its buffer, so its memory is level and nothing waits for it.
"""

from __future__ import annotations

import base64
import itertools
import json
import os
import socket
import threading
import time
from collections import deque
from pathlib import Path
from typing import Any

import zmq

from nbflight.errors import FlightError
from nbflight.formats import nbflight_file
from nbflight.formats.atomic import replacing
from nbflight.monitor import wire
from nbflight.monitor.client import patience
from nbflight.monitor.host import Batch, Host, Wishes
from nbflight.monitor.journal import Journal
from nbflight.recording.collector import read_rings

_RECONNECT_S = 3.0  # TCP backs off for minutes on a cut link; a new connection does not.
_LOST_S = 5.0
_SOUNDINGS = 5
# A read costs by the ring more than by the record, here and in the hub, so more are read half as often.
_MANY_RINGS = 32


class Relay:
    def __init__(
        self, wanted: dict[str, Any], host: Host, journal: Journal, changed: threading.Condition
    ) -> None:
        self._wanted, self._host, self._journal, self._changed = wanted, host, journal, changed
        self._context: zmq.Context[Any] = zmq.Context()
        self._names = itertools.cycle(wanted["hosts"])
        self._name = next(self._names)
        self._socket = self._connect()
        self._identity = host.folder.id, socket.gethostname(), os.urandom(8).hex()
        self._session = ""
        self._number = self._polls = self._delivered_polls = 0
        self._offsets: deque[tuple[int, int]] = deque(maxlen=256)  # Round trips, and the offsets they gave.
        self._heard_at = time.monotonic()
        self._over_at_poll = 0
        self._closed = self.hurry = False
        threading.Thread(target=self._run, daemon=True).start()

    def _connect(self) -> zmq.Socket[bytes]:
        made = wire.make_socket(self._context, zmq.DEALER, self._wanted["secret"], "relay")
        made.curve_serverkey = wire.key_pair(self._wanted["secret"], "hub")[0]
        try:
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
    def _has_told_all(self) -> bool:
        return 0 < self._over_at_poll <= self._delivered_polls

    @property
    def settled(self) -> bool:
        """The ranks' last words have been delivered, or cannot be."""
        return self._has_told_all or self._lost

    def finish(self) -> str:
        """This host's ranks have ended. What the hub never got of a run or a crash is kept here."""
        with self._changed:
            self._changed.wait_for(lambda: self.settled, 2 * _LOST_S)
            crashed = any(rank.status().get("state") != "exited" for rank in self._host.ranks.values())
        folder, path = self._host.folder, ""
        if self._has_told_all and folder.kind == "run":
            self._journal.echo(f"The job's recording is on rank 0's host, {self._name}.")
        elif not self._has_told_all and self._host.ranks and (crashed or folder.kind == "run"):
            recording, path = read_rings(folder.path), str(folder.dump_path(f"{folder.id}-host.nbflight"))
            recording.job.notes.append("Rank 0's host could not be reached, so this holds one host's ranks.")
            nbflight_file.write(recording, path)
            self._journal.echo(f"Rank 0's host cannot be reached. This host's ranks are dumped to {path}")
        self._journal.flush()
        return path

    def _run(self) -> None:
        try:
            while not self._closed:
                self._send_news()
        except Exception as error:
            with self._changed:
                self._journal.say(f"Warning: this host's link to the job's monitor has failed: {error}")
        self._socket.close()

    def _send_news(self) -> None:
        with self._changed:
            stride = 2 if len(self._host.ranks) > _MANY_RINGS and not self.hurry else 1
            self._changed.wait_for(lambda: self._polls >= self._delivered_polls + stride)
            polls, batch = self._polls, self._host.read() if self._session and not self._closed else Batch()
        self._number += 1
        if reply := self._deliver(wire.pack(batch)):
            self._follow(reply, polls)

    def _deliver(self, frames: list[bytes]) -> dict[str, Any] | None:
        wait_s = _RECONNECT_S + sum(map(len, frames)) / 1e6
        while not self._closed:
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
            self._name = self._name if self._session else next(self._names)
            self._socket = self._connect()
        return None

    def _timed(self, reply: dict[str, Any]) -> dict[str, Any]:
        """NTP's estimate. The shortest recent round trip gives the best one."""
        out_ns, back_ns = reply["received_ns"] - reply["asked_ns"], time.time_ns() - reply["sent_ns"]
        self._offsets.append((out_ns + back_ns, (out_ns - back_ns) // 2))
        self._heard_at = time.monotonic()
        return reply

    def _follow(self, reply: dict[str, Any], polls: int) -> None:
        with self._changed:
            if self._closed:
                return
            if reply["session"] != self._session:
                # The first round trip includes the handshake, so it tells the clocks badly.
                if len(self._offsets) >= _SOUNDINGS:
                    self._session = reply["session"]
                    self._host.rewind()
                return
            wishes = Wishes(**reply["wishes"])
            self._delivered_polls, self.hurry = polls, wishes.hurry
            for message in reply["messages"]:
                self._journal.heard = message["n"]
                self._journal.say(message["text"], message["kind"])
            self._host.obey(wishes)
            self._changed.notify_all()

    def answer(self, call: str, arguments: dict[str, Any]) -> Any:
        if call == "finish":
            return self.finish()
        result = self._ask(call, arguments)
        return self._keep(result, arguments.get("path")) if call == "dump" else result

    def _ask(self, call: str, arguments: dict[str, Any]) -> Any:
        deadline = time.monotonic() + patience(self._host.folder, call) - 1
        request = json.dumps({"call": call, "arguments": arguments}).encode()
        with self._connect() as asking:
            asking.send_multipart([wire.VERSION, wire.CALL, request])
            while not asking.poll(100):
                if self._lost or time.monotonic() > deadline:
                    raise FlightError(f"the job's monitor, on rank 0's host {self._name}, cannot be reached")
            reply = json.loads(asking.recv())
        if "error" in reply:
            raise FlightError(reply["error"])
        return reply["result"]

    def _keep(self, dump: dict[str, str], wanted: str | None) -> str:
        name = Path(dump["name"]).name
        path = Path(wanted) if wanted else self._host.folder.dump_path(name)
        path = path / name if path.is_dir() else path
        with replacing(path) as file:
            file.write(base64.b64decode(dump["content"]))
        return str(path)
