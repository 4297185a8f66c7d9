"""Turns the monitor's status into text for a cell: new findings, dumps and messages, and an abort."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from nbflight.diagnosis.findings import Diagnosis, Finding, Status, faults, finding_key, warning_key
from nbflight.job.messages import AbortReport, JobState
from nbflight.notebook.cells import Cell
from nbflight.notebook.interrupts import SURE_AFTER_S
from nbflight.notebook.output.card import card
from nbflight.text.escaping import printable
from nbflight.text.phrases import rank_list, sentence

ASKED = "the user asked for it"


@dataclass
class News:
    """What a cell has yet to show, in this order."""

    warnings: list[str] = field(default_factory=list)
    cards: list[dict[str, object]] = field(default_factory=list)  # Displays of new warnings and faults.
    has_fault: bool = False
    remarks: list[str] = field(default_factory=list)


class FindingPrinter:
    """Gives each new finding, dump and message of one job once, however often the job is polled."""

    def __init__(self, prints_abort_dumps: bool = False) -> None:
        self._printed_elsewhere = ("dump",) if prints_abort_dumps else ("dump", "abort")
        self._hung = False
        self._shows_suspicion = False
        self._standing: dict[str, Finding] = {}
        self._warned: set[str] = set()
        self._epoch = 0
        self._dump = self._message = 0
        self._cell_ids: dict[int, str] = {}

    @property
    def suspects(self) -> bool:
        return any(not finding.proven for finding in self._standing.values())

    def note_cell(self, cell: Cell) -> None:
        self._shows_suspicion &= cell.number in self._cell_ids  # Only its own cell withdraws it.
        self._cell_ids[cell.number] = cell.id

    def news(self, status: JobState, hang_advice: str = "", shows_verdicts: bool = True) -> News:
        """``hang_advice`` follows the verdict on a hang. Verdicts that are not shown now never will be."""
        abort = status["abort"]
        fresh: list[Finding] = []
        remarks = []
        epoch = status["epoch"]
        if epoch != self._epoch:  # The findings that an abort has ended are over, but were not withdrawn.
            fresh = self._unshown(map(Finding.from_dict, abort["findings"] if abort else []))
            self._epoch = epoch
            self._standing = {}
        shown_epoch = epoch - bool(fresh)
        if not status["is_aborting"]:
            found = faults_in(status)
            fresh += self._unshown(found)
            if not found and self.suspects and self._shows_suspicion:
                remarks.append("The job has moved on, so that suspicion is withdrawn.")
            self._standing = {finding_key(finding): finding for finding in found}
        remarks += self._dumps(status)
        hangs = bool(self._standing and waiting_ranks(status, SURE_AFTER_S))
        remarks += [hang_advice] if hang_advice and hangs and not self._hung else []
        self._hung = hangs
        news = News(self._messages(status))
        if shows_verdicts:
            for level, findings in (("healthy", self._new_warnings(status)), ("fault", fresh)):
                diagnosis = Diagnosis(cast(Status, level), len(status["ranks"]), findings)
                news.cards += (
                    [card(diagnosis, status["job"]["id"], shown_epoch, self._cell_ids)] if findings else []
                )
            news.has_fault = bool(fresh)
            news.remarks = remarks
            self._shows_suspicion |= bool(fresh)
        return news

    def _new_warnings(self, status: JobState) -> list[Finding]:
        found = [
            Finding.from_dict(it) for it in status["diagnosis"]["findings"] if it["severity"] == "warning"
        ]
        fresh = [finding for finding in found if warning_key(finding) not in self._warned]
        self._warned.update(map(warning_key, fresh))
        return fresh

    def _unshown(self, findings: Iterable[Finding]) -> list[Finding]:
        return [finding for finding in findings if finding_key(finding) not in self._standing]

    def _messages(self, status: JobState) -> list[str]:
        fresh = [message for message in status["messages"] if message["n"] > self._message]
        self._message = max((message["n"] for message in fresh), default=self._message)
        return [message["text"] for message in fresh]

    def _dumps(self, status: JobState) -> list[str]:
        fresh = [dump for dump in status["dumps"] if dump["n"] > self._dump]
        self._dump = max((dump["n"] for dump in fresh), default=self._dump)
        unasked = [dump for dump in fresh if dump["label"] not in self._printed_elsewhere]
        return [f"A dump was kept: {shown_path(dump['path'])}" for dump in unasked]


def faults_in(status: JobState) -> list[Finding]:
    findings = [Finding.from_dict(finding) for finding in status["diagnosis"]["findings"]]
    return faults(Diagnosis(status["diagnosis"]["status"], len(status["ranks"]), findings))


def waiting_ranks(status: JobState, longer_than_s: float) -> list[int]:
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
