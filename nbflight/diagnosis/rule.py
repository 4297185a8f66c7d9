"""What a rule is given, and what it returns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from nbflight.diagnosis.analysis.disagreements import Disagreement
from nbflight.diagnosis.analysis.wait_graph import Block, WaitGraph
from nbflight.diagnosis.findings import Finding


@dataclass(frozen=True, eq=False)
class Candidate:
    """A finding, and how it bears on those of other rules."""

    finding: Finding
    blocks: Sequence[Block] = ()  # The blocks that it accounts for.
    explains: Sequence[int] = ()  # Ranks that later rules must not blame.
    replaces: Sequence[Candidate] = ()  # Earlier candidates that only follow from it. They are dropped.
    is_ready: bool = True  # If False, it counts for later rules but is not reported yet.


@dataclass(frozen=True)
class Context:
    """The analysis of a recording, and what the earlier rules have found in it."""

    graph: WaitGraph
    disagreements: Sequence[Disagreement]
    earlier: Sequence[Candidate] = ()

    @property
    def explained(self) -> set[int]:
        """Ranks that an earlier finding accounts for, or that failed because of a mismatch."""
        failed = {rank for each in self.disagreements for rank in each.failed_ranks}
        return failed.union(*(candidate.explains for candidate in self.earlier))


Rule = Callable[[Context], Iterable[Candidate]]
