"""Compares two ranks' recorded branches. The k-th visit on one goes with the k-th on the other."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from nbflight.diagnosis.cause.program import Line
from nbflight.recording.control_flow import FIRST_TURNS, LATEST_TURNS, TAKEN, Branch, Turn
from nbflight.recording.model import Rank
from nbflight.recording.user_code import is_user_file


class Fork(NamedTuple):
    """A visit at which ``rank`` went another way than its peer."""

    rank: int
    turn: Turn
    is_exact: bool = True  # False if the counts differ, but the visit itself is no longer known.


def branch_of(rank: Rank, line: Line) -> Branch | None:
    """None if the rank's trail cannot say. A branch that it never reached has no visits."""
    if rank.trail_until < 0 or not is_user_file(line.file) or (line.statement.calls and line.kind == "for"):
        return None
    found = (it for it in rank.branches if (it.file, it.line) == (line.file, line.number))
    branch = next(found, Branch(line.file, line.number, (0, 0), ()))
    return branch if branch.is_complete else None


def arm_at(branch: Branch, visit: int) -> int | None:
    if not 1 <= visit <= sum(branch.counts):
        return None
    for arm in (0, 1):
        visits = [turn.visit for turn in branch.turns if turn.arm == arm]
        if visit in visits:
            return arm
        is_listed = len(visits) == branch.counts[arm]
        has_both_ends = all(branch.counts) and len(visits) >= FIRST_TURNS + LATEST_TURNS
        if is_listed or (has_both_ends and not visits[FIRST_TURNS - 1] < visit < visits[-LATEST_TURNS]):
            return 1 - arm
    return None


def forks(line: Line, one: Rank, other: Rank) -> list[Fork] | None:
    """The known visits at which the two went different ways, earliest first. None if no trail says."""
    own, theirs = branch_of(one, line), branch_of(other, line)
    if own is None or theirs is None:
        return None
    if line.kind == "except":
        return _catches(one, own, theirs) or _catches(other, theirs, own)
    if not any(own.counts) and not any(theirs.counts):
        return None  # Its jump was not recognised, as in compiled code.
    found = [*_differing(one, own, theirs), *_differing(other, theirs, own)]
    found.sort(key=lambda fork: (fork.turn.visit, not fork.turn.values))
    return found or list(_by_counts(one, own, other, theirs))


def _differing(rank: Rank, own: Branch, theirs: Branch) -> Iterator[Fork]:
    for turn in own.turns:
        if arm_at(theirs, turn.visit) == 1 - turn.arm:
            yield Fork(rank.rank, turn)


def _by_counts(one: Rank, own: Branch, other: Rank, theirs: Branch) -> Iterator[Fork]:
    """A rank with fewer visits and yet more of one arm must have gone another way at some time."""
    for rank, branch, peer in ((one, own, theirs), (other, theirs, own)):
        for arm in (0, 1):
            if sum(branch.counts) <= sum(peer.counts) and branch.counts[arm] > peer.counts[arm]:
                turn = next((turn for turn in branch.turns if turn.arm == arm), None)
                yield from [Fork(rank.rank, turn._replace(values=""), is_exact=False)] if turn else ()


def _catches(rank: Rank, own: Branch, theirs: Branch) -> list[Fork]:
    """The exceptions that this rank has caught and its peer has not, going by the operations before them."""
    if own.counts[TAKEN] <= theirs.counts[TAKEN]:
        return []
    shared = {turn.operation for turn in theirs.turns}
    return [
        Fork(rank.rank, turn) for turn in [it for it in own.turns if it.operation not in shared] or own.turns
    ]
