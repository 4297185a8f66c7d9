"""A diagnosis as plain text, for a terminal or a cell."""

from __future__ import annotations

from nbflight.diagnosis.desync import desync_report
from nbflight.diagnosis.findings import Cause, Diagnosis, Finding
from nbflight.diagnosis.headline import describe_unchecked, describe_wait, long_waits
from nbflight.text.escaping import printable
from nbflight.text.phrases import rank_list
from nbflight.text.places import line_name

__all__ = ["describe", "describe_findings", "desync_report"]

_MAX_FINDINGS = 20
_MAX_WAITS = 5


def describe(diagnosis: Diagnosis, has_ended: bool = False) -> str:
    """A job that ``has_ended`` is not called healthy, since that would hide how it ended."""
    blocks = [_finding(finding) for finding in diagnosis.findings[:_MAX_FINDINGS]]
    if len(diagnosis.findings) > _MAX_FINDINGS:
        blocks.append([f"{len(diagnosis.findings) - _MAX_FINDINGS} more findings are in the JSON report."])
    if diagnosis.notices:
        notices = ["Needs attention:", *(f"  {notice}" for notice in diagnosis.notices)]
        blocks.insert(len(blocks) if diagnosis.status == "fault" else 0, notices)
    elif diagnosis.status != "fault":
        blocks.insert(0, _no_fault(diagnosis, has_ended))
    if diagnosis.notes:
        blocks.append([f"Note: {note}" for note in diagnosis.notes])
    return "\n\n".join("\n".join(map(printable, block)) for block in blocks)


def describe_findings(findings: list[Finding]) -> str:
    return "\n\n".join("\n".join(map(printable, _finding(finding))) for finding in findings[:_MAX_FINDINGS])


def _no_fault(diagnosis: Diagnosis, has_ended: bool) -> list[str]:
    waits = long_waits(diagnosis)
    lines = [f"  {describe_wait(wait)}" for wait in waits[:_MAX_WAITS]]
    if diagnosis.status == "inconclusive":
        return ["Inconclusive: no fault was found, but too little was seen to be sure.", *lines]
    seen = rank_list(set(range(diagnosis.world_size)).difference(diagnosis.unseen))
    limits = describe_unchecked(diagnosis)
    if diagnosis.findings and not waits:
        count = len(diagnosis.findings)
        warnings = "is a warning" if count == 1 else f"are {count} warnings"
        return [f"No fault was found in {seen}, but there {warnings}.{limits}", *lines]
    if has_ended:
        return [f"No fault was found in {seen}.{limits}", *lines]
    return [f"{'Waiting' if waits else 'Healthy'}: no fault found in {seen}.{limits}", *lines]


def _finding(finding: Finding) -> list[str]:
    label = finding.kind if finding.proven or not finding.is_fault else f"{finding.kind}, suspected"
    advice = [f"Fix: {finding.advice}"] if finding.advice else []
    cause = _cause(finding.cause) if finding.cause else []
    return [f"[{label}] {finding.summary}", *(f"  {line}" for line in cause + finding.details + advice)]


def _cause(cause: Cause) -> list[str]:
    """Its line, and under that a row for each way that ranks went."""
    title = "Cause" if cause.certain else "Likely cause"
    names = [rank_list(path.ranks) for path in cause.paths]
    width = max(map(len, names), default=0)
    return [
        f"{title}: {line_name(cause.file, cause.line)}   {cause.source}".rstrip(),
        *(f"    {name:{width}}   {path.text}" for name, path in zip(names, cause.paths, strict=True)),
        *(f"  See {line_name(it.file, it.line)}   {it.source}".rstrip() for it in cause.related),
    ]
