"""What the rules about values share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from nbflight.diagnosis.findings import Cause, Finding, Location
from nbflight.diagnosis.rule import Candidate
from nbflight.protocol.checks import CHECKS, Check
from nbflight.protocol.states import RankState
from nbflight.recording.model import ALL_TOPICS, NOTICE_ENDED, Rank, Recording
from nbflight.recording.values import Line, Pass, Step, Values
from nbflight.text.phrases import sentence

_MAX_NAMES = 6
_Row = TypeVar("_Row", Pass, Step)
_Value = TypeVar("_Value", bound=Hashable)


def checked_by(recording: Recording, check: Check) -> dict[int, Values]:
    return {it.rank: it.values for it in recording.ranks if it.values and check in it.values.checks}


def unchecked(recording: Recording) -> list[Check]:
    seen = {rank.values.checks if rank.values else () for rank in recording.ranks if rank.recorded} or {()}
    return [check for check in CHECKS if not all(check in checks for checks in seen)]


def dismissed_ns(recording: Recording) -> int:
    """The user has seen to all that was found before this time."""
    ends = (it.time_ns for it in recording.marks if it.kind == NOTICE_ENDED and it.number == ALL_TOPICS)
    return max(ends, default=0)


def is_at_rest(rank: Rank) -> bool:
    return rank.ended or rank.state in (RankState.IDLE, RankState.RAISED, RankState.EXITED)


def common_rows(rows: Mapping[int, Sequence[_Row]]) -> list[dict[int, _Row]]:
    """For each number that all ranks have a row of, in order: those rows by rank."""
    numbered = {rank: {row.number: row for row in some} for rank, some in rows.items()}
    common = set.intersection(*map(set, numbered.values())) if numbered else set()
    return [{rank: some[number] for rank, some in numbered.items()} for number in sorted(common)]


def sides(values: Mapping[int, _Value]) -> dict[_Value, list[int]]:
    """The ranks that have each value. The most common comes first, and of equals that of the lowest rank."""
    ranks = defaultdict(list)
    for rank, value in sorted(values.items()):
        ranks[value].append(rank)
    return dict(sorted(ranks.items(), key=lambda item: -len(item[1])))


def step_name(step: int, cell: int) -> str:
    return f"step {step} of cell {cell}" if cell else f"step {step}"


def listing(names: Sequence[str], count: int = 0) -> str:
    """``count`` is how many there are, if ``names`` has only the first."""
    shown = [f"`{name}`" for name in names[:_MAX_NAMES]]
    more = max(count, len(names)) - len(shown)
    return ", ".join(shown) + (f" and {more:,} more" if more else "")


def warning(
    kind: Check,
    culprits: Iterable[int],
    summary: str,
    *,
    lines: Mapping[int, Line],
    since_ns: int,
    cell: int,
    details: Iterable[str] = (),
    advice: str = "",
    step: int | None = None,
    op: str | None = None,
    cause: Cause | None = None,
) -> Candidate:
    places = [Location(ranks, *line) for line, ranks in sides(lines).items() if line[0]]
    return Candidate(
        Finding(
            kind=kind,
            proven=True,
            culprits=sorted(culprits),
            waiting=[],
            group=None,
            op=op,
            seq=None,
            summary=sentence(summary),
            locations=places,
            details=[sentence(text) for text in details if text],
            advice=advice,
            since_ns=since_ns,
            cause=cause,
            step=step,
            cell=cell or None,
        )
    )
