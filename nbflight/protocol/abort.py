"""The state machine of an abort, for the monitor and for each rank.

    monitor   DUMP ──► HOLD ─────────────► CUT ──────────► DONE
                         │ order      ▲      │ order    ▲
                         ▼            │      ▼          │
    rank      NONE ──► HOLDING ──► HELD ──► CUT ──► FREED

While it holds, a rank copies its GPU tensors to the host (the rescue). To cut is to abort its process groups.
The monitor orders the cut once every rank has rescued its state, or the wait has timed out, because a cut
also releases the work that other ranks have queued behind the hang. An abort that ends the job goes from
DUMP to CUT, and gives the ranks no orders. docs/abort.md says what each step does.
"""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum
from typing import TypedDict, TypeVar


class AbortStep(str, Enum):
    """What the monitor is doing."""

    DUMP = "dump"
    HOLD = "hold"
    CUT = "cut"
    DONE = "done"

    def to(self, step: AbortStep) -> AbortStep:
        """Return ``step``, or raise ValueError if it cannot follow this one."""
        return _checked(_NEXT_STEPS, self, step)


class RankPhase(str, Enum):
    """How far one rank has come in an abort."""

    NONE = ""  # It has not read the order.
    HOLDING = "holding"  # It refuses new operations, and is rescuing its state.
    HELD = "held"  # It waits for the order to cut, or is aborting its groups.
    CUT = "cut"  # Its groups are aborted, but its main thread has not left the blocked call.
    FREED = "freed"

    def to(self, phase: RankPhase) -> RankPhase:
        """Return ``phase``, or raise ValueError if it cannot follow this one."""
        return _checked(_NEXT_PHASES, self, phase)

    @property
    def has_rescued(self) -> bool:
        return self in (RankPhase.HELD, RankPhase.CUT, RankPhase.FREED)


# A step follows itself when a restarted monitor takes it up again. A step that fails goes to DONE.
_NEXT_STEPS = {
    AbortStep.DUMP: {AbortStep.HOLD, AbortStep.CUT, AbortStep.DONE},
    AbortStep.HOLD: {AbortStep.HOLD, AbortStep.CUT, AbortStep.DONE},
    AbortStep.CUT: {AbortStep.CUT, AbortStep.DONE},
}
_NEXT_PHASES = {
    RankPhase.NONE: {RankPhase.HOLDING},
    RankPhase.HOLDING: {RankPhase.HELD},
    RankPhase.HELD: {RankPhase.CUT},
    RankPhase.CUT: {RankPhase.FREED},
}
_State = TypeVar("_State", AbortStep, RankPhase)


def _checked(transitions: Mapping[_State, set[_State]], current: _State, following: _State) -> _State:
    if following not in transitions.get(current, ()):
        raise ValueError(f"an abort cannot go from {current.name} to {following.name}")
    return following


class AbortOrder(TypedDict):
    """From the monitor to each rank."""

    epoch: int  # Aborts are numbered from 1. The job is in epoch n after abort n.
    phase: AbortStep  # HOLD or CUT.
    reason: str
    time_ns: int


class AbortProgress(TypedDict):
    """From each rank to the monitor."""

    epoch: int
    phase: RankPhase
    moving: bool  # Its GPU is working off its queue, or it is restoring its state, so it is not stuck.


def phase_in(epoch: int, progress: AbortProgress | None) -> RankPhase:
    """The phase of a rank in abort number ``epoch``, given what it reported last."""
    return RankPhase(progress["phase"]) if progress and progress["epoch"] >= epoch else RankPhase.NONE
