"""Turns a size mismatch on Gloo, which would kill the process, into an exception.

Before an operation each rank posts its sizes in a file that the host's ranks share, and then reads
its peers'. Nobody waits: of two ranks that disagree, the later one sees it and does not issue.
"""

from __future__ import annotations

import math
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from zlib import crc32

from nbflight.rank.recorder import Operation

_ENTRIES = 1 << 15
_MAX_BYTES = 1 << 44
_NEIGHBOURS = 32  # Ranks further away than this are rarely on the same host.
# Operations whose ranks must all pass the same number of bytes, and the side that counts.
_EVEN = {
    **dict.fromkeys(("all_reduce", "all_reduce_coalesced", "broadcast", "reduce", "gather"), 0),
    **dict.fromkeys(("all_gather", "all_gather_into_tensor", "reduce_scatter_tensor"), 0),
    **dict.fromkeys(("all_gather_coalesced", "all_gather_into_tensor_coalesced"), 0),
    "reduce_scatter_tensor_coalesced": 0,
    "scatter": 1,
}
_SAME_ON_THE_WIRE = {
    "all_gather_into_tensor": "all_gather",
    "reduce_scatter_tensor": "reduce_scatter",
    "all_to_all_single": "all_to_all",
}
# Parts of keys. They are positive because -1 and -2 have the same hash.
_WHOLE, _SENDS, _EXPECTS, _REJECTED, _NAME = 1, 2, 3, 4, 5
Key = tuple[int, ...]


class SizeTable:
    """A hash table in shared memory. An entry is two words: the key's hash, and that hash XOR the size."""

    def __init__(self, folder: Path) -> None:
        with (folder / "sizes").open("a+b") as file:
            os.posix_fallocate(file.fileno(), 0, 16 * _ENTRIES)
            self._words = memoryview(mmap.mmap(file.fileno(), 16 * _ENTRIES)).cast("q")

    def _post(self, key: Key, size: int) -> None:
        code = hash(key)
        at = code % _ENTRIES * 2
        self._words[at + 1] = code ^ size
        self._words[at] = code  # Last, since it makes the entry visible.

    def _read(self, key: Key) -> int | None:
        code = hash(key)
        at = code % _ENTRIES * 2
        size = self._words[at + 1] ^ code if self._words[at] == code else -1
        return size if 0 <= size < _MAX_BYTES else None

    def reject(self, group: int, operation: Operation) -> None:
        """Gloo did not take the call, so the sizes that are posted under its number prove nothing."""
        self._post((group, operation.seq, *operation.channel, _REJECTED), 1)

    def was_rejected(self, group: int, operation: Operation) -> bool:
        return self._read((group, operation.seq, *operation.channel, _REJECTED)) is not None

    def conflict(self, group: int, operation: Operation, signature: tuple[Any, ...], rank: int) -> str:
        """Describes the mismatch if a peer has begun this operation with another size, or else returns "".

        ``group`` is a number that identifies the group on all of its ranks.
        """
        op = signature[0]
        ranks = operation.counted.group.ranks
        is_p2p = op in ("send", "recv")
        prefix = group, operation.seq, operation.channel[2], int(is_p2p)
        if not is_p2p and (conflict := self._other_call(prefix, signature, ranks, rank)):
            return conflict
        if op in _EVEN:
            return ""
        transfers = list(_transfers(signature, ranks, rank))
        for side, pair, size in transfers:
            self._post((*prefix, side, *pair), size)
        for _, pair, _ in transfers:
            sent, expected = (self._read((*prefix, side, *pair)) for side in (_SENDS, _EXPECTS))
            # A message that is shorter than its buffer does Gloo no harm.
            if sent is not None and expected is not None and sent > expected:
                return f"rank {pair[0]} sends {sent} bytes, but rank {pair[1]} expects {expected} bytes"
        return ""

    def _other_call(self, prefix: Key, signature: tuple[Any, ...], ranks: tuple[int, ...], rank: int) -> str:
        """Gloo runs some operations as others, so calls of different names can also meet on the wire."""
        name = _SAME_ON_THE_WIRE.get(signature[0], signature[0])
        mine = crc32(name.encode()), _bytes(signature, _EVEN[signature[0]]) if signature[0] in _EVEN else 0
        self._post((*prefix, _WHOLE, rank), mine[1])
        self._post((*prefix, _NAME, rank), mine[0])
        for peer in (peer for peer in ranks if abs(peer - rank) <= _NEIGHBOURS):
            kind, size = (self._read((*prefix, part, peer)) for part in (_NAME, _WHOLE))
            if kind is None or size is None or (kind, size) == mine:
                continue
            if kind != mine[0]:
                return f"rank {rank} calls {signature[0]}, but rank {peer} calls another operation"
            if size and mine[1]:
                return f"rank {rank} passes {mine[1]} bytes, but rank {peer} passes {size} bytes"
        return ""


def _bytes(signature: tuple[Any, ...], side: int) -> int:
    pairs = zip(signature[1 + side], signature[3 + side], strict=True)
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in pairs)


def _transfers(
    signature: tuple[Any, ...], ranks: tuple[int, ...], rank: int
) -> Iterator[tuple[int, Key, int]]:
    if signature[0] == "send":
        yield _SENDS, (rank, signature[7]), _bytes(signature, 0)
    elif signature[0] == "recv":
        yield _EXPECTS, (signature[7], rank), _bytes(signature, 1)
    elif signature[0].startswith("all_to_all") and signature[3] and signature[4]:
        for peer, sent, expected in zip(ranks, signature[9], signature[10], strict=False):
            yield _SENDS, (rank, peer), sent * signature[3][0].itemsize
            yield _EXPECTS, (peer, rank), expected * signature[4][0].itemsize
