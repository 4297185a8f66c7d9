"""Follows the jobs of a command while it runs, and prints how each of them ends."""

from __future__ import annotations

import shlex
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from nbflight.cli.launch.command import ENDING_SIGNALS, Command, Signal
from nbflight.diagnosis.findings import Diagnosis
from nbflight.errors import FlightError
from nbflight.job import ended_jobs, registry
from nbflight.job.client import PATIENCE_S, Client
from nbflight.job.exit_status import stops_for_fault
from nbflight.job.folder import JobFolder
from nbflight.job.messages import JobState
from nbflight.job.settings import Settings
from nbflight.job.wrapper import Wrapper
from nbflight.protocol.abort import AbortStep
from nbflight.text.escaping import printable

_POLL_S = 0.2
_LAST_POLL_S = 0.05
_ANSWER_S = 5.0


class Jobs:
    def __init__(self, settings: Settings, abort_after: float | None, fail_on: str | None) -> None:
        if (mailbox := ended_jobs.subscribe()) is None:
            raise FlightError(f"cannot keep jobs in {registry.root()}; set NBFLIGHT_DIR")
        self._mailbox = mailbox
        self.wrapper = Wrapper(str(self._mailbox), str(Path.cwd()), abort_after)
        self._settings = settings
        self._fail_on = fail_on
        self._running: dict[str, JobFolder | None] = {}  # None if it had ended before it was first seen.
        self._interrupts = Counter[str]()
        self.has_failed = False

    def follow(self, command: Command, on_poll: Callable[[], None] = lambda: None) -> int:
        """Returns the command's exit status."""
        while (status := command.status) is None:
            caught = command.pause(_POLL_S)
            self._find_new()
            if caught:
                self._pass_on(caught, command)
            self._report_ended()
            ended_jobs.prune()  # Those of the user's other jobs come too.
            on_poll()
        return status

    def wait_for_verdicts(self, command: Command) -> None:
        """In a container, monitors end with this process. Jobs that other commands keep alive are left."""
        deadline = time.monotonic() + PATIENCE_S
        self._find_new()
        self._report_ended()
        while any(job and _is_ending(job) for job in self._running.values()):
            if command.pause(_LAST_POLL_S) or time.monotonic() > deadline:
                return
            self._report_ended()

    def _find_new(self) -> None:
        for job_id in self.wrapper.take_job_ids():
            self._running.setdefault(job_id, None)
            with suppress(FlightError):
                self._running[job_id] = JobFolder(self._mailbox.parent / job_id)

    def _pass_on(self, caught: Signal, command: Command) -> None:
        """A rank that is blocked in a collective ignores SIGINT, so a second Ctrl-C ends it."""
        has_ended_ranks = False
        for job in filter(None, self._running.values() if caught.number in ENDING_SIGNALS else ()):
            self._interrupts[job.id] += caught.number == signal.SIGINT
            insists = caught.number == signal.SIGINT and self._interrupts[job.id] > 1
            with suppress(FlightError):
                Client(job).seal(f"nbflight {job.kind.name} received {caught.number.name}.", end=insists)
                has_ended_ranks |= insists
        if not (caught.has_reached_child or has_ended_ranks):
            command.process.send_signal(caught.number)

    def _report_ended(self) -> None:
        for job_id, job in list(self._running.items()):
            # First, since its state comes before its monitor's end.
            is_running = job is not None and (job.running or job.has_monitor)
            if final := ended_jobs.take(job_id):
                self._report(final)
            if job and is_running and not final:
                job.ensure_monitor()
            else:
                del self._running[job_id]

    def _report(self, final: JobState) -> None:
        from nbflight.diagnosis.report import describe

        diagnosis = Diagnosis.from_dict(final["diagnosis"])
        outcome = final["outcome"]
        # Ranks exit with 0 after a mismatch in their last operation, and some do when they are told to end.
        self.has_failed |= (
            stops_for_fault(final, self._settings)
            or bool(final["abort"] and final["abort"]["ends"])
            or (self._fail_on == "fault" and diagnosis.status == "fault")
            or (self._fail_on == "warning" and bool(diagnosis.findings))
        )
        if outcome and outcome["recording"] and ended_jobs.is_first_to_report(final["job"]["id"]):
            title = printable(f"Job {final['job']['id']} ({final['job']['name']}): {outcome['text']}")
            print(
                f"\nnbflight: {title}\nnbflight: {describe(diagnosis, has_ended=True)}\n"
                f"nbflight: The job is recorded: nbflight analyze {shlex.quote(outcome['recording'])}",
                file=sys.stderr,
                flush=True,
            )


def _is_ending(job: JobFolder) -> bool:
    """A shell exits with the rank that it waits for, while one in its background is still being ended."""
    try:
        abort = Client(job, _ANSWER_S).status()["abort"] if job.members() else None
    except FlightError:
        return not job.running
    return bool(abort and abort["ends"] and abort["phase"] != AbortStep.DONE) or not job.members()
