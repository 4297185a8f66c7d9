"""Hands each input file to the reader of its format."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from fnmatch import fnmatch
from itertools import chain
from pathlib import Path
from posixpath import basename

from nbflight.formats import sources
from nbflight.formats.logs.reader import LogReader
from nbflight.formats.nbflight_reader import RecordingReader
from nbflight.formats.pytorch.reader import DumpReader
from nbflight.formats.reading import OpenFile, Reader, Result
from nbflight.formats.sources import InputFile
from nbflight.recording.ring.layout import SUFFIX as RING_SUFFIX

# A file goes to the first reader that accepts it. DumpReader is last because it also accepts
# unreadable files that may have been meant as dumps, to report them as damaged.
READERS: tuple[Callable[[], Reader], ...] = (RecordingReader, LogReader, DumpReader)
RINGS = f"rank-*{RING_SUFFIX}"
_OTHER_ARCHIVES = (".zst", ".7z", ".rar", ".lz4")
_IS_TEXT = (
    "is text, but shows no timeout, traceback or failed rank of a distributed PyTorch job. "
    "If the job is hanging now, run `nbflight scan` on its host"
)


def read_files(to_unpack: Sequence[Path], plain: Sequence[Path] = ()) -> tuple[list[Result], list[str]]:
    """Each reader's result, and advice on the files that were passed over, for when none is usable."""
    advice = []
    with ExitStack() as open_readers:
        readers = [open_readers.enter_context(closing(make())) for make in READERS]
        for source in chain(*map(sources.unpacked, to_unpack), map(sources.plain, plain)):
            if basename(source.name).startswith("._"):  # macOS puts one beside each file in an archive.
                continue
            if why := _why_unopened(source) or _dispatch(source, readers):
                advice.append(f"{source.name} {why}")
        return [reader.finish() for reader in readers], advice


def _dispatch(source: InputFile, readers: Sequence[Reader]) -> str:
    """Returns advice if the user named a file that says nothing."""
    with ExitStack() as cleanup:
        file = OpenFile(source, cleanup)
        is_read = any(reader.accepts(file) and reader.add(file) for reader in readers)
    if source.is_named and file.syntax == "empty":
        return "is empty"
    return _IS_TEXT if source.is_named and file.syntax == "text" and not is_read else ""


def _why_unopened(source: InputFile) -> str:
    name = basename(source.name).lower()
    if name.endswith(sources.ARCHIVE_SUFFIXES) and not source.is_named:
        return "is packed twice: unpack the outer archive, and give the folder"
    if name.endswith(_OTHER_ARCHIVES):
        return "is no zip, tar, gzip, bzip2 or xz file: unpack it, and give the folder"
    return "is a ring of a job: give the folder that it is in, unpacked" if fnmatch(name, RINGS) else ""
