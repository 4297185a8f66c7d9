"""The files behind a path: itself, those in a folder, or those in an archive. Nothing is extracted."""

from __future__ import annotations

import bz2
import gzip
import lzma
import os
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from nbflight.errors import FlightError
from nbflight.formats import limits
from nbflight.formats.nbflight_file import DOCUMENT, SUFFIX, ZIP_ERRORS

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz")
READ_ERRORS = (OSError, tarfile.TarError, lzma.LZMAError, *ZIP_ERRORS)
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_TAR_MAGIC = slice(257, 262)


class InputFile(NamedTuple):
    """A file on disk or in an archive. A tar's member can be opened only until the next one is yielded."""

    name: str
    size: int  # 0 when unknown.
    open: Callable[[], IO[bytes]]
    is_recording: bool = False
    is_named: bool = False  # By the user, who thereby says that it is meant as input.


def files_under(folder: Path) -> list[Path]:
    found = []
    for root, folders, names in os.walk(folder):
        is_deepest = len(Path(root).relative_to(folder).parts) >= limits.MAX_FOLDER_DEPTH
        folders[:] = [] if is_deepest else sorted(name for name in folders if not name.startswith("."))
        # is_file leaves out named pipes, which PyTorch puts beside its dumps and which would block a read.
        found += [path for name in sorted(names) if (path := Path(root, name)).is_file()]
        limits.check_count(str(folder), len(found), limits.MAX_FILES, "files")
    return found


def is_too_deep(folder: Path) -> bool:
    """True if ``files_under`` leaves out some of its folders for their depth."""
    return folder.is_dir() and any(folder.glob("*/" * (limits.MAX_FOLDER_DEPTH + 1) + "*"))


def plain(path: Path) -> InputFile:
    return InputFile(str(path), path.stat().st_size, lambda: path.open("rb"), path.suffix.lower() == SUFFIX)


def unpacked(path: Path) -> Iterator[InputFile]:
    """The members of an archive, or else the file itself. The content decides, not the name."""
    try:
        with path.open("rb") as file:
            head = file.read(512)
        decompress = next(
            (opener for magic, opener in _DECOMPRESSORS.items() if head.startswith(magic)), None
        )
        if head.startswith(b"PK") and path.suffix.lower() != SUFFIX:
            yield from _zip_members(path)
        elif decompress or head[_TAR_MAGIC] == b"ustar":
            yield from _stream_members(path, partial(decompress or open, path, "rb"))
        else:
            yield plain(path)._replace(is_named=True)
    except READ_ERRORS as error:
        raise FlightError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _zip_members(path: Path) -> Iterator[InputFile]:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        if DOCUMENT in archive.namelist():
            yield plain(path)._replace(is_recording=True, is_named=True)
            return
        limits.check_count(str(path), len(members), limits.MAX_FILES, "files")
        limits.check_expansion(str(path), path.stat().st_size, sum(member.file_size for member in members))
        for member in members:
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                # For other methods, zipfile puts no bound on what one read expands to.
                raise FlightError(f"{path} is not compressed with deflate: unpack it, and give the folder")
            if not member.is_dir():
                yield _member(path, member.filename, member.file_size, partial(archive.open, member))


def _stream_members(path: Path, open_stream: Callable[[], Any]) -> Iterator[InputFile]:
    with open_stream() as stream:
        is_tar = stream.read(512)[_TAR_MAGIC] == b"ustar"
        stream.seek(0)
        metered: Any = _Metered(stream, path)
        if not is_tar:
            name = str(path.with_suffix(""))
            yield InputFile(name, 0, lambda: metered, name.lower().endswith(SUFFIX), is_named=True)
            return
        with tarfile.open(fileobj=metered, mode="r|", bufsize=1 << 16) as archive:
            claimed = 0
            for count, member in enumerate(archive):
                claimed += member.size
                limits.check_count(str(path), count, limits.MAX_FILES, "files")
                limits.check_expansion(str(path), path.stat().st_size, claimed)
                if member.isfile():
                    yield _member(path, member.name, member.size, partial(archive.extractfile, member))


def _member(archive: Path, name: str, size: int, opener: Callable[[], Any]) -> InputFile:
    return InputFile(f"{archive}/{name.replace(chr(92), '/')}", size, opener, name.lower().endswith(SUFFIX))


class _Metered:
    """A decompressed stream that stops at the limit of expansion, whatever its headers claim."""

    def __init__(self, stream: IO[bytes], path: Path) -> None:
        self._stream = stream
        self._name = str(path)
        self._packed = path.stat().st_size

    def read(self, size: int) -> bytes:
        data = self._stream.read(min(size, limits.allowed_expansion(self._packed) + 1))
        limits.check_expansion(self._name, self._packed, self._stream.tell())
        return data

    def close(self) -> None:
        """The stream belongs to whoever opened it."""
