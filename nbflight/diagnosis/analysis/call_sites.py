"""Finds the collectives that ranks called from different lines of the user's code."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from nbflight.diagnosis.analysis.agreement import ROOTED
from nbflight.diagnosis.analysis.matching import Matching
from nbflight.diagnosis.analysis.purpose import is_join_stand_in
from nbflight.recording.labels import place
from nbflight.recording.model import Table
from nbflight.recording.user_code import user_frame


def from_different_lines(matching: Matching) -> Table:
    """For each match, whether its calls came from different lines."""
    recording = matching.recording
    if not len(matching.order) or len(recording.stacks) < 2:
        return np.zeros(len(matching.starts), bool)

    def line(index: int) -> Hashable:
        frame = user_frame(recording.stacks[index])
        return place(frame) if frame and not is_join_stand_in(recording.stacks[index]) else None

    differ: Table = (
        matching.differ_in(matching.column("stack"), line) & matching.is_exact & matching.is_collective
    )
    if differ.any():  # A root often has a branch of its own.
        is_rooted = np.array([signature.op in ROOTED for signature in recording.signatures])
        differ &= ~is_rooted[matching.operations["signature"][matching.first_rows]]
    return differ
