"""What the view's buttons do, through the Jupyter server or through the kernel."""

from __future__ import annotations

from collections.abc import Callable

from nbflight.job.client import Client
from nbflight.job.messages import AbortReport
from nbflight.view.messages import DumpResult

# They take no arguments: a browser must not say where files are written.
COMMANDS: dict[str, Callable[[Client], DumpResult | AbortReport | None]] = {
    "dump": lambda client: {"path": client.dump()},
    "abort": lambda client: client.abort(reason="Abort was pressed"),
    "dismiss": Client.dismiss,
}
