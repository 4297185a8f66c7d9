"""Detects what PyTorch's own watchdog would: timeouts, asynchronous errors and a silent watchdog."""

from __future__ import annotations

import time
from typing import Literal, NamedTuple

import numpy as np

from nbflight.monitor.tracker import JobTracker
from nbflight.protocol.abort import RankPhase
from nbflight.protocol.states import OpFlag, RankState
from nbflight.recording.backends import traits
from nbflight.recording.collector.rank_process import RankProcess
from nbflight.recording.labels import group_label, operation_label
from nbflight.recording.model import Table
from nbflight.text.phrases import duration, rank_list


class Alarm(NamedTuple):
    label: Literal["timeout", "error", "heartbeat"]
    text: str
    due: bool = True  # False while a timeout is only near: the dump is taken, and the policy waits.
    breaks_group: bool = False


class Alarms:
    def __init__(self, tracker: JobTracker) -> None:
        self._tracker = tracker
        self._folder = tracker.folder
        self._settings = tracker.folder.settings
        self._watchdogs: dict[int, tuple[int, float]] = {}  # Each rank's last stamp, and seconds since.

    def check(self, elapsed_s: float) -> list[Alarm]:
        """Called after each poll, with the lock held."""
        return [alarm for alarm in (self._timeout(), self._error(), self._heartbeat(elapsed_s)) if alarm]

    def _timeout(self) -> Alarm | None:
        collector = self._tracker.collector
        rows = collector.recent.open
        if not len(rows):
            return None
        groups = collector.groups.values
        numbers, which = np.unique(rows["group"], return_inverse=True)
        current = [groups[number] for number in numbers.tolist()]
        by_group = np.array([group.timeout_s * (group.epoch >= self._tracker.epoch) for group in current])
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
        row = rows[first]
        due = bool(left_s[first] <= 0)
        late = rows[near]
        ranks = late["rank"][(late["group"] == row["group"]) & (late["seq"] == row["seq"])].tolist()
        operation = operation_label(collector.tables["signature"].values[row["signature"]], int(row["seq"]))
        verb = "has passed" if due else "is about to pass"
        place = f"[{rank_list(ranks)}, {group_label(groups[row['group']])}]"
        return Alarm(
            "timeout", f"{place} {operation} {verb} its group's timeout of {timeouts[first]:g} s.", due
        )

    def _can_time_out(self, row: Table) -> bool:
        collector, flags = self._tracker.collector, OpFlag(int(row["flags"]))
        process = collector.by_rank[int(row["rank"])]
        on_host = traits(collector.groups.values[row["group"]].backend).on_host
        # On the host the clock starts at the wait, and an operation whose end cannot be seen may be over.
        unsure = OpFlag.DETACHED in flags and (on_host or OpFlag.END_IS_BOUND in flags)
        return not unsure and self._is_watched(process) and process.state is not RankState.STOPPED

    def _is_watched(self, process: RankProcess) -> bool:
        is_verified = process.rank not in self._tracker.unverified
        return is_verified and not (process.over or process.unreachable_ns or process.switched_off)

    def _error(self) -> Alarm | None:
        alarms = []
        for process in self._tracker.collector.by_rank.values():
            error = process.status["error"]
            if error and self._is_watched(process) and self._is_in_this_epoch(process):
                breaks_group = process.status["breaks_group"]
                alarms.append(Alarm("error", f"[rank {process.rank}] {error}", breaks_group=breaks_group))
        return max(alarms, key=lambda alarm: alarm.breaks_group, default=None)

    def _is_in_this_epoch(self, process: RankProcess) -> bool:
        """False for a rank that the last abort has not freed. Its error is from before that abort."""
        progress = process.status["abort"]
        if progress is None:
            return process.first_epoch == self._tracker.epoch
        return progress["epoch"] == self._tracker.epoch and progress["phase"] == RankPhase.FREED

    def _heartbeat(self, elapsed_s: float) -> Alarm | None:
        """Silence is counted in the monitor's own polls, so a paused machine raises no alarm."""
        if not self._settings.monitoring:
            return None
        step_s = min(elapsed_s, 2 * self._settings.poll_interval)
        stale = []
        for rank, process in self._tracker.collector.by_rank.items():
            stamp = process.watchdog_ns - process.offset_ns
            last, silent_s = self._watchdogs.get(rank, (0, 0.0))
            silent_s = silent_s + step_s if stamp == last and process.watchdog_ns else 0
            self._watchdogs[rank] = stamp, silent_s
            if silent_s > self._settings.heartbeat_timeout and self._is_watched(process):
                stale.append(process)
        if not stale:
            return None
        causes = {RankState.GIL: "the GIL is held", RankState.STOPPED: "the process is suspended"}
        cause = causes.get(stale[0].state, "the GIL is free, so the watchdog itself is stuck")
        ranks = rank_list(
            process.rank for process in stale if causes.get(process.state) == causes.get(stale[0].state)
        )
        silence = duration(self._settings.heartbeat_timeout * 1e9)
        return Alarm("heartbeat", f"[{ranks}] The watchdog has not run for {silence}: {cause}.")
