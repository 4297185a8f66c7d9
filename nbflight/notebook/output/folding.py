"""Merges the ranks' output into one sequence, in which what several of them wrote appears once."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

HOLD_S = 0.5  # How long a piece waits for the same from the other ranks.
_BURST = 2000  # Lines that a rank may write at once,
_LINES_PER_S = 50  # and on average.
_TAIL = 10  # Of a flood, this many pieces are shown
_TAIL_EVERY_S = 2.0  # this often.


@dataclass
class Piece:
    """A line, a display, or an order to clear. Equal keys are folded."""

    kind: str
    key: Hashable
    content: Any
    time: float
    cost: float = 1  # In lines.
    open: bool = False  # A line that is still being written.


Folded = dict[int, Piece]  # By rank.


class OutputFolder:
    def __init__(self) -> None:
        self._queues: dict[int, _RankQueue] = defaultdict(_RankQueue)

    def add(self, rank: int, piece: Piece) -> None:
        self._queues[rank].admit(piece)

    def take(self, now: float, writing: Collection[int]) -> Iterator[Folded]:
        """Yields the output that is ready to be shown. ``writing`` has the ranks that may write more."""
        for rank, queue in self._queues.items():
            if rank not in writing or now - queue.flood_began > _TAIL_EVERY_S:
                queue.release_tail()
        while (folded := self._next()) and self._ready(folded, now, writing):
            for rank in folded:
                self._queues[rank].pop()
            yield folded

    def _next(self) -> Folded:
        heads: dict[Hashable, Folded] = defaultdict(dict)
        for rank, queue in sorted(self._queues.items()):
            if queue.pieces:
                heads[queue.pieces[0].key][rank] = queue.pieces[0]
        # A piece that another rank has further on goes later, so that they can still be folded.
        unawaited = [folded for key, folded in heads.items() if not self._comes_later(key, folded)]
        return min(unawaited or heads.values(), key=_rough_time, default={})

    def _comes_later(self, key: Hashable, folded: Folded) -> bool:
        return any(key in queue.keys for rank, queue in self._queues.items() if rank not in folded)

    def _ready(self, folded: Folded, now: float, writing: Collection[int]) -> bool:
        if any(now - piece.time >= HOLD_S for piece in folded.values()):
            return True
        return all(rank in folded and not folded[rank].open for rank in writing)


def _rough_time(folded: Folded) -> int:
    """Pieces from about the same time come in the order of their ranks."""
    return int(min(piece.time for piece in folded.values()) // (4 * HOLD_S))


class _RankQueue:
    """One rank's pieces. Of a flood it keeps the start and, now and then, the latest few."""

    def __init__(self) -> None:
        self.pieces: deque[Piece] = deque()
        self.keys: Counter[Hashable] = Counter()
        self.flood_began = 0.0
        self._tail: deque[Piece] = deque(maxlen=_TAIL)
        self._flooded = 0
        self._allowance: float = _BURST
        self._time = 0.0

    def admit(self, piece: Piece) -> None:
        self._allowance = min(self._allowance + (piece.time - self._time) * _LINES_PER_S, _BURST)
        self._time = piece.time
        if piece.kind == "clear":
            self._start_over()
        if not self._tail and piece.cost <= self._allowance:
            self._allowance -= piece.cost
            self._append(piece)
            return
        if not self._tail:
            self.flood_began = piece.time
        self._tail.append(piece)
        self._flooded += 1

    def release_tail(self) -> None:
        if left_out := self._flooded - len(self._tail):
            line = ("stderr", f"... {left_out:,} lines left out ...")
            self._append(Piece("line", line, line, self._tail[0].time))
        while self._tail:
            self._append(self._tail.popleft())
        self._flooded = 0

    def pop(self) -> None:
        key = self.pieces.popleft().key
        self.keys[key] -= 1
        if not self.keys[key]:
            del self.keys[key]

    def _append(self, piece: Piece) -> None:
        self.pieces.append(piece)
        self.keys[piece.key] += 1

    def _start_over(self) -> None:
        self._tail.clear()
        self._flooded = 0
        self._allowance = _BURST
        if len(self.pieces) > _BURST:
            self.pieces.clear()
            self.keys.clear()
