"""What a live view may ask of its job, through the Jupyter server or through the kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nbflight.monitor.client import Client

COMMANDS: dict[str, Callable[[Client, dict[str, Any]], Any]] = {
    "view": lambda client, query: client.view(query),
    # The monitor chooses the path: a browser must not say where files are written.
    "dump": lambda client, _: {"path": client.dump()},
    "abort": lambda client, _: client.abort(reason="the Abort button was pressed"),
}
