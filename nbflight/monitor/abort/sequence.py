"""The abort sequence: dump, hold, cut, and name who is still stuck. Or dump, and end every rank."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import asdict
from typing import Any

from nbflight.diagnosis.findings import Finding, faults
from nbflight.monitor.dumps import Dumper
from nbflight.monitor.tracker import JobTracker
from nbflight.protocol.states import RankState
from nbflight.recording.collector.rank_process import RankProcess
from nbflight.recording.labels import place_with_source
from nbflight.recording.model import Mark
from nbflight.recording.user_code import user_frame
from nbflight.text.phrases import sentence, shorten

_BRIEFLY_S = 1.0
_WAKING_S = 2.0
_MAX_REASON = 2000
_LIMITED = "its host does not have this host's key, so run `nbflight abort` there too"
_PHASES = ("holding", "held", "cut", "freed")


class AbortSequence:
    def __init__(self, watch: JobTracker, dumps: Dumper) -> None:
        self._watch, self._dumps, self._journal = watch, dumps, watch.journal
        self._settings = watch.folder.settings
        if (state := self._journal.abort) and state["phase"] != "done":
            self._launch(state)  # The monitor before this one died in it, and ranks are still holding.

    @property
    def running(self) -> bool:
        return bool(self._journal.abort and self._journal.abort["phase"] != "done")

    def start(
        self, reason: str, end: bool = False, findings: Sequence[Finding] = (), may_restart: bool = False
    ) -> dict[str, Any]:
        """Returns the abort's state, which changes as it goes on. One that is under way is joined.

        ``findings`` are the faults that caused it, if no user or alarm did. ``may_restart`` ends only the
        present attempt: ranks that are leaving by themselves are spared, and the launcher may start new ones.
        """
        with self._watch.changed:
            state, journal = self._journal.abort, self._journal
            is_over = state and state["ends"] and journal.last_word and not state["error"]
            if state is None or not (self.running or is_over):
                state = journal.abort = {
                    "epoch": self._watch.epoch + 1,
                    "phase": "dump",
                    "reason": reason,
                    "time_ns": time.time_ns(),
                    "ends": end or not self._watch.folder.kind.survives_abort,
                    "may_restart": may_restart,
                    "findings": list(map(asdict, findings)),
                    "dump": None,
                    "dump_problem": "The dump is still being written.",  # Why there is no dump.
                    "stuck": [],
                    "error": "",  # What kept the abort itself from finishing.
                }
                self._launch(state)
            elif state["may_restart"] and not may_restart:  # The user wants no further attempt.
                state["may_restart"] = journal.may_restart = False
                self._watch.wish(end=state["phase"] != "dump")
            return state

    def _launch(self, state: dict[str, Any]) -> None:
        self._watch.wishes.hurry = True
        threading.Thread(target=self._run, args=(state,), daemon=True).start()

    def _run(self, state: dict[str, Any]) -> None:
        watch = self._watch
        try:
            if state["phase"] == "dump":
                self._dump(state)
            with watch.changed:
                (self._end if state["ends"] else self._free)(state)
        except Exception as error:
            with watch.changed:
                state["error"] = f"the monitor met {error!r} in the step {state['phase']!r}"
                self._journal.say(f"The abort failed: {state['error']}.")
        with watch.changed:
            state["phase"], watch.wishes.hurry = "done", False
            self._journal.save()
            watch.changed.notify_all()
            watch.judge.diagnose_now()

    def _is_outdated(self, state: dict[str, Any]) -> bool:
        """True if the launcher has restarted the ranks since, and this abort is not for the new ones."""
        return bool(state["may_restart"]) and self._journal.abort is not state

    def _dump(self, state: dict[str, Any]) -> None:
        watch = self._watch
        self._dumps.catch_up()
        with watch.changed:
            if self._is_outdated(state):
                return
            watch.judge.diagnose_now()
            summaries = [finding.summary for finding in faults(watch.diagnosis)[:2]]
            state["reason"] = shorten(" ".join([sentence(state["reason"]), *summaries]), _MAX_REASON)
            written = self._dumps.start("abort", f"Aborted: {state['reason']}")
            state["time_ns"] = time.time_ns()
            if state["ends"]:
                # A notebook outlives its ranks, and can start them again.
                self._journal.last_word = state["reason"] * (not watch.folder.kind.owner_recovers)
                self._journal.may_restart = state["may_restart"]
                self._journal.say(f"Ending the job. {state['reason']}")

        def note(future: Future[str]) -> None:
            error = future.exception()
            state["dump"] = None if error else future.result()
            state["dump_problem"] = sentence(str(error)) if error else ""

        # The dump is a copy, so a slow disk need not keep the ranks waiting beyond the deadline.
        written.add_done_callback(note)
        if wait([written], self._settings.dump_deadline).done:
            note(written)
        if state["ends"]:
            self._dumps.settle()

    def _end(self, state: dict[str, Any]) -> None:
        watch = self._watch
        if self._is_outdated(state):
            return
        state["phase"] = "cut"
        self._journal.save()
        if state["may_restart"]:
            ending = ranks_to_end(watch)
            ranks = {source.rank for source in ending}
            watch.wish(end_rings=[key for key, it in watch.collector.sources.items() if it.rank in ranks])
        else:
            ending = watch.sources()
            watch.wish(end=True)
        watch.changed.wait_for(
            lambda: self._is_outdated(state) or all(it.ended_ns or _why_out_of_reach(it) for it in ending),
            self._settings.abort_wait + 3 * _BRIEFLY_S,
        )
        watch.wish(end=bool(self._journal.last_word) and not self._journal.may_restart)
        left = [source for source in ending if not source.ended_ns]
        why = "SIGKILL has not ended it"
        state["stuck"] = [{"rank": source.rank, "why": _why_out_of_reach(source) or why} for source in left]
        for source in left:
            if source.is_limited:
                self._journal.say(f"[rank {source.rank}] was not ended: {_LIMITED}.")

    def _free(self, state: dict[str, Any]) -> None:
        watch, epoch = self._watch, state["epoch"]
        watch.mark(Mark(state["time_ns"], "abort", state["reason"], epoch))
        watch.judge.forget()
        if state["phase"] != "cut":
            self._order(state, "hold")
            self._wait(lambda source: self._patience_to_hold(source, epoch))
        self._order(state, "cut")
        self._wait(lambda source: self._patience_to_free(source, epoch))
        state["stuck"] = self._stuck(epoch)
        self._journal.echo(f"Aborted: {state['reason']}")
        for stuck in state["stuck"]:
            self._journal.echo(f"[rank {stuck['rank']}] was not freed: {stuck['why']}.")

    def _order(self, state: dict[str, Any], phase: str) -> None:
        state["phase"] = phase
        self._journal.save()
        self._watch.wish(
            orders={"abort": {name: state[name] for name in ("epoch", "phase", "reason", "time_ns")}}
        )

    def _wait(self, patience: Callable[[RankProcess], float]) -> None:
        """Wait for each rank as long as its present state deserves. Polls and requests go on meanwhile."""
        began = time.monotonic()
        while time.monotonic() - began < max(
            (patience(source) for source in self._watch.sources() if not source.is_limited), default=0
        ):
            self._watch.changed.wait(0.1)

    def _patience_to_hold(self, source: RankProcess, epoch: int) -> float:
        phase = _phase(source, epoch)
        if phase in _PHASES[1:] or source.over or source.state is RankState.UNREACHABLE:
            return 0
        if phase == "holding":  # It is rescuing weights, which takes the GIL now and then.
            return self._patience_while_alive(source)
        is_being_woken = source.state in (RankState.GIL, RankState.STOPPED)
        return min(_WAKING_S, self._settings.abort_wait) if is_being_woken else self._settings.abort_wait

    def _patience_to_free(self, source: RankProcess, epoch: int) -> float:
        if _phase(source, epoch) == "freed" or source.over:
            return 0
        if _phase(source, epoch) and source.status["abort"].get("moving"):
            return self._patience_while_alive(source)
        hopeless = source.state in (RankState.STOPPED, RankState.UNREACHABLE)
        return min(_BRIEFLY_S, self._settings.abort_wait) if hopeless else self._settings.abort_wait

    def _patience_while_alive(self, source: RankProcess) -> float:
        lives = time.time_ns() - source.heartbeat_ns < self._settings.abort_wait * 1e9
        return self._settings.rescue_wait if lives else 0

    def _stuck(self, epoch: int) -> list[dict[str, Any]]:
        in_notebook = self._watch.folder.kind.owner_recovers
        return [
            {"rank": source.rank, "why": _why_stuck(source, epoch)}
            for source in self._watch.sources()
            if (
                source.state is RankState.DEAD or in_notebook
                if source.over
                else _phase(source, epoch) != "freed"
            )
        ]


def ranks_to_end(watch: JobTracker) -> list[RankProcess]:
    """The ranks whose programs still run. One that has raised or finished keeps its own exit status."""
    return [it for it in watch.sources() if not it.over and it.own_state is not RankState.RAISED]


def freed_epoch(source: RankProcess | None) -> int:
    """That of the last abort, if the rank has come free of it, and else 0."""
    reported = (source.status.get("abort") if source else None) or {}
    return int(reported["epoch"]) if reported.get("phase") == "freed" else 0


def _why_out_of_reach(source: RankProcess) -> str:
    return _LIMITED if source.is_limited else "its host cannot be reached" if source.unreachable_ns else ""


def _phase(source: RankProcess, epoch: int) -> str:
    reported = source.status.get("abort") or {}
    return str(reported["phase"]) if reported.get("epoch", 0) >= epoch else ""


def _why_stuck(source: RankProcess, epoch: int) -> str:
    rank = source.to_rank()
    frame = user_frame(rank.stack)
    where = f" at {place_with_source(frame)}" if frame else ""
    if source.over:
        return (
            f"its process has ended ({rank.detail})" if source.health.returncode else "its process has ended"
        )
    if why := _why_out_of_reach(source):
        return why
    by_state = {
        RankState.GIL: f"it holds the GIL{where}",
        RankState.STOPPED: "its process is suspended",
    }
    by_phase = {
        "holding": "it did not finish rescuing its state",
        "held": "aborting its groups did not return, as when a kernel on its GPU never ends",
        "cut": f"its groups were aborted, but it is still blocked{where}",
    }
    return by_state.get(rank.state) or by_phase.get(_phase(source, epoch), "its watchdog does not answer")
