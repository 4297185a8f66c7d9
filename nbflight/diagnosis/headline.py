"""A diagnosis in one word and one sentence. Every view shows these, and works out none of its own."""

from __future__ import annotations

from typing import Literal, TypedDict

from nbflight.diagnosis.findings import Diagnosis, Wait
from nbflight.protocol.checks import CHECKS
from nbflight.text.phrases import rank_list, ranks_do, sentence
from nbflight.text.places import line_name

# "unknown" is for a view that has no fresh state, and "ended" for a job that ended with no fault.
Level = Literal["fault", "attention", "waiting", "warning", "healthy", "inconclusive", "ended", "unknown"]
NOTICEABLE_NS = 500_000_000  # Every healthy collective waits for an instant.


class Headline(TypedDict):
    level: Level
    label: str
    text: str


def headline(diagnosis: Diagnosis) -> Headline:
    findings = diagnosis.findings
    if diagnosis.status == "fault":
        label = "Fault" if any(finding.proven for finding in findings) else "Suspected hang"
        return Headline(level="fault", label=label, text=findings[0].summary)
    if diagnosis.notices:
        return Headline(level="attention", label="Needs attention", text=diagnosis.notices[0])
    if waits := long_waits(diagnosis):
        return Headline(level="waiting", label="Waiting", text=describe_wait(waits[0]))
    if diagnosis.status == "inconclusive":
        text = "No fault was found, but too little was seen to be sure."
        return Headline(level="inconclusive", label="Inconclusive", text=text)
    if findings:
        return Headline(level="warning", label="Warning", text=findings[0].summary)
    return Headline(
        level="healthy", label="Healthy", text=f"No rank is stuck.{describe_unchecked(diagnosis)}"
    )


def describe_unchecked(diagnosis: Diagnosis) -> str:
    """A sentence to add to a verdict of no fault, or ""."""
    if len(diagnosis.unchecked) == len(CHECKS):
        return " Values were not checked."
    return f" Values were not checked for {', '.join(diagnosis.unchecked)}." if diagnosis.unchecked else ""


def long_waits(diagnosis: Diagnosis) -> list[Wait]:
    """Those that say the most come first."""
    waits = [wait for wait in diagnosis.waits if diagnosis.time_ns - wait.since_ns >= NOTICEABLE_NS]
    return sorted(waits, key=lambda wait: (not (wait.working or wait.paused), not wait.waits_for))


def describe_wait(wait: Wait) -> str:
    operation = f"{wait.op} #{wait.seq}" if wait.seq else wait.op
    if not wait.waits_for:
        return sentence(f"{ranks_do(wait.ranks, 'is', 'are')} in {operation}")
    text = f"{ranks_do(wait.ranks, 'waits', 'wait')} for {rank_list(wait.waits_for)}"
    for at in (wait.paused or wait.working)[:1]:
        there = f"at {line_name(at.file, at.line)}"
        doing = "is " if len(at.ranks) == 1 else "are "
        doing += f"paused in the debugger {there}" if wait.paused else f"{there} and making progress"
        who = "which" if at.ranks == wait.waits_for else f"of which {rank_list(at.ranks)}"
        text += f", {who} {doing},"
    return sentence(f"{text} in {operation}")
