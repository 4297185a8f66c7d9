"""Hints that are no faults, and what could not be seen."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from nbflight.diagnosis.graph import Graph
from nbflight.diagnosis.meetings import Meetings
from nbflight.diagnosis.mismatch import differ_in
from nbflight.diagnosis.purpose import is_shadow
from nbflight.diagnosis.telling import operation, places_of
from nbflight.diagnosis.wording import place, rank_list, ranks_do, sentence, user_frame
from nbflight.recording.model import SETUP
from nbflight.recording.states import RankState

_MAX_HINTS = 3
_MAX_LOOKED_AT = 24
# The root of these often has a branch of its own.
_ROOTED = ("broadcast", "scatter", "gather", "reduce")


class Hint(NamedTuple):
    group: str
    seq: int
    text: str


def different_lines(meetings: Meetings) -> list[Hint]:
    """The first meeting for each set of lines from which ranks entered one operation."""
    if not len(meetings.order) or len(meetings.recording.stacks) < 2:
        return []
    recording = meetings.recording

    def line(index: int) -> Hashable:
        frame = user_frame(recording.stacks[index])
        return place(frame) if frame and not is_shadow(recording.stacks[index]) else None

    differ = differ_in(meetings, meetings.column("stack"), line) & meetings.is_exact & meetings.is_collective
    if not differ.any():
        return []
    is_rooted = np.array([signature.op in _ROOTED for signature in recording.signatures])
    differ &= ~is_rooted[meetings.operations["signature"][meetings.order[meetings.starts]]]
    hints: dict[frozenset[str], Hint] = {}
    for meeting in map(meetings.numbered, np.flatnonzero(differ)[:_MAX_LOOKED_AT]):
        calls = list(meeting.calls.values())
        places = places_of(meetings, calls)
        lines = frozenset(place(frame) for frame, _ in places)
        if meeting.group.backend != SETUP and lines not in hints:
            sides = "; ".join(f"{rank_list(ranks)} from {place(frame)}" for frame, ranks in places[:4])
            text = f"Ranks met in {operation(meetings, calls[0])} from different lines: {sides}."
            hints[lines] = Hint(meeting.group.name, meeting.seq, text)
    return list(hints.values())[:_MAX_HINTS]


def blind_spots(graph: Graph) -> list[str]:
    conditions, ranks = graph.conditions, graph.recording.ranks
    unheard = set() if conditions.is_timeless else conditions.unrecorded
    spots = {
        "the host of {} cannot be reached, so what happens there is unknown": conditions.in_state[
            RankState.UNREACHABLE
        ],
        "nothing has been heard from {}": unheard - conditions.in_state[RankState.UNREACHABLE],
        "recording switched itself off on {}, so later operations there are unknown": conditions.switched_off,
        "operations were captured into a CUDA graph on {}. Its replays cannot be seen, nor a hang inside one": (
            conditions.captured
        ),
    }
    notes = [sentence(text.format(rank_list(some))) for text, some in spots.items() if some]
    overrun = [rank for rank in ranks if rank.lost]
    if overrun:
        notes.append(
            sentence(
                f"{ranks_do([rank.rank for rank in overrun], 'has', 'have')} a gap: "
                f"{sum(rank.lost for rank in overrun):,} operations were overwritten before they were read. "
                "A larger NBFLIGHT_BUFFER_SIZE prevents that"
            )
        )
    return notes
