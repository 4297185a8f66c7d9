"""Keeps the place of a rank's first NaN or inf, from the readings of each pass and step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from nbflight.rank.definitions import COLLECTIVES, Channel, Counted
from nbflight.rank.pytorch.values.fingerprints import digest
from nbflight.rank.pytorch.values.history import History
from nbflight.rank.session import Session
from nbflight.recording.values import Batch, Counts, Line, Spot, Stage

_MAX_NAMES = 8
_MAX_USUAL = 1024
_MAX_GROUPS = 64
Position = list[tuple[Counted, dict[Channel, int]]]  # Counts, in a form that is quick to take.


def position(session: Session) -> Position:
    return [(counted, counted.seqs.copy()) for counted in session.status.groups[-_MAX_GROUPS:]]


@lru_cache(maxsize=1024)
def _channel_name(counted: Counted, channel: Channel) -> str:
    return digest((counted.group._replace(timeout_s=0), channel)) + f">{channel[1]}" * (
        channel != COLLECTIVES
    )


def _counts(taken: Position) -> Counts:
    counts = ((counted, *item) for counted, seqs in taken for item in seqs.items())
    return {_channel_name(counted, channel): seq for counted, channel, seq in islice(counts, _MAX_GROUPS * 2)}


class Seen(NamedTuple):
    """A norm or a loss, and where it was read."""

    stage: Stage
    subject: str
    number: float
    line: Line
    position: Position


class Moment(NamedTuple):
    round: str
    number: int  # Of the latest pass.
    time_ns: int
    cell: int
    step: int
    sets: frozenset[str]  # The identities of the parameters that it trains.
    position: Position


class Spots:
    def __init__(self, history: History) -> None:
        self._history = history
        self._harmful: Spot | None = None  # The first that did harm.
        self._latest: Spot | None = None
        self._is_open = False  # The latest pass had one too.
        self._sets: frozenset[str] = frozenset()
        self._is_first = True
        self._usual: set[str] = set()  # Inputs that had one in a pass that went well, as a mask does.

    def add_pass(
        self,
        moment: Moment,
        seen: Sequence[Seen],
        gradients: Sequence[tuple[str, float]],
        batch: Batch | None,
        is_harmful: bool,
        is_scaled: bool,
    ) -> None:
        """``seen`` has only what is not finite, in order. ``gradients`` has the norm of each parameter's."""
        is_bad = any(each.stage in ("loss", "gradients") for each in seen)
        has_moved_on = not is_bad or moment.sets.isdisjoint(self._sets)
        if has_moved_on and any(it.cell != moment.cell for it in self._history.spots):
            self._harmful = self._latest = None
        if not is_bad:
            self._is_open = self._is_first = False
            if len(self._usual) < _MAX_USUAL:
                self._usual.update(each.subject for each in seen)
        elif self._is_open and self._latest and self._latest.round == moment.round:
            if is_scaled and not self._latest.is_harmful:  # The overflow before it was skipped.
                self._open(moment, self._origin(seen), gradients, batch)
            self._extend(moment, is_harmful)
        else:
            self._open(moment, self._origin(seen), gradients, batch)
            self._extend(moment, is_harmful)
        with self._history.lock:
            self._publish()
            self._history.update(counts=_counts(moment.position))

    def add_step(self, moment: Moment, seen: Seen | None, weights: Sequence[tuple[str, float]]) -> None:
        if seen is None:
            # The program has skipped or cleaned those gradients.
            self._is_open &= self._latest is not None and self._latest.is_harmful
            return
        if not (self._is_open and self._latest):
            self._open(moment, seen, weights, None)
        self._extend(moment, is_harmful=True, in_weights=True)
        self._publish()

    def _origin(self, seen: Sequence[Seen]) -> Seen:
        def is_new(each: Seen) -> bool:
            is_mask = each.subject in self._usual or (self._is_first and math.isinf(each.number))
            return each.stage in ("loss", "gradients") or not is_mask

        return next(filter(is_new, seen))

    def _open(
        self, moment: Moment, seen: Seen, norms: Sequence[tuple[str, float]], batch: Batch | None
    ) -> None:
        names = [name for name, norm in norms if not math.isfinite(norm)]
        self._is_open = True
        self._sets = moment.sets
        self._latest = Spot(
            moment.round,
            moment.time_ns,
            moment.cell,
            moment.step,
            seen.stage,
            math.isnan(seen.number),
            seen.subject,
            seen.line,
            _counts(seen.position),
            _counts(moment.position),
            {},
            tuple(names[:_MAX_NAMES]),
            len(names),
            len(norms),
            batch,
            is_harmful=False,
        )

    def _extend(self, moment: Moment, is_harmful: bool, in_weights: bool = False) -> None:
        assert self._latest is not None
        is_first = self._harmful is None or self._harmful is self._latest
        self._latest = self._latest._replace(
            last_end=_counts(moment.position),
            is_harmful=self._latest.is_harmful or is_harmful,
            in_weights=self._latest.in_weights or in_weights,
        )
        if is_first and self._latest.is_harmful:
            self._harmful = self._latest

    def _publish(self) -> None:
        spots = [self._harmful, None if self._latest is self._harmful else self._latest]
        if (kept := tuple(filter(None, spots))) != self._history.spots:
            self._history.update(spots=kept)
