"""The parts of a job's state that need no monitor: its identity, and the state of a job that has ended."""

from __future__ import annotations

import time

from nbflight.diagnosis.findings import Diagnosis
from nbflight.diagnosis.headline import Headline, headline
from nbflight.diagnosis.report import describe
from nbflight.job.folder import JobFolder
from nbflight.job.messages import AbortReport, JobOverview, JobState, JobSummary, Outcome, PastFault
from nbflight.text.escaping import printable
from nbflight.text.phrases import duration

_FAILURES = ("failed", "crashed")


def summary(folder: JobFolder, attempt: int, world_size: int) -> JobSummary:
    began = time.strftime("%H:%M:%S", time.localtime(folder.created_ns / 1e9))
    return JobSummary(
        id=folder.id,
        name=folder.name,
        label=f"{folder.name} {began}",
        kind=folder.kind.name,
        attempt=attempt,
        world_size=world_size,
        abort_effect=_abort_effect(folder),
    )


def _abort_effect(folder: JobFolder) -> str:
    if not folder.kind.survives_abort:
        return (
            "nbflight dumps the job and ends it: every rank gets SIGTERM. "
            "No exception is raised, so `finally` blocks do not run."
        )
    after = "The ranks keep their variables." if folder.interactive else "It ends, unless it catches that."
    return f"nbflight dumps the job, frees every rank and raises Aborted in the program. {after}"


def describe_abort(report: AbortReport) -> list[str]:
    lines = [f"{'Ended' if report['ends'] else 'Aborted'}: {report['reason']}"]
    lines.append(f"The dump is at {report['dump']}" if report["dump"] else report["dump_problem"])
    lines += [f"Rank {stuck['rank']} could not be freed: {stuck['why']}." for stuck in report["stuck"]]
    return lines + [f"The abort failed: {report['error']}."] * bool(report["error"])


def bare_state(folder: JobFolder, diagnosis: Diagnosis) -> JobState:
    """The state of a job of which only its folder and a diagnosis are known."""
    return JobState(
        job=summary(folder, 0, diagnosis.world_size),
        headline=headline(diagnosis),
        outcome=None,
        epoch=0,
        is_aborting=False,
        abort_report=[],
        can_dismiss=False,
        last_fault=None,
        ranks=[],
        diagnosis=diagnosis.to_dict(),
        verdict=describe(diagnosis),
        dumps=[],
        messages=[],
        abort=None,
    )


def ended(state: JobState, outcome: Outcome) -> JobState:
    diagnosis = Diagnosis.from_dict(state["diagnosis"])
    has_fault = diagnosis.status == "fault"
    lines = [printable(outcome["text"]), describe(diagnosis, has_ended=True)]
    lines += [printable(f"Its recording is {outcome['recording']}")] if outcome["recording"] else []
    return state | {
        "outcome": outcome,
        "headline": Headline(
            level="fault" if has_fault or outcome["how"] in _FAILURES else "ended",
            label=outcome["how"].capitalize(),
            text=diagnosis.findings[0].summary if has_fault else outcome["text"],
        ),
        "verdict": "\n\n".join(lines),
        "is_aborting": False,
        "can_dismiss": False,
    }


def overview(state: JobState) -> JobOverview:
    return JobOverview(
        job=state["job"],
        headline=state["headline"],
        outcome=state["outcome"],
        epoch=state["epoch"],
        is_aborting=state["is_aborting"],
        abort_report=state["abort_report"],
        can_dismiss=state["can_dismiss"],
        last_fault=state["last_fault"],
    )


def unanswered(folder: JobFolder) -> JobOverview:
    silent = Headline(level="unknown", label="No answer", text="The job's monitor does not answer.")
    return overview(bare_state(folder, Diagnosis("inconclusive", folder.world_size))) | {"headline": silent}


def when_it_stood(state: JobOverview, fault: PastFault) -> str:
    end = "it was aborted" if state["epoch"] > fault["epoch"] else "it cleared"
    return f"The last fault, {duration(max(time.time_ns() - fault['time_ns'], 0))} ago, before {end}"
