"""A live flight recorder and hang debugger for distributed PyTorch."""

from __future__ import annotations

from importlib import import_module
from typing import Any

__version__ = "0.1.0"
__all__ = ["Aborted", "FlightError", "load", "record", "register_dump_writer"]

# Imported on first use, so that a rank never loads IPython and a notebook never loads torch.
_HOMES = {
    "Aborted": "nbflight.errors",
    "FlightError": "nbflight.errors",
    "load": "nbflight.formats.loading",
    "record": "nbflight.rank.autostart",
    "register_dump_writer": "nbflight.job.dump_writers",
    "load_ipython_extension": "nbflight.notebook.extension",
    "unload_ipython_extension": "nbflight.notebook.extension",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nbflight' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
