"""What the monitor does unasked: dumps on faults, timeouts, errors and pipe writes, and then the policy."""

from __future__ import annotations

import time
from typing import NamedTuple

import numpy as np

from nbflight.diagnosis.findings import Diagnosis, faults, finding_key
from nbflight.diagnosis.report import describe, desync_report
from nbflight.monitor.abort.fault_policy import FaultPolicy
from nbflight.monitor.abort.sequence import AbortSequence
from nbflight.monitor.dumps import Dumper
from nbflight.monitor.tracker import JobTracker
from nbflight.protocol.states import OpFlag, RankState
from nbflight.recording.backends import traits
from nbflight.recording.collector.rank_process import RankProcess
from nbflight.recording.labels import group_label, operation_label
from nbflight.recording.model import Table
from nbflight.text.phrases import duration, rank_list

_ONE_EVENT_S = 2.0  # A timeout and the errors that follow it this closely share a dump.


class Alarm(NamedTuple):
    label: str  # "timeout", "error" or "heartbeat"
    text: str
    due: bool = True  # False while a timeout is only near: the dump is taken, and the policy waits.
    breaks_group: bool = False


class Duties:
    def __init__(self, watch: JobTracker, dumps: Dumper, abort: AbortSequence, policy: FaultPolicy) -> None:
        self._watch, self._dumps, self._abort = watch, dumps, abort
        self._fault_policy = policy
        self._folder, self._journal, self._settings = watch.folder, watch.journal, watch.folder.settings
        self._watchdogs: dict[int, tuple[int, float]] = {}  # Each rank's last stamp, and seconds since.
        self._alarmed_at: dict[str, float] = {}

    def attend(self, elapsed_s: float) -> None:
        """Called after each poll, with the lock held."""
        watch = self._watch
        if watch.piped:
            reason, watch.piped = f"The pipe of {rank_list(watch.piped)} was written to.", set()
            self._dumps.start("pipe", reason, native=True)
        if self._abort.running or self._journal.last_word:
            return
        if watch.judge.update():
            self.tell_faults()
        alarms = [alarm for alarm in (self._timeout(), self._error(), self._heartbeat(elapsed_s)) if alarm]
        self._raise(alarms)
        self._dump_lost_hosts()
        if not self._abort.running:
            self._fault_policy.apply()

    def _dump_lost_hosts(self) -> None:
        """A host that is preempted takes its rings along, so the monitor's copy is the only one."""
        lost = [source for source in self._watch.sources() if source.unreachable_ns and not source.over]
        lost = [source for source in lost if not source.is_limited]  # Those hosts write their own dumps.
        if self._is_news("unreachable", sorted({str(source.about.get("host")) for source in lost})):
            ranks = rank_list(source.rank for source in lost)
            self._dumps.start("unreachable", f"The host of {ranks} cannot be reached.")

    def _is_news(self, topic: str, keys: list[str]) -> bool:
        """Each key is news once, until a time when its topic has none."""
        told, prefix = self._journal.told, f"{topic} "
        named = [f"{prefix}{self._watch.epoch} {key}" for key in keys]
        fresh = [name for name in named if name not in told]
        now_told = (told + fresh)[-1000:] if keys else [name for name in told if not name.startswith(prefix)]
        if now_told != told:
            self._journal.told = now_told
            self._journal.save()
        return bool(fresh)

    def tell_faults(self) -> None:
        diagnosis = self._watch.diagnosis
        found = faults(diagnosis)
        stood = any(name.startswith(f"fault {self._watch.epoch} ") for name in self._journal.told)
        if self._is_news("fault", [finding_key(finding) for finding in found]):
            self._journal.echo(describe(Diagnosis("fault", diagnosis.world_size, found)))
            self._dumps.start("fault", found[0].summary)
        elif stood and not found and _has_moved_on(diagnosis, self._settings.stall_after):
            self._journal.echo("The job has moved on, so that suspicion is withdrawn.")
        slow = [finding for finding in diagnosis.findings if finding.kind == "straggler"]
        if slow and self._is_news("straggler", [str(finding.culprits) for finding in slow]):
            self._journal.echo(slow[0].summary)

    def _raise(self, alarms: list[Alarm]) -> None:
        for topic in ("operation", "heartbeat"):
            raised = [alarm for alarm in alarms if (alarm.label == "heartbeat") == (topic == "heartbeat")]
            if raised:
                self._alarmed_at[topic] = time.monotonic()
            elif time.monotonic() - self._alarmed_at.setdefault(topic, time.monotonic()) < _ONE_EVENT_S:
                continue
            if self._is_news(topic, ["dump"] * bool(raised)):
                self._report(raised[0])
        # A script can be freed only ahead of PyTorch, whose own timeout raises or ends the process.
        ahead = self._folder.kind.is_unsupervised and self._settings.on_timeout == "abort"
        if due := [alarm for alarm in alarms if alarm.due or ahead]:
            self._apply_policy(due)

    def _report(self, alarm: Alarm) -> None:
        self._journal.say(alarm.text)
        self._watch.judge.diagnose_now()
        if self._settings.desync_report:
            self._journal.say(desync_report(self._watch.snapshot()[0]))
        if self._settings.dump_on_timeout:
            self._dumps.start(alarm.label, alarm.text, native=True)

    def _apply_policy(self, alarms: list[Alarm]) -> None:
        policy, abort_after = self._settings.on_timeout, self._folder.abort_after
        labels = {alarm.label for alarm in alarms}
        # `--on-hang abort` takes over from PyTorch, so it must end what PyTorch would have ended.
        if abort_after == 0 or (abort_after and labels != {"timeout"}):
            policy = "end"
        rebuilds = self._folder.kind.owner_recovers and any(alarm.breaks_group for alarm in alarms)
        # An abort does not mend a rank that is stuck for good, and must not be repeated for ever.
        stuck = {entry["rank"] for entry in (self._journal.abort or {}).get("stuck", ())}
        if policy == "end" or ((policy == "abort" or rebuilds) and not (stuck and labels == {"heartbeat"})):
            self._abort.start(alarms[0].text, end=policy == "end")

    def _timeout(self) -> Alarm | None:
        collector, rows = self._watch.collector, self._watch.collector.window.open
        if not len(rows):
            return None
        groups = collector.groups.values
        numbers, which = np.unique(rows["group"], return_inverse=True)
        current = [groups[number] for number in numbers.tolist()]
        by_group = np.array([group.timeout_s * (group.epoch >= self._watch.epoch) for group in current])
        timeouts = by_group[which]
        left_s = timeouts - (time.time_ns() - rows["issued_ns"]) / 1e9
        # Outside a notebook PyTorch ends the job at the timeout, so the dump must come before it.
        lead_s = np.minimum(timeouts / 4, self._settings.dump_deadline + 0.5) * self._folder.has_terminal
        near = [
            at for at in np.flatnonzero((timeouts > 0) & (left_s <= lead_s)) if self._can_time_out(rows[at])
        ]
        if not near:
            return None
        first = min(near, key=lambda at: left_s[at])
        row, due = rows[first], bool(left_s[first] <= 0)
        late = rows[near]
        ranks = late["rank"][(late["group"] == row["group"]) & (late["seq"] == row["seq"])].tolist()
        operation = operation_label(collector.tables["signature"].values[row["signature"]], int(row["seq"]))
        verb = "has passed" if due else "is about to pass"
        place = f"[{rank_list(ranks)}, {group_label(groups[row['group']])}]"
        return Alarm(
            "timeout", f"{place} {operation} {verb} its group's timeout of {timeouts[first]:g} s.", due
        )

    def _can_time_out(self, row: Table) -> bool:
        collector, flags = self._watch.collector, OpFlag(int(row["flags"]))
        source = collector.by_rank[int(row["rank"])]
        on_host = traits(collector.groups.values[row["group"]].backend).on_host
        # On the host the clock starts at the wait, and an operation whose end cannot be seen may be over.
        unsure = OpFlag.DETACHED in flags and (on_host or OpFlag.END_IS_BOUND in flags)
        return not unsure and self._is_watched(source) and source.state is not RankState.STOPPED

    def _is_watched(self, source: RankProcess) -> bool:
        is_verified = source.rank not in self._watch.unverified
        return is_verified and not (source.over or source.unreachable_ns or source.switched_off)

    def _error(self) -> Alarm | None:
        epoch, alarms = self._watch.epoch, []
        for source in self._watch.collector.by_rank.values():
            error = source.status.get("error")
            # A rank that an abort has not freed still tells of the epoch before it.
            reported = source.status.get("abort") or {"epoch": source.first_epoch, "phase": "freed"}
            if (
                error
                and self._is_watched(source)
                and (reported["epoch"], reported["phase"]) == (epoch, "freed")
            ):
                breaks_group = bool(source.status.get("breaks_group"))
                alarms.append(Alarm("error", f"[rank {source.rank}] {error}", breaks_group=breaks_group))
        return max(alarms, key=lambda alarm: alarm.breaks_group, default=None)

    def _heartbeat(self, elapsed_s: float) -> Alarm | None:
        """Silence is counted in the monitor's own polls, so a paused machine raises no alarm."""
        if not self._settings.monitoring:
            return None
        step_s, stale = min(elapsed_s, 2 * self._settings.poll_interval), []
        for rank, source in self._watch.collector.by_rank.items():
            stamp = source.watchdog_ns - source.offset_ns
            last, silent_s = self._watchdogs.get(rank, (0, 0.0))
            silent_s = silent_s + step_s if stamp == last and source.watchdog_ns else 0
            self._watchdogs[rank] = stamp, silent_s
            if silent_s > self._settings.heartbeat_timeout and self._is_watched(source):
                stale.append(source)
        if not stale:
            return None
        causes = {RankState.GIL: "the GIL is held", RankState.STOPPED: "the process is suspended"}
        cause = causes.get(stale[0].state, "the GIL is free, so the watchdog itself is stuck")
        ranks = rank_list(
            source.rank for source in stale if causes.get(source.state) == causes.get(stale[0].state)
        )
        silence = duration(self._settings.heartbeat_timeout * 1e9)
        return Alarm("heartbeat", f"[{ranks}] The watchdog has not run for {silence}: {cause}.")


def _has_moved_on(diagnosis: Diagnosis, stall_after_s: float) -> bool:
    """A suspicion also vanishes when its culprit can no longer be seen, but then its ranks still wait."""
    long_ago_ns = time.time_ns() - stall_after_s * 1e9
    return diagnosis.status == "healthy" or all(wait.since_ns > long_ago_ns for wait in diagnosis.waits)
