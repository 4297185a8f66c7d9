"""The JSON with which a monitor answers its clients."""

from __future__ import annotations

from typing import Literal, TypedDict

from nbflight.diagnosis.findings import DiagnosisJson, FindingJson
from nbflight.diagnosis.headline import Headline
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
    label: str  # Its name and the time at which it began, which tells two runs of one script apart.
    kind: str
    attempt: int
    world_size: int
    abort_effect: str  # What Abort does to this job, for the question before it.


class PastFault(TypedDict):
    """The latest fault, as it stood before it was aborted or cleared by itself."""

    verdict: str
    summary: str
    culprits: list[int]
    time_ns: int
    epoch: int  # The aborts before it.


class Outcome(TypedDict):
    """How a job has ended."""

    how: Literal["finished", "stopped", "failed", "crashed", "aborted", "interrupted", "ended"]
    text: str
    time_ns: int
    recording: str  # The path of its last dump, or "".


class RankSummary(TypedDict):
    rank: int
    state: RankState
    is_paused: bool  # It is running, but waits at a debugger's prompt.
    detail: str
    error_type: str
    returncode: int | None
    pid: int
    host: str
    device: str
    tap: str  # These two are as in `About`.
    plugin: str
    ended: bool
    cell: int
    lost: int  # Operations that its ring overwrote before they were read.
    operations: int
    waiting_in: str | None  # "all_reduce #6"
    waiting_s: float | None
    heartbeat_age_s: float | None
    freed_epoch: int  # The number of the last abort if the rank has come free of it, and else 0.


class JobOverview(TypedDict):
    """The part of a job's state that does not grow with its ranks."""

    job: JobSummary
    headline: Headline
    outcome: Outcome | None  # None while it runs.
    epoch: int  # The number of aborts that have begun.
    is_aborting: bool
    abort_report: list[str]  # All that the user was told of the last abort.
    can_dismiss: bool  # Some of the diagnosis's notices end when the user dismisses them.
    last_fault: PastFault | None  # None while a fault stands.


class JobState(JobOverview):
    """All that is known of a job. Its monitor owns this, and every view only shows it."""

    ranks: list[RankSummary]
    diagnosis: DiagnosisJson
    verdict: str  # The diagnosis as text.
    dumps: list[DumpRecord]
    messages: list[Message]
    abort: AbortReport | None


class RecoveryReport(TypedDict):
    """What a notebook tells the monitor once it has rebuilt or repaired its ranks."""

    report: list[str] | None  # None keeps the last one.
    differences: list[str]  # They replace the earlier ones.
    losses: list[str]  # They stand until they are dismissed.
