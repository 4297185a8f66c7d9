"""What a diagnosis says."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass
class Location:
    ranks: list[int]
    file: str
    line: int
    function: str
    source: str = ""


@dataclass
class Finding:
    """One root cause. docs/findings.md describes the kinds."""

    kind: str
    proven: bool
    culprits: list[int]
    waiting: list[int]
    group: str | None
    op: str | None
    seq: int | None
    summary: str
    locations: list[Location] = field(default_factory=list)
    details: list[str] = field(default_factory=list)  # Further sentences: who waits, locals, ...
    advice: str = ""
    evidence: list[tuple[int, int]] = field(default_factory=list)  # Rank and id of operations.
    since_ns: int = 0


@dataclass
class Wait:
    """Ranks that are in one open operation, and the ranks that it needs. It need not be a fault."""

    ranks: list[int]
    waits_for: list[int]
    group: str
    op: str
    seq: int
    since_ns: int
    evidence: list[tuple[int, int]] = field(default_factory=list)


@dataclass
class Diagnosis:
    status: str  # "healthy", "fault" or "inconclusive"
    world_size: int
    findings: list[Finding] = field(default_factory=list)
    waits: list[Wait] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # Hints, and what could not be seen.

    def to_dict(self) -> dict[str, Any]:
        """The object that ``nbflight analyze --json`` prints."""
        return asdict(self)
