"""Ranks that meet in one operation from different lines: a hint, and never a fault."""

from __future__ import annotations

import numpy as np

from nbflight.diagnosis.analysis.matching import Call, MatchedOperation, Matching
from nbflight.diagnosis.analysis.wait_graph import WaitGraph
from nbflight.diagnosis.findings import Finding
from nbflight.diagnosis.rules.phrases import operation, places_of
from nbflight.recording.labels import place
from nbflight.recording.model import SETUP
from nbflight.text.phrases import rank_list

_MAX_HINTS = 3
_MAX_LOOKED_AT = 24
_MAX_PLACES = 4


def different_lines(graph: WaitGraph, faults: list[Finding]) -> list[str]:
    """Notes on the groups that have no fault. A fault's own finding uses ``earlier_divergence``."""
    matching = graph.matching
    differ = graph.has_different_lines
    if not differ.any():
        return []
    faulty = {fault.group for fault in faults}
    hints = dict[frozenset[str], str]()
    for match in map(matching.numbered, np.flatnonzero(differ & matching.is_recent)[:_MAX_LOOKED_AT]):
        if match.group.backend != SETUP and match.group.name not in faulty:
            lines = frozenset(place(frame) for frame, _ in places_of(matching, match.calls.values()))
            hints.setdefault(lines, f"{_hint(matching, match)} That is harmless if it is meant.")
    return list(hints.values())[:_MAX_HINTS]


def earlier_divergence(graph: WaitGraph, call: Call) -> list[str]:
    """A sentence on where the ranks began to call from different lines, if they did so up to ``call``."""
    matching = graph.matching
    differ = graph.has_different_lines
    if not differ.any():
        return []
    number = matching.number_of(call.rank, call.id)
    groups = matching.operations["group"][matching.first_rows[: number + 1]]
    breaks = np.flatnonzero(~differ[:number] | (groups[:-1] != groups[-1]))
    first = int(breaks.max(initial=-1)) + 1
    return (
        [f"It may have begun earlier. {_hint(matching, matching.numbered(first))}"] if first < number else []
    )


def _hint(matching: Matching, match: MatchedOperation) -> str:
    calls = list(match.calls.values())
    places = places_of(matching, calls)[:_MAX_PLACES]
    sides = "; ".join(f"{rank_list(ranks)} from {place(frame)}" for frame, ranks in places)
    return f"Ranks met in {operation(matching, calls[0])} from different lines: {sides}."
