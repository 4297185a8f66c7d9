"""The monitor of a job: its poll, and its answers to clients. On many hosts it runs beside rank 0."""

from __future__ import annotations

import copy
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from nbflight.diagnosis.report import describe, desync_report
from nbflight.errors import FlightError
from nbflight.job import processes
from nbflight.job.client import PATIENCE_S
from nbflight.monitor.abort.fault_policy import FaultPolicy
from nbflight.monitor.abort.sequence import AbortSequence, freed_epoch
from nbflight.monitor.dumps import Dumper
from nbflight.monitor.duties import Duties
from nbflight.monitor.journal import Journal
from nbflight.monitor.local.host import Host
from nbflight.monitor.tracker import JobTracker
from nbflight.protocol.states import RankState
from nbflight.recording.collector.rank_process import GONE
from nbflight.recording.model import Mark
from nbflight.view.feed import Feed

CALLS = ("status", "dump", "abort", "view", "desync", "mark", "rank_ended", "seal", "finish")
_LAST_WORDS_S = 3.0


class Head:
    def __init__(self, host: Host, journal: Journal, changed: threading.Condition) -> None:
        self.watch = JobTracker(host, journal, changed)
        self._folder, self._journal, self._changed = host.folder, journal, changed
        self.dumps = Dumper(self.watch)
        self.watch.on_attempt_end = self._close_attempt
        self.watch.refresh()
        self._abort = AbortSequence(self.watch, self.dumps)
        self._policy = FaultPolicy(self.watch, self._abort)
        self._duties = Duties(self.watch, self.dumps, self._abort, self._policy)
        self._feed = Feed(self.watch.snapshot, live=True)

    @property
    def hurry(self) -> bool:
        return self.watch.wishes.hurry

    def poll(self, elapsed_s: float) -> None:
        self.watch.take({self.watch.here: self.watch.host.read()})
        self.watch.pass_time(elapsed_s)
        self._duties.attend(elapsed_s)

    @property
    def settled(self) -> bool:
        """Nothing more will come from any host."""
        quiet = all(source.over or source.unreachable_ns for source in self.watch.sources())
        return quiet and not self._abort.running

    @property
    def crashed(self) -> bool:
        return self.unsaved or any(source.state is RankState.DEAD for source in self.watch.sources())

    def answer(self, call: str, arguments: dict[str, Any]) -> Any:
        if call not in CALLS:
            raise FlightError(f"the monitor has no call {call!r}")
        return getattr(self, call)(**arguments)

    def status(self, fresh: bool = False) -> dict[str, Any]:
        watch, folder, not_before = self.watch, self._folder, 0.0
        if fresh:  # Every rank of a script asks as it exits, and those that ask together share a diagnosis.
            self.dumps.catch_up()
            not_before = time.monotonic()
        with self._changed:
            watch.refresh()
            is_new = not self._abort.running and watch.judge.update(eager=True, not_before=not_before)
            if is_new and not self._journal.last_word:
                self._duties.tell_faults()
                self._policy.apply()
            diagnosis, collector = watch.diagnosis, watch.collector
            job = {
                "id": folder.id,
                "name": folder.name,
                "kind": folder.kind.name,
                "attempt": collector.job.attempt,
            }
            told = {
                name: copy.deepcopy(getattr(self._journal, name)) for name in ("dumps", "messages", "abort")
            }
            ranks = self._ranks()
        job |= {"world_size": len(ranks)}
        return told | {
            "job": job,
            "ranks": ranks,
            "diagnosis": diagnosis.to_dict(),
            "verdict": describe(diagnosis),
        }

    def _ranks(self) -> list[dict[str, Any]]:
        collector, now_ns = self.watch.collector, time.time_ns()
        waits = {rank: wait for wait in reversed(self.watch.diagnosis.waits) for rank in wait.ranks}
        return [
            {
                name: getattr(rank, name)
                for name in ("rank", "detail", "pid", "host", "device", "ended", "cell", "lost")
            }
            | {
                "state": rank.state.value,
                "waiting_in": f"{wait.op} #{wait.seq}" if (wait := waits.get(rank.rank)) else None,
                "waiting_s": (now_ns - wait.since_ns) / 1e9 if wait else None,
                "heartbeat_age_s": max(now_ns - rank.heartbeat_ns, 0) / 1e9 if rank.heartbeat_ns else None,
                "freed_epoch": freed_epoch(collector.by_rank.get(rank.rank)),
                "operations": int(collector.window.next_id[rank.rank]),
            }
            for rank in collector.ranks()
        ]

    def dump(self, path: str | None = None) -> str:
        self.dumps.catch_up()
        written = self.dumps.start(
            "dump", "The user asked for it.", Path(path) if path else None, native=True
        )
        return written.result(PATIENCE_S)

    def abort(self, reason: str) -> dict[str, Any]:
        with self._changed:
            state = self._abort.start(str(reason))
            self._changed.wait_for(lambda: state["phase"] == "done")
            return dict(state)

    def view(self, query: dict[str, Any]) -> dict[str, Any]:
        return self._feed.answer(query)

    def desync(self) -> str:
        self.dumps.catch_up()
        return desync_report(self.watch.snapshot()[0])

    def mark(self, kind: str, text: str, number: int) -> None:
        with self._changed:
            self.watch.mark(Mark(time.time_ns(), str(kind), str(text), int(number)))

    def rank_ended(self, rank: int, returncode: int) -> None:
        with self._changed:
            self.watch.refresh(suspects={rank})
            source = self.watch.collector.by_rank.get(rank)
            if source and source.ended_ns:  # Otherwise the rank has been restarted since.
                detail = processes.describe_end(returncode)
                health = replace(source.health, condition=GONE, returncode=returncode, detail=detail)
                self.watch.collector.set_health(source, health, time.time_ns())

    def seal(self, reason: str, end: bool) -> None:
        """The job is about to be ended from outside. Its recording is how it stands now, not the teardown."""
        with self._changed:
            self.watch.refresh()
            self._journal.may_restart = False
            if not self._journal.last_word:
                self._journal.last_word = reason
                self.dumps.start("end", reason)
        self.dumps.settle()
        with self._changed:
            self.watch.wish(end=end or self.watch.wishes.end)

    def finish(self) -> str:
        """This host's ranks have ended. Returns the path of a run's recording, once it is written."""
        with self._changed:
            self.watch.refresh()
            self._changed.wait_for(lambda: not self._abort.running)
            self._changed.wait_for(lambda: self.settled, _LAST_WORDS_S)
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
        return str(last[-1]["path"]) if last and last[-1]["attempt"] == self._journal.attempt else ""

    @property
    def unsaved(self) -> bool:
        return self._folder.kind.always_dumps and bool(self.watch.collector.by_rank) and not self._recording

    def _close_attempt(self) -> None:
        journal = self._journal
        if self.watch.collector.by_rank and not journal.last_word and journal.closed != journal.attempt:
            journal.closed = journal.attempt
            self.watch.judge.diagnose_now()
            self._duties.tell_faults()
            if self._folder.kind.always_dumps:
                self.dumps.start("end", "Its ranks have ended.")
