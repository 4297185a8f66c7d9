"""Decides whether a timeout, an asynchronous error or a silent watchdog aborts or ends the job."""

from __future__ import annotations

from nbflight.monitor.abort.sequence import AbortSequence
from nbflight.monitor.alarms import Alarm
from nbflight.monitor.tracker import JobTracker


def apply_alarm_policy(alarms: list[Alarm], tracker: JobTracker, abort: AbortSequence) -> None:
    folder = tracker.folder
    policy = folder.settings.on_timeout
    # A script can be freed only ahead of PyTorch, whose own timeout raises or ends the process.
    acts_early = folder.kind.is_unsupervised and policy == "abort"
    due = [alarm for alarm in alarms if alarm.due or acts_early]
    if not due:
        return
    labels = {alarm.label for alarm in due}
    # `--on-hang abort` takes over from PyTorch, so it must end what PyTorch would have ended.
    if folder.abort_after == 0 or (folder.abort_after and labels != {"timeout"}):
        policy = "end"
    rebuilds = folder.kind.owner_recovers and any(alarm.breaks_group for alarm in due)
    # An abort does not fix a rank that is stuck for good, and must not be repeated for ever.
    last = tracker.journal.abort
    is_futile = bool(last and last["stuck"]) and labels == {"heartbeat"}
    if policy == "end" or ((policy == "abort" or rebuilds) and not is_futile):
        abort.start(due[0].text, end=policy == "end")
