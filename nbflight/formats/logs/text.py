"""Streams a log, and hands on only the parts that may matter."""

from __future__ import annotations

import codecs
import re
from collections import Counter
from collections.abc import Iterator

from nbflight.formats.reading import OpenFile

MAX_LINE = 1 << 16  # A longer line is read as several.
_BLOCK_BYTES = 1 << 14
# Each message that is read has one of these in it, or close to it.
_KEYWORDS = (
    "WorkNCCL(",
    "ProcessGroupNCCL",
    'File "',
    "exitcode",
    "collective",
    "monitoredBarrier",
    "Timed out",
    "ommunicator",
    "OMP_NUM_THREADS env",
)
_ESCAPES = re.compile(r"\x1b\[[\d;?]*[A-Za-z]|\0+")
_TERMINAL_WIDTHS = range(40, 320)
_OWN_LINE = re.compile(r'\[rank\d+\]:|^\s*File "|Traceback \(most|^[\w.]+(Error|Exception)\b')


def relevant_parts(file: OpenFile) -> Iterator[str]:
    """Runs of whole lines, from the blocks that hold a keyword and those beside them."""
    before = carried = ""
    was_relevant = False
    for block in _blocks(file):
        is_relevant = any(keyword in block for keyword in _KEYWORDS)
        if is_relevant or was_relevant:
            text = carried + before + block
            cut = max(text.rfind("\n"), text.rfind("\r")) + 1
            cut = len(text) if len(text) - cut > MAX_LINE or not is_relevant else cut
            yield _ESCAPES.sub("", text[:cut])
            before = ""
            carried = text[cut:]
        else:
            before = block
        was_relevant = is_relevant
    yield _ESCAPES.sub("", carried)


def _blocks(file: OpenFile) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder(file.encoding)("replace")
    data = file.head + file.read(_BLOCK_BYTES)
    while data:
        yield decoder.decode(data)
        data = file.read(_BLOCK_BYTES)


def unwrapped_lines(text: str) -> Iterator[str]:
    """A terminal has wrapped the text if several lines are exactly as long as the longest."""
    lines = text.splitlines()
    lengths = Counter(map(len, set(lines)))
    width = max(lengths, default=0)
    is_wrapped = width in _TERMINAL_WIDTHS and lengths[width] > 2
    pieces: list[str] = []
    for line in lines:
        if pieces and not (is_wrapped and len(pieces[-1]) == width and not _OWN_LINE.search(line)):
            yield "".join(pieces)
            pieces = []
        pieces.append(line)
    yield "".join(pieces)
