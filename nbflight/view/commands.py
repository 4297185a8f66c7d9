"""What the view's buttons do, through the Jupyter server or through the kernel."""

from __future__ import annotations

from collections.abc import Callable

from nbflight.errors import FlightError
from nbflight.job.client import Client
from nbflight.job.messages import AbortReport
from nbflight.protocol.codec import from_json
from nbflight.protocol.inspection import Inspected
from nbflight.view.messages import DumpResult, InspectQuery

# They take no arguments: a browser must not say where files are written.
COMMANDS: dict[str, Callable[[Client], DumpResult | AbortReport | None]] = {
    "dump": lambda client: {"path": client.dump()},
    "abort": lambda client: client.abort(reason="Abort was pressed"),
    "dismiss": Client.dismiss,
}


def inspect(client: Client, query: object) -> Inspected:
    try:
        asked = from_json(query, InspectQuery)
    except (TypeError, ValueError, LookupError):
        raise FlightError("inspect needs an expression and the number of a frame") from None
    return client.inspect(asked["expression"], None, asked["frame"])
