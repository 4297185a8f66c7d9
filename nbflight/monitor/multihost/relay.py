"""The monitor of a host other than rank 0's: sends its rings to the hub, and passes on calls and orders."""

from __future__ import annotations

import base64
import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nbflight.errors import FlightError
from nbflight.formats import nbflight_file
from nbflight.formats.atomic import replacing
from nbflight.job import user_key
from nbflight.job.client import patience
from nbflight.monitor.local.host import Batch, HostOrders
from nbflight.monitor.multihost import wire
from nbflight.monitor.multihost.uplink import Uplink
from nbflight.protocol.states import RankState
from nbflight.recording.collector.black_box import read_rings


class Relay(Uplink):
    def _read(self) -> Batch:
        return self._host.read()

    def _rewind(self) -> None:
        self._host.rewind()

    def _obey(self, reply: wire.BatchReply) -> None:
        host_orders = HostOrders(**reply["host_orders"])
        self.hurry = host_orders.hurry
        if host_orders.question and (request := host_orders.question["inspect"]):
            request["only_reads"] = not user_key.allows_remote_code()
        for message in reply["messages"]:
            self._journal.heard = message["n"]
            self._journal.say(message["text"], message["kind"])
        self._host.obey(host_orders)

    def finish(self) -> str:
        """This host's ranks have ended. What the hub never got of a run or a crash is kept here."""
        self.settle()
        with self._changed:
            crashed = any(rank.status()["state"] != RankState.EXITED for rank in self._host.ranks.values())
        folder = self._host.folder
        path = ""
        if self._has_sent_all and folder.kind.always_dumps:
            self._journal.echo(f"The job's recording is on rank 0's host, {self._name}.")
        elif not self._has_sent_all and self._host.ranks and (crashed or folder.kind.always_dumps):
            recording = read_rings(folder.path)
            path = str(folder.dump_path(f"{folder.id}-host.nbflight"))
            recording.job.notes.append("Rank 0's host could not be reached, so this holds one host's ranks.")
            nbflight_file.write(recording, path)
            self._journal.echo(f"Rank 0's host cannot be reached. This host's ranks are dumped to {path}")
        self._journal.flush()
        return path

    def answer(self, call: str, arguments: Mapping[str, object]) -> object:
        if call == "finish":
            return self.finish()
        result = self._ask(call, arguments)
        return self._keep(result, str(arguments.get("path") or "")) if call == "dump" else result

    def _ask(self, call: str, arguments: Mapping[str, object]) -> Any:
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

    def _keep(self, dump: dict[str, str], wanted: str) -> str:
        name = Path(dump["name"]).name
        path = Path(wanted) if wanted else self._host.folder.dump_path(name)
        path = path / name if path.is_dir() else path
        with replacing(path) as file:
            file.write(base64.b64decode(dump["content"]))
        return str(path)
