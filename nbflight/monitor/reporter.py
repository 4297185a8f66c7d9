"""Prints and dumps each new fault, alarm and lost host once, however often the job is polled."""

from __future__ import annotations

import time

from nbflight.diagnosis.findings import Diagnosis, faults, finding_key, warning_key
from nbflight.diagnosis.report import describe, describe_findings, desync_report
from nbflight.monitor.alarms import Alarm
from nbflight.monitor.dumps import Dumper
from nbflight.monitor.on_finding import OnFinding
from nbflight.monitor.tracker import JobTracker
from nbflight.text.phrases import rank_list

_ONE_EVENT_S = 2.0  # A timeout and the errors that follow it this closely share a dump.
_MAX_KEYS = 1000


class Reporter:
    """Its methods are called with the lock held."""

    def __init__(self, tracker: JobTracker, dumps: Dumper) -> None:
        self._tracker = tracker
        self._dumps = dumps
        self._journal = tracker.journal
        self._settings = tracker.folder.settings
        self.on_finding = OnFinding(tracker)
        self._alarmed_at: dict[str, float] = {}

    def report_pipes(self) -> None:
        if ranks := self._tracker.piped:
            self._tracker.piped = set()
            self._dumps.start("pipe", f"The pipe of {rank_list(ranks)} was written to.", native=True)

    def report_unrecorded(self) -> None:
        """Says why a rank has no ring, if it has left word of that."""
        collector = self._tracker.collector
        if len(collector.by_rank) == collector.world_size > 0:
            return
        for why, ranks in self._tracker.folder.failures_to_record().items():
            note = f"nbflight could not record {rank_list(ranks)}: {why}."
            if note not in collector.job.notes:
                collector.job.notes.append(note)
                collector.version += 1

    def report_lost_hosts(self) -> None:
        """A host that is preempted takes its rings along, so the monitor's copy is the only one."""
        lost = [
            process for process in self._tracker.processes() if process.unreachable_ns and not process.over
        ]
        lost = [process for process in lost if not process.is_limited]  # Those hosts write their own dumps.
        if self._new_keys("unreachable", sorted({process.about["host"] for process in lost})):
            ranks = rank_list(process.rank for process in lost)
            self._dumps.start("unreachable", f"The host of {ranks} cannot be reached.")

    def report_findings(self) -> None:
        diagnosis = self._tracker.diagnosis
        found = faults(diagnosis)
        had_fault = self._in_epoch("fault") in self._journal.reported
        if fresh := self._new_keys("fault", [finding_key(finding) for finding in found]):
            self._journal.echo(describe(Diagnosis("fault", diagnosis.world_size, found)))
            self._dumps.start("fault", found[0].summary)
            self.on_finding.announce([finding for finding in found if finding_key(finding) in fresh])
        elif had_fault and not found and _has_moved_on(diagnosis, self._settings.stall_after):
            self._journal.echo("The job has moved on, so that suspicion is withdrawn.")
            self.on_finding.withdraw()
        warnings = {warning_key(it): it for it in diagnosis.findings if not it.is_fault}
        if warnings and (fresh := self._new_keys("warning", list(warnings))):
            self._journal.echo(describe_findings([warnings[key] for key in fresh]))
            self.on_finding.announce([warnings[key] for key in fresh])

    def report_alarms(self, alarms: list[Alarm]) -> None:
        self._report_first("operation", [alarm for alarm in alarms if alarm.label != "heartbeat"])
        self._report_first("heartbeat", [alarm for alarm in alarms if alarm.label == "heartbeat"])

    def _report_first(self, topic: str, alarms: list[Alarm]) -> None:
        now = time.monotonic()
        if not alarms:
            if now - self._alarmed_at.setdefault(topic, now) >= _ONE_EVENT_S:
                self._new_keys(topic, [])
            return
        self._alarmed_at[topic] = now
        if self._new_keys(topic, ["raised"]):
            self._journal.say(alarms[0].text)
            if self._settings.desync_report:
                self._journal.say(desync_report(self._tracker.snapshot()[0]))
            if self._settings.dump_on_timeout:
                self._dumps.start(alarms[0].label, alarms[0].text, native=True)

    def _new_keys(self, topic: str, keys: list[str]) -> list[str]:
        """Those of the keys that have not been reported. No keys make the topic start afresh."""
        name = self._in_epoch(topic)
        reported = dict(self._journal.reported)
        known = reported.pop(name, [])
        fresh = [key for key in keys if key not in known]
        if fresh or (known and not keys):
            reported = {other: it for other, it in reported.items() if other.startswith(self._in_epoch(""))}
            self._journal.reported = reported | ({name: (known + fresh)[-_MAX_KEYS:]} if keys else {})
            self._journal.save()
        return fresh

    def _in_epoch(self, topic: str) -> str:
        return f"{self._tracker.epoch} {topic}"


def _has_moved_on(diagnosis: Diagnosis, stall_after_s: float) -> bool:
    """A suspicion also vanishes when its culprit can no longer be seen, but then its ranks still wait."""
    long_ago_ns = time.time_ns() - stall_after_s * 1e9
    is_seen = diagnosis.status == "healthy" or any(wait.working or wait.paused for wait in diagnosis.waits)
    return is_seen or all(wait.since_ns > long_ago_ns for wait in diagnosis.waits)
