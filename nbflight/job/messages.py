"""The JSON with which a monitor answers its clients."""

from __future__ import annotations

from typing import Literal, TypedDict

from nbflight.diagnosis.findings import DiagnosisJson, FindingJson
from nbflight.protocol.abort import AbortStep
from nbflight.protocol.states import RankState

# Why a dump was taken; it goes into the file's name. "dump" is one that the user asked for.
DumpLabel = Literal[
    "dump",
    "abort",
    "end",
    "fault",
    "timeout",
    "error",
    "heartbeat",
    "pipe",
    "signal",
    "unreachable",
    "deleted",
]
# An "echo" repeats a finding, dump or abort for a terminal. Other views show those in their own way.
MessageKind = Literal["event", "echo"]


class Reply(TypedDict, total=False):
    """It has one of the two keys."""

    result: object
    error: str


class Message(TypedDict):
    n: int  # Counts from 1.
    text: str
    kind: MessageKind


class DumpRecord(TypedDict):
    n: int  # Counts from 1.
    path: str
    reason: str
    label: DumpLabel
    attempt: int


class StuckRank(TypedDict):
    rank: int
    why: str


class AbortReport(TypedDict):
    """The latest abort, which may be under way."""

    epoch: int
    phase: AbortStep
    reason: str
    time_ns: int
    ends: bool  # It ends the ranks instead of freeing them.
    may_restart: bool  # It ends only this attempt, so the launcher may start another.
    findings: list[FindingJson]  # The faults that caused it, if no user or alarm did.
    dump: str | None
    dump_problem: str  # Why there is no dump.
    stuck: list[StuckRank]
    error: str  # What kept the abort itself from finishing.


class JobSummary(TypedDict):
    id: str
    name: str
    kind: str
    attempt: int
    world_size: int


class RankSummary(TypedDict):
    rank: int
    state: RankState
    detail: str
    error_type: str
    returncode: int | None
    pid: int
    host: str
    device: str
    ended: bool
    cell: int
    lost: int  # Operations that its ring overwrote before they were read.
    operations: int
    waiting_in: str | None  # "all_reduce #6"
    waiting_s: float | None
    heartbeat_age_s: float | None
    freed_epoch: int  # The number of the last abort if the rank has come free of it, and else 0.


class JobStatus(TypedDict):
    job: JobSummary
    ranks: list[RankSummary]
    diagnosis: DiagnosisJson
    verdict: str  # The diagnosis as text.
    dumps: list[DumpRecord]
    messages: list[Message]
    abort: AbortReport | None
