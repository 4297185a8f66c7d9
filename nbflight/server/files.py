"""Recordings under the server's root, opened with no kernel."""

from __future__ import annotations

import os
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from nbflight.errors import FlightError

if TYPE_CHECKING:
    from nbflight.view.feed import Feed


class NoSuchFileError(FlightError):
    """The file is absent or may not be served. The message does not say which, so that it reveals nothing."""


def locate(root: str, name: object, allow_hidden: bool) -> Path:
    """As in Jupyter's own file browser, a link inside the root is followed, and `..` cannot leave it."""
    base = Path(root).absolute()
    try:
        path = Path(os.path.normpath(base / str(name)))
        hidden = any(part.startswith(".") for part in path.relative_to(base).parts)
        if path.is_file() and (allow_hidden or not hidden):
            return path
    except (OSError, ValueError, RuntimeError):
        pass
    raise NoSuchFileError(f"there is no file {name!r} inside the server's root folder")


def from_root(root: str, name: object) -> str:
    """The path by which Jupyter knows the file with this absolute path."""
    for base in (Path(root).absolute(), Path(root).resolve()):
        if Path(str(name)).is_relative_to(base):
            return str(Path(str(name)).relative_to(base))
    raise NoSuchFileError(f"{name} is outside the server's root folder. `%flight replay PATH` shows it.")


def answer(path: Path, query: dict[str, object]) -> dict[str, object]:
    status = path.stat()
    return _feed(path, (status.st_mtime_ns, status.st_size)).answer(query)


@lru_cache(maxsize=2)  # For the scrubber, which asks many times. A recording can be large.
def _feed(path: Path, _version: tuple[int, int]) -> Feed:
    # Every Jupyter server loads this module, and few open a recording: spare the rest NumPy.
    from nbflight.formats.nbflight_file import read
    from nbflight.view.feed import Feed

    return Feed.of(read(path))
