"""The abort sequence: dump, hold, cut, and name who is still stuck. Or dump, and end every rank."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait

from nbflight.diagnosis.findings import Finding, faults
from nbflight.job.messages import AbortReport, StuckRank
from nbflight.job.state import describe_abort
from nbflight.monitor.dumps import Dumper
from nbflight.monitor.tracker import JobTracker
from nbflight.protocol.abort import AbortOrder, AbortStep, RankPhase, phase_in
from nbflight.protocol.states import RankState
from nbflight.recording.collector.rank_process import RankProcess
from nbflight.recording.labels import place_with_source
from nbflight.recording.model import FREED, STUCK, Mark
from nbflight.recording.user_code import user_frame
from nbflight.text.phrases import sentence, shorten

_UNRESPONSIVE_WAIT_S = 1.0  # For a rank that is unlikely to answer.
_SIGKILL_WAIT_S = 3.0
_WAKE_UP_WAIT_S = 2.0
_MAX_REASON = 2000
_NO_KEY = "its host does not have this host's key, so run `nbflight abort` there too"


class AbortSequence:
    """Leads the ranks through the steps of ``protocol.abort``, in a thread of its own."""

    def __init__(self, tracker: JobTracker, dumps: Dumper) -> None:
        self._tracker = tracker
        self._dumps = dumps
        self._journal = tracker.journal
        self._settings = tracker.folder.settings
        self._marked_stuck = {mark.rank for mark in self._journal.marks if mark.kind == STUCK}
        if self._journal.abort and self.running:
            self._launch(self._journal.abort)  # The last monitor died in mid-abort. Its ranks still wait.

    @property
    def running(self) -> bool:
        return bool(self._journal.abort and self._journal.abort["phase"] is not AbortStep.DONE)

    def start(
        self, reason: str, end: bool = False, findings: Sequence[Finding] = (), may_restart: bool = False
    ) -> AbortReport:
        """Returns the abort's report, which changes as it goes on. If one is running, no other begins.

        ``findings`` are the faults that set off an automatic abort. ``may_restart`` ends only the present
        attempt: ranks that are leaving by themselves are spared, and the launcher may start new ones.
        """
        with self._tracker.changed:
            journal = self._journal
            report = journal.abort
            has_ended_job = report and report["ends"] and journal.end_reason and not report["error"]
            if report is None or not (self.running or has_ended_job):
                report = journal.abort = AbortReport(
                    epoch=self._tracker.epoch + 1,
                    phase=AbortStep.DUMP,
                    reason=reason,
                    time_ns=time.time_ns(),
                    ends=end or not self._tracker.folder.kind.survives_abort,
                    may_restart=may_restart,
                    findings=[finding.to_dict() for finding in findings],
                    dump=None,
                    dump_problem="The dump is still being written.",
                    stuck=[],
                    error="",
                )
                self._launch(report)
            elif report["may_restart"] and not may_restart:  # The user wants no further attempt.
                report["may_restart"] = journal.may_restart = False
                self._order_end(report["phase"] is not AbortStep.DUMP)
            return report

    def note_freed(self) -> None:
        """Marks as freed each stuck rank that has since come free, ended or been restarted."""
        tracker = self._tracker
        for rank in sorted(self._marked_stuck):
            process = tracker.collector.by_rank.get(rank)
            is_free = process and tracker.epoch in (process.first_epoch, freed_epoch(process))
            if is_free or process is None or process.ended_ns:
                self._marked_stuck.remove(rank)
                tracker.mark(Mark(time.time_ns(), FREED, rank=rank))

    def _launch(self, report: AbortReport) -> None:
        self._tracker.host_orders.hurry = True
        threading.Thread(target=self._run, args=(report,), daemon=True).start()

    def _run(self, report: AbortReport) -> None:
        tracker = self._tracker
        try:
            if report["phase"] is AbortStep.DUMP:
                self._dump(report)
            with tracker.changed:
                (self._end if report["ends"] else self._free)(report)
        except Exception as error:
            report["error"] = f"the monitor met {error!r} in the step {report['phase'].value!r}"
            self._journal.say(f"The abort failed: {report['error']}.")
        with tracker.changed:
            if self._journal.abort is report:
                self._journal.abort_report = describe_abort(report)
            tracker.diagnoser.refresh(self._settings.dump_deadline)
            tracker.host_orders.hurry = False
            self._advance(report, AbortStep.DONE)
            tracker.changed.notify_all()

    def _advance(self, report: AbortReport, step: AbortStep) -> None:
        report["phase"] = report["phase"].to(step)
        self._journal.save()

    def _order_end(self, end: bool) -> None:
        self._tracker.host_orders.end = end
        self._tracker.send_orders()

    def _is_outdated(self, report: AbortReport) -> bool:
        """True if the launcher has restarted the ranks since, and this abort is not for the new ones."""
        return bool(report["may_restart"]) and self._journal.abort is not report

    def _dump(self, report: AbortReport) -> None:
        tracker = self._tracker
        self._dumps.catch_up()
        with tracker.changed:
            tracker.diagnoser.refresh(self._settings.dump_deadline)
            if self._is_outdated(report):
                return
            summaries = [finding.summary for finding in faults(tracker.diagnosis)[:2]]
            report["reason"] = shorten(" ".join([sentence(report["reason"]), *summaries]), _MAX_REASON)
            written = self._dumps.start("abort", f"Aborted: {report['reason']}")
            report["time_ns"] = time.time_ns()
            if report["ends"]:
                # A notebook outlives its ranks, and can start them again.
                self._journal.end_reason = "" if tracker.folder.kind.owner_recovers else report["reason"]
                self._journal.may_restart = report["may_restart"]
                self._journal.say(f"Ending the job. {report['reason']}")

        def note(future: Future[str]) -> None:
            error = future.exception()
            report["dump"] = None if error else future.result()
            report["dump_problem"] = sentence(str(error)) if error else ""

        # The dump is a copy, so a slow disk need not keep the ranks waiting beyond the deadline.
        written.add_done_callback(note)
        if wait([written], self._settings.dump_deadline).done:
            note(written)
        if report["ends"]:
            self._dumps.settle()

    def _end(self, report: AbortReport) -> None:
        tracker = self._tracker
        if self._is_outdated(report):
            return
        self._advance(report, AbortStep.CUT)
        if report["may_restart"]:
            ending = ranks_to_end(tracker)
            ranks = {process.rank for process in ending}
            tracker.host_orders.end_rings = [
                key for key, it in tracker.collector.processes.items() if it.rank in ranks
            ]
            tracker.send_orders()
        else:
            ending = tracker.processes()
            self._order_end(True)
        tracker.changed.wait_for(
            lambda: self._is_outdated(report) or all(it.ended_ns or _why_out_of_reach(it) for it in ending),
            self._settings.abort_wait + _SIGKILL_WAIT_S,
        )
        self._order_end(bool(self._journal.end_reason) and not self._journal.may_restart)
        left = [process for process in ending if not process.ended_ns]
        why = "SIGKILL has not ended it"
        report["stuck"] = [
            {"rank": process.rank, "why": _why_out_of_reach(process) or why} for process in left
        ]
        for process in left:
            if process.is_limited:
                self._journal.say(f"[rank {process.rank}] was not ended: {_NO_KEY}.")

    def _free(self, report: AbortReport) -> None:
        tracker, epoch = self._tracker, report["epoch"]
        tracker.mark(Mark(report["time_ns"], "abort", report["reason"], epoch))
        tracker.diagnoser.forget()
        if report["phase"] is not AbortStep.CUT:
            self._order(report, AbortStep.HOLD)
            self._wait(lambda process: self._hold_timeout(process, epoch))
        self._order(report, AbortStep.CUT)
        self._wait(lambda process: self._free_timeout(process, epoch))
        report["stuck"] = self._stuck(epoch)
        self._journal.echo(f"Aborted: {report['reason']}")
        self.note_freed()
        for stuck in report["stuck"]:
            # A dead rank is reported as a finding, so it gets no mark.
            if tracker.collector.by_rank[stuck["rank"]].state is not RankState.DEAD:
                tracker.mark(Mark(time.time_ns(), STUCK, stuck["why"], epoch, stuck["rank"]))
                self._marked_stuck.add(stuck["rank"])
            self._journal.echo(f"[rank {stuck['rank']}] was not freed: {stuck['why']}.")

    def _order(self, report: AbortReport, step: AbortStep) -> None:
        self._advance(report, step)
        order = AbortOrder(
            epoch=report["epoch"], phase=step, reason=report["reason"], time_ns=report["time_ns"]
        )
        self._tracker.host_orders.orders = {"abort": order}
        self._tracker.send_orders()

    def _wait(self, timeout: Callable[[RankProcess], float]) -> None:
        """Wait until no rank has time left. ``timeout`` follows its state, and is 0 once it is done."""
        began = time.monotonic()
        while time.monotonic() - began < max(
            (timeout(process) for process in self._tracker.processes() if not process.is_limited), default=0
        ):
            self._tracker.changed.wait(0.1)

    def _hold_timeout(self, process: RankProcess, epoch: int) -> float:
        phase = _phase(process, epoch)
        if phase.has_rescued or process.over or process.state is RankState.UNREACHABLE:
            return 0
        if phase is RankPhase.HOLDING:  # It is rescuing weights, which takes the GIL now and then.
            return self._timeout_while_alive(process)
        is_being_woken = process.state in (RankState.GIL, RankState.STOPPED)
        return (
            min(_WAKE_UP_WAIT_S, self._settings.abort_wait) if is_being_woken else self._settings.abort_wait
        )

    def _free_timeout(self, process: RankProcess, epoch: int) -> float:
        if _phase(process, epoch) is RankPhase.FREED or process.over:
            return 0
        progress = process.status["abort"]
        if progress and progress["epoch"] >= epoch and progress["moving"]:
            return self._timeout_while_alive(process)
        hopeless = process.state in (RankState.STOPPED, RankState.UNREACHABLE)
        return min(_UNRESPONSIVE_WAIT_S, self._settings.abort_wait) if hopeless else self._settings.abort_wait

    def _timeout_while_alive(self, process: RankProcess) -> float:
        lives = time.time_ns() - process.heartbeat_ns < self._settings.abort_wait * 1e9
        return self._settings.rescue_wait if lives else 0

    def _stuck(self, epoch: int) -> list[StuckRank]:
        return [
            StuckRank(rank=process.rank, why=_why_stuck(process, epoch))
            for process in self._tracker.processes()
            if self._is_stuck(process, epoch)
        ]

    def _is_stuck(self, process: RankProcess, epoch: int) -> bool:
        if process.over:  # A script's rank may have finished. A notebook needs all of its ranks.
            return process.state is RankState.DEAD or self._tracker.folder.kind.owner_recovers
        return _phase(process, epoch) is not RankPhase.FREED


def ranks_to_end(tracker: JobTracker) -> list[RankProcess]:
    """The ranks whose programs still run. One that has raised or finished keeps its own exit status."""
    return [it for it in tracker.processes() if not it.over and it.own_state is not RankState.RAISED]


def freed_epoch(process: RankProcess | None) -> int:
    """The number of the rank's last abort, if it was freed from it. Otherwise 0."""
    progress = process.status["abort"] if process else None
    return progress["epoch"] if progress and progress["phase"] == RankPhase.FREED else 0


def _why_out_of_reach(process: RankProcess) -> str:
    return _NO_KEY if process.is_limited else "its host cannot be reached" if process.unreachable_ns else ""


def _phase(process: RankProcess, epoch: int) -> RankPhase:
    return phase_in(epoch, process.status["abort"])


def _why_stuck(process: RankProcess, epoch: int) -> str:
    rank = process.to_rank()
    frame = user_frame(rank.stack)
    where = f" at {place_with_source(frame)}" if frame else ""
    if process.over:
        return (
            f"its process has ended ({rank.detail})" if process.health.returncode else "its process has ended"
        )
    if why := _why_out_of_reach(process):
        return why
    by_state = {
        RankState.GIL: f"it holds the GIL{where}",
        RankState.STOPPED: "its process is suspended",
    }
    by_phase = {
        RankPhase.HOLDING: "it did not finish rescuing its state",
        RankPhase.HELD: "aborting its groups did not return, as when a kernel on its GPU never ends",
        RankPhase.CUT: f"its groups were aborted, but it is still blocked{where}",
    }
    return by_state.get(rank.state) or by_phase.get(_phase(process, epoch), "its watchdog does not answer")
