"""The monitor of a job: its poll, and its answers to clients. On many hosts it runs beside rank 0."""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from nbflight.diagnosis.report import desync_report
from nbflight.errors import FlightError
from nbflight.job import processes
from nbflight.job.client import PATIENCE_S
from nbflight.job.messages import AbortReport, JobOverview, JobState, RecoveryReport
from nbflight.monitor import state
from nbflight.monitor.abort.alarm_policy import apply_alarm_policy
from nbflight.monitor.abort.fault_policy import FaultPolicy
from nbflight.monitor.abort.sequence import AbortSequence
from nbflight.monitor.alarms import Alarms
from nbflight.monitor.dumps import Dumper
from nbflight.monitor.journal import Journal
from nbflight.monitor.local.host import Host
from nbflight.monitor.questions import Questions
from nbflight.monitor.reporter import Reporter
from nbflight.monitor.tracker import JobTracker
from nbflight.protocol.abort import AbortStep
from nbflight.protocol.codec import from_json
from nbflight.protocol.inspection import Inspected, Inspection
from nbflight.protocol.states import RankState
from nbflight.recording.collector.rank_process import GONE
from nbflight.recording.model import ALL_TOPICS, DIFFERENCES, LOSSES, NOTICE, NOTICE_ENDED, Mark
from nbflight.view.feed import Feed
from nbflight.view.variables import stacks_and_variables

CALLS = (
    *("status", "overview", "view", "desync", "dump", "abort", "dismiss", "inspect", "stacks"),
    *("mark", "recovered", "rank_ended", "seal", "finish"),
)
_OTHER_HOSTS_S = 3.0


class Head:
    def __init__(self, host: Host, journal: Journal, changed: threading.Condition) -> None:
        self.tracker = JobTracker(host, journal, changed)
        self._folder = host.folder
        self._journal = journal
        self._changed = changed
        self.dumps = Dumper(self.tracker)
        self._reporter = Reporter(self.tracker, self.dumps)
        self._alarms = Alarms(self.tracker)
        self.tracker.on_attempt_end = self._close_attempt
        self.tracker.refresh()
        self._abort = AbortSequence(self.tracker, self.dumps)
        self._policy = FaultPolicy(self.tracker, self._abort)
        self._is_closing_attempt = False
        self._questions = Questions(self.tracker)
        self.tracker.diagnoser.gather = self._gather
        self.tracker.diagnoser.on_diagnosis = self._act_on_diagnosis
        self._feed = Feed(self.tracker.snapshot, live=True, overview=self.overview)

    @property
    def hurry(self) -> bool:
        return self.tracker.host_orders.hurry

    def poll(self, elapsed_s: float) -> None:
        self.tracker.take({self.tracker.here: self.tracker.host.read()})
        self.tracker.pass_time(elapsed_s)
        self._reporter.report_pipes()
        self._reporter.on_finding.poll()
        if not self._is_watching:
            return
        self._abort.note_freed()
        self._reporter.report_unrecorded()
        self.tracker.diagnoser.request_if_due()
        alarms = self._alarms.check(elapsed_s)
        self._reporter.report_alarms(alarms)
        apply_alarm_policy(alarms, self.tracker, self._abort)
        self._reporter.report_lost_hosts()
        if self._is_watching:
            self._policy.apply()

    @property
    def _is_watching(self) -> bool:
        """False while the job is being aborted or ended, since what happens then is no fault of its own."""
        return not (self._abort.running or self._journal.end_reason)

    def _gather(self) -> bool:
        return (
            not self._is_closing_attempt
            and not self._journal.end_reason
            and self._questions.refresh_snapshots()
        )

    def inspect(self, **request: object) -> Inspected:
        return self._questions.inspect(from_json(request, Inspection))

    def _act_on_diagnosis(self) -> None:
        try:
            abort = self._journal.abort
            if not abort or abort["phase"] in (AbortStep.DUMP, AbortStep.DONE):
                state.remember_fault(self.tracker)
            if self._is_watching and not self._is_closing_attempt:
                self._reporter.report_findings()
                self._policy.apply()
        except Exception as error:  # The diagnoser's thread must go on.
            self._journal.warn_of(error)

    @property
    def settled(self) -> bool:
        """Nothing more will come from any host."""
        quiet = all(process.over or process.unreachable_ns for process in self.tracker.processes())
        return quiet and not self._abort.running

    @property
    def crashed(self) -> bool:
        return self.unsaved or any(process.state is RankState.DEAD for process in self.tracker.processes())

    def answer(self, call: str, arguments: Mapping[str, object]) -> object:
        if call not in CALLS:
            raise FlightError(f"the monitor has no call {call!r}")
        return getattr(self, call)(**arguments)

    def status(self, fresh: bool = False) -> JobState:
        if fresh:
            self.dumps.catch_up()
        with self._changed:
            self.tracker.refresh()
            if not self._abort.running:
                self.tracker.diagnoser.catch_up(must_be_fresh=fresh)
            return state.current(self.tracker)

    def settle(self) -> None:
        """Wait for the dumps and the user's commands that are under way."""
        self.dumps.settle()
        with self._changed:
            self._reporter.on_finding.finish()

    def overview(self) -> JobOverview:
        with self._changed:
            return state.overview(self.tracker)

    def final_state(self, was_stopped: bool, crash_dump: str = "") -> JobState:
        with self._changed:
            if not self._folder.kind.ends_with_owner:
                self.tracker.diagnoser.diagnose_now()
            return state.final(self.tracker, was_stopped, crash_dump)

    def recovered(self, report: RecoveryReport) -> None:
        report = from_json(report, RecoveryReport)
        with self._changed:
            if report["report"] is not None:
                self._journal.abort_report = report["report"]
            self.tracker.mark(Mark(time.time_ns(), NOTICE_ENDED, number=DIFFERENCES))
            for topic, texts in ((DIFFERENCES, report["differences"]), (LOSSES, report["losses"])):
                for text in texts:
                    self.tracker.mark(Mark(time.time_ns(), NOTICE, text, topic))
            self.tracker.diagnoser.refresh(PATIENCE_S / 2)

    def dismiss(self) -> None:
        with self._changed:
            self.tracker.mark(Mark(time.time_ns(), NOTICE_ENDED, number=ALL_TOPICS))
            self.tracker.diagnoser.refresh(PATIENCE_S / 2)

    def dump(self, path: str | None = None) -> str:
        with self._changed:
            self._questions.refresh_snapshots()
        self.dumps.catch_up()
        written = self.dumps.start(
            "dump", "The user asked for it.", Path(path) if path else None, native=True
        )
        return written.result(PATIENCE_S)

    def abort(self, reason: str) -> AbortReport:
        with self._changed:
            self.tracker.refresh()  # A rank that is first seen later would count as started after the abort.
            report = self._abort.start(str(reason))
            self._changed.wait_for(lambda: report["phase"] is AbortStep.DONE)
            return report.copy()

    def view(self, query: Any) -> object:
        return self._feed.answer(query)

    def stacks(self) -> list[dict[str, object]]:
        with self._changed:
            self._questions.refresh_snapshots()
        return stacks_and_variables(self.tracker.snapshot()[0])

    def desync(self) -> str:
        self.dumps.catch_up()
        return desync_report(self.tracker.snapshot()[0])

    def mark(self, kind: str, text: str, number: int) -> None:
        with self._changed:
            self.tracker.mark(Mark(time.time_ns(), str(kind), str(text), int(number)))

    def rank_ended(self, rank: int, returncode: int) -> None:
        with self._changed:
            self.tracker.refresh(suspects={rank})
            process = self.tracker.collector.by_rank.get(rank)
            if process and process.ended_ns:  # Otherwise the rank has been restarted since.
                detail = processes.describe_end(returncode)
                health = replace(process.health, condition=GONE, returncode=returncode, detail=detail)
                self.tracker.collector.set_health(process, health, time.time_ns())

    def seal(self, reason: str, end: bool) -> None:
        """The job is about to be ended from outside. Its recording is how it stands now, not the teardown."""
        with self._changed:
            self.tracker.refresh()
            self._journal.may_restart = False
            if not self._journal.end_reason:
                # Ctrl-C may have reached the ranks already. A fault from before it is the one to keep.
                if self.tracker.diagnosis.status != "fault":
                    self.tracker.diagnoser.diagnose_now()
                self._journal.end_reason = reason
                self.dumps.start("end", reason)
        self.dumps.settle()
        with self._changed:
            self.tracker.host_orders.end |= end
            self.tracker.send_orders()

    def finish(self) -> str:
        """This host's ranks have ended. Returns the path of a run's recording, once it is written."""
        with self._changed:
            self.tracker.refresh()
            self._changed.wait_for(lambda: not self._abort.running)
            self._changed.wait_for(lambda: self.settled, _OTHER_HOSTS_S)
            self._close_attempt()
        self.dumps.settle(PATIENCE_S / 2)
        self._journal.flush()
        if self.unsaved:
            raise FlightError(
                f"the recording is not saved; `nbflight dump {self._folder.id} -o PATH` does that"
            )
        return self._recording

    @property
    def _recording(self) -> str:
        last = [dump for dump in self._journal.dumps if dump["label"] in ("end", "abort")]
        return last[-1]["path"] if last and last[-1]["attempt"] == self._journal.attempt else ""

    @property
    def unsaved(self) -> bool:
        return self._folder.kind.always_dumps and bool(self.tracker.collector.by_rank) and not self._recording

    def _close_attempt(self) -> None:
        journal = self._journal
        if self.tracker.collector.by_rank and not journal.end_reason and journal.closed != journal.attempt:
            journal.closed = journal.attempt
            self._is_closing_attempt = True
            self.tracker.diagnoser.diagnose_now()
            self._is_closing_attempt = False
            self._reporter.report_findings()
            if self._folder.kind.always_dumps:
                self.dumps.start("end", "Its ranks have ended.")
