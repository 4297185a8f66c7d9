"""Words for what the monitor says: what is new since the last look, the ranks' states, an abort."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any

from nbflight.diagnosis.findings import Diagnosis, Finding, faults, finding_key
from nbflight.diagnosis.report import describe
from nbflight.job.messages import AbortReport
from nbflight.notebook.interrupts import SURE_AFTER_S
from nbflight.text.escaping import printable
from nbflight.text.phrases import rank_list, sentence

Status = Any

ASKED = "the user asked for it"


class FindingPrinter:
    """Tells each finding, dump and message of one job once."""

    def __init__(self, tells_aborts: bool = False) -> None:
        self._told_elsewhere = ("dump",) if tells_aborts else ("dump", "abort")
        self._hung = False
        self._standing: dict[str, Finding] = {}
        self._epoch = 0
        self._dump = self._message = 0

    @property
    def suspects(self) -> bool:
        return any(not finding.proven for finding in self._standing.values())

    def news(self, status: Status, way_out: str = "", verdicts: bool = True) -> list[str]:
        """``way_out`` follows the verdict on a hang. Without ``verdicts``, they count as told."""
        abort = status["abort"] or {"epoch": 0, "phase": "done"}
        found = []
        if abort["epoch"] != self._epoch:  # What it ended is over, but was not withdrawn.
            found = self._untold([Finding(**finding) for finding in abort.get("findings", ())], status)
            self._epoch, self._standing = abort["epoch"], {}
        found += (self._findings(status) if abort["phase"] == "done" else []) + self._dumps(status)
        hangs = bool(self._standing and waiting_ranks(status, SURE_AFTER_S))
        found += [way_out] if way_out and hangs and not self._hung else []
        self._hung = hangs
        return self._messages(status) + found * verdicts

    def _findings(self, status: Status) -> list[str]:
        found = {finding_key(finding): finding for finding in faults_in(status)}
        lines = self._untold(list(found.values()), status)
        if not found and self.suspects:
            lines.append("The job has moved on, so that suspicion is withdrawn.")
        self._standing = found
        return lines

    def _untold(self, findings: list[Finding], status: Status) -> list[str]:
        fresh = [finding for finding in findings if finding_key(finding) not in self._standing]
        return [describe(Diagnosis("fault", len(status["ranks"]), fresh))] if fresh else []

    def _messages(self, status: Status) -> list[str]:
        fresh = [message for message in status["messages"] if message["n"] > self._message]
        self._message = max((message["n"] for message in fresh), default=self._message)
        return [message["text"] for message in fresh]

    def _dumps(self, status: Status) -> list[str]:
        fresh = [dump for dump in status["dumps"] if dump["n"] > self._dump]
        self._dump = max((dump["n"] for dump in fresh), default=self._dump)
        unasked = [dump for dump in fresh if dump["label"] not in self._told_elsewhere]
        return [f"A dump was kept: {shown_path(dump['path'])}" for dump in unasked]


def faults_in(status: Status) -> list[Finding]:
    findings = [Finding(**finding) for finding in status["diagnosis"]["findings"]]
    return faults(Diagnosis(status["diagnosis"]["status"], len(status["ranks"]), findings))


def waiting_ranks(status: Status, longer_than_s: float) -> list[int]:
    return [rank["rank"] for rank in status["ranks"] if (rank["waiting_s"] or 0) > longer_than_s]


def shown_path(path: str) -> str:
    """As the user would type it here."""
    with suppress(ValueError, OSError):
        path = str(Path(path).relative_to(Path.cwd()))
    return printable(path)


def abort_lines(abort: AbortReport) -> list[str]:
    """The reason, which includes the finding, and the dump or why there is none."""
    dump = f"The dump is {shown_path(abort['dump'])}" if abort["dump"] else printable(abort["dump_problem"])
    return [printable(abort["reason"]), dump]


def stuck_ranks(abort: AbortReport) -> dict[int, str]:
    return {stuck["rank"]: stuck["why"] for stuck in abort["stuck"]}


def stuck_lines(reasons: dict[int, str]) -> list[str]:
    return [
        sentence(printable(f"{ranks} could not be freed: {why}")) for why, ranks in by_text(reasons).items()
    ]


def by_text(texts: dict[int, str]) -> dict[str, str]:
    """Each distinct text, with the ranks that it is true of: ``{"boom": "ranks 0-2"}``."""
    ranks: dict[str, list[int]] = {}
    for rank, text in sorted(texts.items()):
        ranks.setdefault(text, []).append(rank)
    return {text: rank_list(some) for text, some in ranks.items()}
