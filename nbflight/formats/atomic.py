"""Writing a file so that a reader, or a crash, sees either all of it or what was there before."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from nbflight.errors import FlightError
from nbflight.job.settings import DUMP_FOLDER


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Opens a file that replaces ``path`` once it is closed. It is private, as it may hold source lines."""
    target = Path(path)
    unfinished = target.parent / f".nbflight-{uuid.uuid4().hex}.tmp"
    try:
        _make_folder(target.parent)
        descriptor, has_name = _create(unfinished)
        with os.fdopen(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
            if not has_name:
                os.link(
                    f"/proc/self/fd/{descriptor}", unfinished, src_dir_fd=descriptor, follow_symlinks=True
                )
        unfinished.replace(target)
    except OSError as error:
        raise FlightError(f"cannot write {target}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            unfinished.unlink()


def _create(path: Path) -> tuple[int, bool]:
    """A file with no name, so that a kill leaves nothing. Where that cannot be, as on NFS, it has one."""
    with suppress(OSError, AttributeError):
        return os.open(path.parent, os.O_WRONLY | os.O_TMPFILE, 0o600), False
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), True


def _make_folder(folder: Path) -> None:
    """The default folder of dumps appears in the user's project unasked, so it keeps itself out of git."""
    folder.mkdir(parents=True, exist_ok=True)
    if folder.name == DUMP_FOLDER:
        with suppress(FileExistsError), (folder / ".gitignore").open("x", encoding="utf-8") as file:
            file.write("*\n")
