"""Puts together the JobState of a running job, and its final one. All here is used with the lock held."""

from __future__ import annotations

import copy
import time

from nbflight.diagnosis.findings import faults
from nbflight.diagnosis.headline import Headline, headline
from nbflight.diagnosis.notices import dismissible_notices
from nbflight.diagnosis.report import describe
from nbflight.job import state as job_state
from nbflight.job.messages import JobOverview, JobState, Outcome, PastFault, RankSummary
from nbflight.monitor.abort.sequence import freed_epoch
from nbflight.monitor.tracker import JobTracker
from nbflight.protocol.abort import AbortStep
from nbflight.protocol.checks import CHECKS
from nbflight.protocol.states import RankState
from nbflight.text.phrases import rank_list, sentence


def remember_fault(tracker: JobTracker) -> None:
    if found := faults(tracker.diagnosis):
        tracker.journal.last_fault = PastFault(
            verdict=describe(tracker.diagnosis),
            summary=found[0].summary,
            culprits=found[0].culprits,
            time_ns=tracker.diagnosis.time_ns,
            epoch=max((mark.number for mark in tracker.journal.marks if mark.kind == "abort"), default=0),
        )


def overview(tracker: JobTracker) -> JobOverview:
    journal = tracker.journal
    collector = tracker.collector
    diagnosis = tracker.diagnosis
    is_aborting = bool(journal.abort and journal.abort["phase"] is not AbortStep.DONE)
    has_notices = bool(diagnosis.notices and dismissible_notices(collector.events.marks()))
    return JobOverview(
        job=job_state.summary(tracker.folder, collector.job.attempt, collector.world_size),
        headline=_headline(tracker, is_aborting),
        outcome=None,
        epoch=tracker.epoch,
        is_aborting=is_aborting,
        abort_report=list(journal.abort_report),
        can_dismiss=has_notices or any(finding.kind in CHECKS for finding in diagnosis.findings),
        last_fault=None if diagnosis.status == "fault" else journal.last_fault,
    )


def _headline(tracker: JobTracker, is_aborting: bool) -> Headline:
    own = headline(tracker.diagnosis)
    if own["level"] == "fault":
        return own
    if is_aborting or tracker.journal.end_reason:
        text = tracker.journal.end_reason or "The ranks are being freed."
        return Headline(level="waiting", label="Aborting" if is_aborting else "Ending", text=text)
    if not tracker.collector.by_rank:
        return Headline(level="inconclusive", label="Starting", text="No rank has been heard from yet.")
    return own


def current(tracker: JobTracker) -> JobState:
    journal = tracker.journal
    return JobState(
        **overview(tracker),
        ranks=_ranks(tracker),
        diagnosis=tracker.diagnosis.to_dict(),
        verdict=describe(tracker.diagnosis),
        dumps=list(journal.dumps),
        messages=list(journal.messages),
        abort=copy.copy(journal.abort),
    )


def final(tracker: JobTracker, was_stopped: bool, crash_dump: str) -> JobState:
    """``was_stopped``: its owner has ended it. ``crash_dump`` is the path of the black box's dump, or ""."""
    dumps = [dump["path"] for dump in tracker.journal.dumps if dump["attempt"] == tracker.journal.attempt]
    outcome = _outcome(tracker, was_stopped)
    outcome["recording"] = crash_dump or (dumps[-1] if dumps else "")
    return job_state.ended(current(tracker), outcome)


def _outcome(tracker: JobTracker, was_stopped: bool) -> Outcome:
    journal = tracker.journal
    abort = journal.abort
    processes = tracker.processes()
    ends = Outcome(how="finished", text="The job has finished.", time_ns=time.time_ns(), recording="")
    if abort and abort["ends"]:
        return ends | {"how": "aborted", "text": f"The job was ended. {abort['reason']}"}
    if journal.end_reason:
        return ends | {"how": "interrupted", "text": sentence(f"the job was ended: {journal.end_reason}")}
    if tracker.folder.kind.ends_with_owner:
        text = "The ranks were stopped." if was_stopped else "The notebook's kernel ended, and its ranks too."
        return ends | {"how": "stopped", "text": text}
    if dead := [it.rank for it in processes if it.state is RankState.DEAD]:
        return ends | {"how": "crashed", "text": f"The job has crashed: {rank_list(dead)} died."}
    if failed := [it.rank for it in processes if it.failed or it.own_state is RankState.RAISED]:
        if abort:
            return ends | {"how": "aborted", "text": f"The job ended after an abort. {abort['reason']}"}
        return ends | {"how": "failed", "text": f"The job has failed on {rank_list(failed)}."}
    if not processes:
        return ends | {"how": "ended", "text": "The job ended before any rank was recorded."}
    return ends


def _ranks(tracker: JobTracker) -> list[RankSummary]:
    collector = tracker.collector
    now_ns = time.time_ns()
    waits = {rank: wait for wait in reversed(tracker.diagnosis.waits) for rank in wait.ranks}
    return [
        RankSummary(
            rank=rank.rank,
            state=rank.state,
            is_paused=rank.is_paused,
            detail=rank.detail,
            error_type=rank.error_type,
            returncode=rank.returncode,
            pid=rank.pid,
            host=rank.host,
            device=rank.device,
            tap=process.about["tap"] if (process := collector.by_rank.get(rank.rank)) else "",
            plugin=process.about["plugin"] if process else "",
            ended=rank.ended,
            cell=rank.cell,
            lost=rank.lost,
            operations=int(collector.recent.next_id[rank.rank]),
            waiting_in=f"{wait.op} #{wait.seq}" if (wait := waits.get(rank.rank)) else None,
            waiting_s=(now_ns - wait.since_ns) / 1e9 if wait else None,
            heartbeat_age_s=max(now_ns - rank.heartbeat_ns, 0) / 1e9 if rank.heartbeat_ns else None,
            freed_epoch=freed_epoch(process),
        )
        for rank in collector.ranks()
    ]
