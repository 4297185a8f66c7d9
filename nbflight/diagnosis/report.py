"""A diagnosis as plain text, for a terminal or a cell."""

from __future__ import annotations

from nbflight.diagnosis.desync import desync_report
from nbflight.diagnosis.findings import Diagnosis, Finding
from nbflight.text.escaping import printable
from nbflight.text.phrases import rank_list, ranks_do, sentence

__all__ = ["describe", "desync_report"]

_MAX_FINDINGS = 20
_MAX_WAITS = 5


def describe(diagnosis: Diagnosis) -> str:
    blocks = [_finding(finding) for finding in diagnosis.findings[:_MAX_FINDINGS]]
    if len(diagnosis.findings) > _MAX_FINDINGS:
        blocks.append([f"{len(diagnosis.findings) - _MAX_FINDINGS} more findings are in the JSON report."])
    if diagnosis.status != "fault":
        blocks.insert(0, _no_fault(diagnosis))
    if diagnosis.notes:
        blocks.append([f"Note: {note}" for note in diagnosis.notes])
    return "\n\n".join("\n".join(map(printable, block)) for block in blocks)


def _no_fault(diagnosis: Diagnosis) -> list[str]:
    if diagnosis.status == "inconclusive":
        return ["Inconclusive: no fault was found, but too little was seen to judge."]
    lines = [f"Healthy: no fault found in {rank_list(range(diagnosis.world_size))}."]
    for wait in diagnosis.waits[:_MAX_WAITS]:
        whom = f" for {rank_list(wait.waits_for)}" if wait.waits_for else ""
        lines.append(
            "  " + sentence(f"{ranks_do(wait.ranks, 'waits', 'wait')}{whom} in {wait.op} #{wait.seq}")
        )
    return lines


def _finding(finding: Finding) -> list[str]:
    label = finding.kind if finding.proven or not finding.is_fault else f"{finding.kind}, suspected"
    advice = [f"Fix: {finding.advice}"] if finding.advice else []
    return [f"[{label}] {finding.summary}", *(f"  {line}" for line in finding.details + advice)]
