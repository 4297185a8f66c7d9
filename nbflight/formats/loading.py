"""From whatever paths the user names to a recording."""

from __future__ import annotations

import os
from pathlib import Path

from nbflight.errors import FlightError
from nbflight.formats import nbflight_file
from nbflight.recording.model import Recording


def load(*paths: str | os.PathLike[str]) -> Recording:
    """Read a .nbflight file, or a folder of them."""
    files = [Path(path) for path in paths]
    if len(files) == 1 and any(files[0].glob("*.ring")):
        from nbflight.recording.collector import read_rings

        return read_rings(files[0])
    files = [file for path in files for file in (path.rglob("*.nbflight") if path.is_dir() else [path])]
    if not files:
        raise FlightError("no recording found")
    return max(map(nbflight_file.read, files), key=lambda found: (found.job.attempt, found.job.taken_ns))
