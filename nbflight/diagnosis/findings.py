"""What a diagnosis says."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, replace
from typing import Literal, TypedDict, cast

from nbflight.protocol.checks import CHECKS, Check

Kind = Literal[
    "missing", "mismatch", "deadlock", "stalled", "dead", "raised", "stopped", "gil", "straggler", Check
]
Status = Literal["healthy", "fault", "inconclusive"]
_WARNINGS: frozenset[Kind] = frozenset({"straggler", *CHECKS})


@dataclass(frozen=True)
class Location:
    ranks: list[int]
    file: str
    line: int
    function: str
    source: str = ""


@dataclass(frozen=True)
class Path:
    """What some ranks did at a cause's line."""

    ranks: list[int]
    text: str


@dataclass(frozen=True)
class Cause:
    """The one line at which the ranks parted. ``related`` are the lines that explain it further."""

    file: str
    line: int
    source: str
    summary: str
    certain: bool
    function: str = ""
    paths: list[Path] = field(default_factory=list)
    related: list[Location] = field(default_factory=list)


@dataclass(frozen=True)
class Finding:
    """One root cause. docs/findings.md describes the kinds."""

    kind: Kind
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
    cause: Cause | None = None
    # For a warning about values: the step of training, from 1, and the notebook's cell that took it.
    step: int | None = None
    cell: int | None = None

    @property
    def is_fault(self) -> bool:
        """False for a warning, which leaves the job's status as it is."""
        return self.kind not in _WARNINGS

    def to_dict(self) -> FindingJson:
        return cast(FindingJson, asdict(self) | {"severity": "fault" if self.is_fault else "warning"})

    @classmethod
    def from_dict(cls, fields: FindingJson) -> Finding:
        from nbflight.protocol.codec import from_json  # Late, since ranks and %load_ext import this module.

        return from_json(fields, cls)


@dataclass(frozen=True)
class Wait:
    """Ranks that are in one open operation, and the ranks that it needs. It need not be a fault."""

    ranks: list[int]
    waits_for: list[int]
    group: str
    op: str
    seq: int
    since_ns: int
    evidence: list[tuple[int, int]] = field(default_factory=list)
    working: list[Location] = field(default_factory=list)  # Where needed ranks are making progress.
    paused: list[Location] = field(default_factory=list)  # Where needed ranks wait at a debugger's prompt.


@dataclass
class Diagnosis:
    status: Status
    world_size: int
    findings: list[Finding] = field(default_factory=list)
    waits: list[Wait] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # Hints, and what could not be seen.
    notices: list[str] = field(default_factory=list)  # What an abort has left for the user to see to.
    unseen: list[int] = field(default_factory=list)  # The ranks that it does not cover.
    time_ns: int = 0  # The moment that it is about.
    unchecked: list[Check] = field(default_factory=list)  # The value checks that are off on some rank.

    def to_dict(self) -> DiagnosisJson:
        """The object that ``nbflight analyze --json`` prints."""
        findings = [finding.to_dict() for finding in self.findings]
        return cast(DiagnosisJson, asdict(replace(self, findings=[])) | {"findings": findings})

    @classmethod
    def from_dict(cls, fields: DiagnosisJson) -> Diagnosis:
        from nbflight.protocol.codec import from_json

        return from_json(fields, cls)


class LocationJson(TypedDict):
    ranks: list[int]
    file: str
    line: int
    function: str
    source: str


class PathJson(TypedDict):
    ranks: list[int]
    text: str


class CauseJson(TypedDict):
    file: str
    line: int
    source: str
    summary: str
    certain: bool
    function: str
    paths: list[PathJson]
    related: list[LocationJson]


class FindingJson(TypedDict):
    kind: Kind
    severity: Literal["fault", "warning"]
    proven: bool
    culprits: list[int]
    waiting: list[int]
    group: str | None
    op: str | None
    seq: int | None
    summary: str
    locations: list[LocationJson]
    details: list[str]
    advice: str
    evidence: list[tuple[int, int]]
    since_ns: int
    cause: CauseJson | None
    step: int | None
    cell: int | None


class WaitJson(TypedDict):
    ranks: list[int]
    waits_for: list[int]
    group: str
    op: str
    seq: int
    since_ns: int
    evidence: list[tuple[int, int]]
    working: list[LocationJson]
    paused: list[LocationJson]


class DiagnosisJson(TypedDict):
    status: Status
    world_size: int
    findings: list[FindingJson]
    waits: list[WaitJson]
    notes: list[str]
    notices: list[str]
    unseen: list[int]
    time_ns: int
    unchecked: list[Check]


def faults(diagnosis: Diagnosis) -> list[Finding]:
    return [finding for finding in diagnosis.findings if finding.is_fault]


def finding_key(finding: Finding) -> str:
    """Identifies a fault from one diagnosis to the next, even if its wording or its ranks change."""
    return f"{finding.kind} {finding.group} {finding.op} {finding.seq} {finding.proven}"


def warning_key(finding: Finding) -> str:
    """As ``finding_key``. The line is part of it where that is the mistake's own, and so cannot change."""
    is_of_line = finding.kind in ("same_data", "crossed")
    places = [(it.file, it.line) for it in finding.locations[:1] if is_of_line]
    return f"{finding.kind} {finding.culprits} {finding.cell} {places}"
