"""What a log says about one run of a job. Saying a thing twice changes nothing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from nbflight.formats import limits
from nbflight.recording.model import NONE, Shape, Stack

_MAX_EACH = 16
_T = TypeVar("_T", bound=Hashable)


class GroupName(NamedTuple):
    name: str
    description: str = ""
    is_local: bool = False  # Older releases print a number that other ranks may give to another group.


DEFAULT = GroupName("0", "default_pg")


class Work(NamedTuple):
    """An operation in which a rank was waiting."""

    op: str  # Empty if the log does not say.
    seq: int = 0
    shapes: tuple[Shape, Shape] | None = None  # Of its input and its output.
    timeout_s: float = 0.0  # If it timed out.
    group: GroupName | None = None
    group_rank: int = NONE


class Count(NamedTuple):
    group: GroupName
    issued: int
    completed: int  # NONE if the log does not say.


class Error(NamedTuple):
    error_type: str
    message: str
    stack: Stack
    printed_by: int = NONE  # For one without a prefix: the rank that its file is named after.


class Exit(NamedTuple):
    """A row of torchrun's table of failures."""

    returncode: int
    pid: int
    is_root_cause: bool


@dataclass
class RankFacts:
    works: list[Work] = field(default_factory=list)
    counts: list[Count] = field(default_factory=list)
    errors: list[Error] = field(default_factory=list)
    stacks: list[Stack] = field(default_factory=list)  # Of its failed collectives.
    exits: list[Exit] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)  # Why NCCL takes it for dead.

    def contradicts(self, other: RankFacts) -> bool:
        return any(
            mine and theirs and mine.isdisjoint(theirs)
            for mine, theirs in zip(self._identities(), other._identities(), strict=True)
        )

    def _identities(self) -> Iterator[set[object]]:
        yield {work.seq for work in self.works if work.timeout_s}
        yield {count.issued for count in self.counts}
        yield {row.pid for row in self.exits}


@dataclass
class Facts:
    ranks: dict[int, RankFacts] = field(default_factory=lambda: defaultdict(RankFacts))
    # From lines without a `[rankN]:` prefix, by the rank within the group.
    unprefixed: dict[int, RankFacts] = field(default_factory=lambda: defaultdict(RankFacts))
    nameless_errors: list[Error] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    first_failures: list[str] = field(default_factory=list)  # Notes that torchrun's table makes needless.
    world_size: int = 0  # If the log says.

    def __bool__(self) -> bool:
        return bool(
            self.ranks or self.unprefixed or self.nameless_errors or self.notes or self.first_failures
        )

    def of(self, rank: int, is_global: bool = True) -> RankFacts:
        limits.check_count("this log's job", rank + 1, limits.MAX_RANKS, "ranks")
        return (self.ranks if is_global else self.unprefixed)[rank]

    def is_another_run(self, other: Facts) -> bool:
        return any(
            facts.contradicts(self.ranks[rank]) for rank, facts in other.ranks.items() if rank in self.ranks
        )

    def absorb(self, other: Facts) -> None:
        for mine, theirs in ((self.ranks, other.ranks), (self.unprefixed, other.unprefixed)):
            for rank, facts in theirs.items():
                for name, items in vars(facts).items():
                    add(getattr(mine[rank], name), *items)
        add(self.nameless_errors, *other.nameless_errors)
        add(self.notes, *other.notes)
        add(self.first_failures, *other.first_failures)
        self.world_size = max(self.world_size, other.world_size)


def add(known: list[_T], *items: _T) -> None:
    """Keeps the first few distinct ones, so that memory does not grow with the log."""
    for item in items:
        if len(known) < _MAX_EACH and item not in known:
            known.append(item)
