"""What the reader of one format is given, and what it returns."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal, Protocol

from nbflight.formats.sources import READ_ERRORS, InputFile
from nbflight.recording.model import Recording

Syntax = Literal["empty", "json", "pickle", "text", "binary"]
_HEAD_BYTES = 4096
# A log's line may begin with a bracket too, as in "[rank0]: ...".
_JSON = re.compile(rb'[\xef\xbb\xbf\xff\xfe\s]*(\{\s*(["}]|$)|\[\s*([\[\]{"]|$))')
# Protocol 2 and later, or a dict, a list or a call in protocol 0 or 1.
_PICKLE = re.compile(rb"\x80|\([dl]p\d|[}\]][q(]|c[\w.]+\n[\w.]+\n(\(|p\d)")
_CONTROL = re.compile(r"[\x01-\x06\x0e-\x1a\x1c-\x1f]")


class OpenFile:
    """A file whose first bytes have been read. An error in reading them is raised by ``read``."""

    def __init__(self, source: InputFile, cleanup: ExitStack) -> None:
        self.source = source
        self.head = b""
        self._error: Exception | None = None
        try:
            self._stream = source.open()
            cleanup.callback(self._stream.close)
            self.head = self._stream.read(_HEAD_BYTES)
        except READ_ERRORS as error:
            self._error = error
        self.encoding = json.detect_encoding(self.head)
        self.syntax = _syntax(self.head, self.encoding)

    def read(self, size: int) -> bytes:
        """Up to ``size`` more bytes, from where ``head`` or the last read ended."""
        if self._error:
            raise self._error
        return self._stream.read(size)


def _syntax(head: bytes, encoding: str) -> Syntax:
    without_nulls = head.replace(b"\0", b"")  # As in UTF-16.
    if not without_nulls:
        return "empty"
    if _JSON.match(without_nulls):
        return "json"
    if _PICKLE.match(head):
        return "pickle"
    return "binary" if _CONTROL.search(head.decode(encoding, "replace")) else "text"


@dataclass(frozen=True)
class Result:
    """What a reader made of all the files that it took."""

    build: Callable[[], Recording] | None  # None if no file was usable.
    problems: Sequence[str] = ()  # Why files were unusable.
    lacks_ranks: bool = False  # More files of the same job may lie in archives nearby.
    note_if_unused: str = ""  # For the user, if the recording is made from another format.
    add_to: Callable[[Recording], None] | None = None  # For a format that only adds to PyTorch's dumps.


class Reader(Protocol):
    """Gathers the files of one format."""

    def accepts(self, file: OpenFile) -> bool:
        """Decides from the file's name and first bytes."""

    def add(self, file: OpenFile) -> bool:
        """Reads the file, which is closed afterwards. False if it was not of this format after all."""

    def finish(self) -> Result: ...

    def close(self) -> None: ...
