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

ENTRIES = 1 << 15
SEQ_STEP = 0x1E3779B97F4A7C15  # A key's code moves on by this with each sequence number.
_CODE_MASK = (1 << 63) - 1
_MAX_BYTES = 1 << 44
_NEIGHBOURS = 32  # Ranks further away than this are rarely on the same host.
# Operations whose ranks must all pass the same number of bytes, by the algorithm that Gloo runs for them.
# Calls of different names meet on the wire if they share one.
_EVEN = {
    **dict.fromkeys(("all_reduce", "all_reduce_coalesced"), "all_reduce"),
    **dict.fromkeys(("reduce_scatter_tensor", "reduce_scatter_tensor_coalesced"), "all_reduce"),
    **dict.fromkeys(("all_gather", "all_gather_coalesced"), "all_gather"),
    **dict.fromkeys(("all_gather_into_tensor", "all_gather_into_tensor_coalesced"), "all_gather"),
    **{op: op for op in ("broadcast", "reduce", "gather", "scatter")},
}
# Parts of keys. They are positive because -1 and -2 have the same hash.
_WHOLE, _SENDS, _EXPECTS, _REJECTED = 1, 2, 3, 4
Key = tuple[int, ...]


class SizeTable:
    """A hash table in shared memory. An entry is two words: a key's code, and that code XOR the size."""

    def __init__(self, folder: Path) -> None:
        with (folder / "sizes").open("a+b") as file:
            os.posix_fallocate(file.fileno(), 0, 16 * ENTRIES)
            self.words = memoryview(mmap.mmap(file.fileno(), 16 * ENTRIES)).cast("q")

    def _post(self, key: Key, seq: int, size: int) -> None:
        code = (hash(key) + seq * SEQ_STEP) & _CODE_MASK
        at = code % ENTRIES * 2
        self.words[at + 1] = code ^ size
        self.words[at] = code  # Last, since it makes the entry visible.

    def _read(self, key: Key, seq: int) -> int | None:
        code = (hash(key) + seq * SEQ_STEP) & _CODE_MASK
        at = code % ENTRIES * 2
        size = self.words[at + 1] ^ code if self.words[at] == code else -1
        return size if 0 <= size < _MAX_BYTES else None

    def reject(self, group: int, operation: Operation) -> None:
        """Gloo did not take the call, so the sizes that are posted under its number prove nothing."""
        self._post((group, *operation.channel, _REJECTED), operation.seq, 1)

    def was_rejected(self, group: int, operation: Operation) -> bool:
        return self._read((group, *operation.channel, _REJECTED), operation.seq) is not None

    def conflict(self, group: int, operation: Operation, signature: tuple[Any, ...], rank: int) -> str:
        """Describes the mismatch if a peer has begun this operation with another size, or else returns "".

        ``group`` is a number that identifies the group on all of its ranks.
        """
        op = signature[0]
        ranks = operation.counted.group.ranks
        seq = operation.seq
        if op in _EVEN:
            mine, keys = even_sizes(group, signature, ranks, rank)
            self._post(keys[0], seq, mine)
            sizes = ((key[-1], self._read(key, seq)) for key in keys[1:])
            differing = ((peer, size) for peer, size in sizes if size not in (None, mine))
            return next(
                (
                    f"rank {rank} passes {mine} bytes, but rank {peer} passes {size} bytes"
                    for peer, size in differing
                ),
                "",
            )
        prefix = group, operation.channel[2], crc32(b"p2p" if op in ("send", "recv") else op.encode())
        transfers = list(_transfers(signature, ranks, rank))
        for side, pair, size in transfers:
            self._post((*prefix, side, *pair), seq, size)
        for _, pair, _ in transfers:
            sent, expected = (self._read((*prefix, side, *pair), seq) for side in (_SENDS, _EXPECTS))
            # A message that is shorter than its buffer does Gloo no harm.
            if sent is not None and expected is not None and sent > expected:
                return f"rank {pair[0]} sends {sent} bytes, but rank {pair[1]} expects {expected} bytes"
        return ""


def even_sizes(
    group: int, signature: tuple[Any, ...], ranks: tuple[int, ...], rank: int
) -> tuple[int, list[Key]]:
    """The bytes that all ranks must pass, and the keys of this rank and its peers. No keys if sizes vary."""
    op = signature[0]
    if op not in _EVEN:
        return 0, []
    algorithm = crc32(_EVEN[op].encode())
    peers = [peer for peer in ranks if 0 < abs(peer - rank) <= _NEIGHBOURS]
    return _bytes(signature, int(op == "scatter")), [(group, algorithm, _WHOLE, it) for it in (rank, *peers)]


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
