"""Turns the monitor's status into text for a cell: new findings, dumps and messages, and an abort."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from nbflight.diagnosis.findings import Diagnosis, Finding, faults, finding_key
from nbflight.diagnosis.report import describe
from nbflight.job.messages import AbortReport, JobStatus
from nbflight.notebook.interrupts import SURE_AFTER_S
from nbflight.protocol.abort import AbortStep
from nbflight.text.escaping import printable
from nbflight.text.phrases import rank_list, sentence

ASKED = "the user asked for it"


class FindingPrinter:
    """Prints each new finding, dump and message of one job once, however often the job is polled."""

    def __init__(self, prints_abort_dumps: bool = False) -> None:
        self._printed_elsewhere = ("dump",) if prints_abort_dumps else ("dump", "abort")
        self._hung = False
        self._standing: dict[str, Finding] = {}
        self._epoch = 0
        self._dump = self._message = 0

    @property
    def suspects(self) -> bool:
        return any(not finding.proven for finding in self._standing.values())

    def new_lines(self, status: JobStatus, hang_advice: str = "", shows_verdicts: bool = True) -> list[str]:
        """``hang_advice`` follows the verdict on a hang. Verdicts that are not shown now never will be."""
        abort = status["abort"]
        epoch = abort["epoch"] if abort else 0
        found = []
        if epoch != self._epoch:  # The findings that an abort has ended are over, but were not withdrawn.
            causes = abort["findings"] if abort else []
            found = self._describe_new([Finding.from_dict(finding) for finding in causes], status)
            self._epoch = epoch
            self._standing = {}
        if abort is None or abort["phase"] == AbortStep.DONE:
            found += self._findings(status)
        found += self._dumps(status)
        hangs = bool(self._standing and waiting_ranks(status, SURE_AFTER_S))
        found += [hang_advice] if hang_advice and hangs and not self._hung else []
        self._hung = hangs
        return self._messages(status) + (found if shows_verdicts else [])

    def _findings(self, status: JobStatus) -> list[str]:
        found = {finding_key(finding): finding for finding in faults_in(status)}
        lines = self._describe_new(list(found.values()), status)
        if not found and self.suspects:
            lines.append("The job has moved on, so that suspicion is withdrawn.")
        self._standing = found
        return lines

    def _describe_new(self, findings: list[Finding], status: JobStatus) -> list[str]:
        fresh = [finding for finding in findings if finding_key(finding) not in self._standing]
        return [describe(Diagnosis("fault", len(status["ranks"]), fresh))] if fresh else []

    def _messages(self, status: JobStatus) -> list[str]:
        fresh = [message for message in status["messages"] if message["n"] > self._message]
        self._message = max((message["n"] for message in fresh), default=self._message)
        return [message["text"] for message in fresh]

    def _dumps(self, status: JobStatus) -> list[str]:
        fresh = [dump for dump in status["dumps"] if dump["n"] > self._dump]
        self._dump = max((dump["n"] for dump in fresh), default=self._dump)
        unasked = [dump for dump in fresh if dump["label"] not in self._printed_elsewhere]
        return [f"A dump was kept: {shown_path(dump['path'])}" for dump in unasked]


def faults_in(status: JobStatus) -> list[Finding]:
    findings = [Finding.from_dict(finding) for finding in status["diagnosis"]["findings"]]
    return faults(Diagnosis(status["diagnosis"]["status"], len(status["ranks"]), findings))


def waiting_ranks(status: JobStatus, longer_than_s: float) -> list[int]:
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
