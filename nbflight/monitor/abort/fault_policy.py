"""Decides which findings stop a job, and how. docs/watchdog.md has the table."""

from __future__ import annotations

import time
from dataclasses import replace

from nbflight.diagnosis.findings import Finding, faults, finding_key
from nbflight.monitor.abort.sequence import AbortSequence, ranks_to_end
from nbflight.monitor.tracker import JobTracker
from nbflight.protocol.states import OpFlag, OpState

_WRONG_RESULTS = "The ranks disagree about an operation, so its results cannot be trusted"
_HOPELESS = "The job cannot go on"
_TRACEBACK_S = 2.0  # How long an exception gets to end its rank in the rank's own way.


class FaultPolicy:
    def __init__(self, tracker: JobTracker, abort: AbortSequence) -> None:
        self._tracker = tracker
        self._abort = abort
        self._folder = tracker.folder
        self._due_at: dict[str, float] = {}  # When each proven finding ends the job.

    def apply(self) -> None:
        """Called with the lock held, while no abort is under way."""
        folder = self._folder
        found = faults(self._tracker.diagnosis)
        unverified = [finding for finding in found if not self._tracker.is_verified(finding)]
        found = [finding for finding in found if self._tracker.is_verified(finding)]
        if folder.abort_after is not None:
            self._end_for_good([*found, *map(self._as_seen_here, unverified)], folder.abort_after)
        elif folder.settings.on_fault == "report":
            return
        elif folder.interactive or (folder.kind.is_unsupervised and folder.settings.on_timeout == "abort"):
            self._abort_on_mismatch(found)
        else:
            self._end_attempt([finding for finding in found if finding.proven])

    def _as_seen_here(self, finding: Finding) -> Finding:
        """Records from a limited link may be forged. They prove nothing. A verified rank's wait is real."""
        rows = self._tracker.collector.recent.open
        blocking = rows[rows["flags"] & OpFlag.DETACHED.value == 0][["rank", "issued_ns"]].tolist()
        verified = {*finding.waiting, *finding.culprits} - self._tracker.unverified
        since_ns = min((issued_ns for rank, issued_ns in blocking if rank in verified), default=0)
        return replace(finding, proven=False, since_ns=since_ns)

    def _end_for_good(self, found: list[Finding], abort_after: float) -> None:
        for finding in found:
            if finding.proven:
                self._abort.start("The fault is proven, and --on-hang is abort", findings=[finding])
            elif abort_after and finding.since_ns and time.time_ns() - finding.since_ns >= abort_after * 1e9:
                self._abort.start(
                    f"The hang has lasted {abort_after:g} s (--abort-after)", findings=[finding]
                )

    def _abort_on_mismatch(self, found: list[Finding]) -> None:
        """These ranks outlive an abort. A hang is left for the user to look at, since nothing goes on."""
        last = self._tracker.journal.abort
        aborted_ns = last["time_ns"] if last else 0
        if wrong := [each for each in found if each.kind == "mismatch" and each.since_ns > aborted_ns]:
            self._abort.start(_WRONG_RESULTS, findings=wrong)

    def _end_attempt(self, proven: list[Finding]) -> None:
        now = time.monotonic()
        current = {
            f"{self._tracker.collector.job.attempt} {finding_key(finding)}": finding
            for finding in proven
            if finding.kind == "mismatch" or self._blocks_a_rank(finding)
        }
        self._due_at = {
            key: self._due_at.get(key) or now + self._grace_s(finding) for key, finding in current.items()
        }
        due = [finding for key, finding in current.items() if self._due_at[key] <= now]
        if due and ranks_to_end(self._tracker):
            reason = _WRONG_RESULTS if due[0].kind == "mismatch" else _HOPELESS
            self._abort.start(reason, end=True, findings=due, may_restart=True)

    def _blocks_a_rank(self, finding: Finding) -> bool:
        """Ranks that are not blocked may be saving a checkpoint, even with an `irecv` left open."""
        rows = self._tracker.collector.recent.open
        blocking = rows[rows["flags"] & OpFlag.DETACHED.value == 0]
        waiting = set(blocking["rank"].tolist()).intersection(finding.waiting)
        return any(process.rank in waiting for process in ranks_to_end(self._tracker))

    def _grace_s(self, finding: Finding) -> float:
        """A rank that fails, and then its launcher, get time to end the job with their own report."""
        if finding.kind != "mismatch":
            return self._folder.settings.abort_wait
        rows = self._tracker.collector.recent.tail()
        failed = rows[rows["state"] == OpState.FAILED]
        has_raised = not set(finding.evidence).isdisjoint(failed[["rank", "id"]].tolist())
        return _TRACEBACK_S if has_raised else 0
