"""Runs the user's ``--on-finding`` command, and never waits for it while the job runs."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import tempfile
import time
from collections import deque
from contextlib import suppress

from nbflight.diagnosis.findings import Finding
from nbflight.job.processes import describe_end
from nbflight.job.state import summary
from nbflight.monitor.tracker import JobTracker

LIMIT_S = 60.0
LAST_WAIT_S = 10.0  # Once the job has ended.
_MAX_RUNNING = 8
_MAX_QUEUED = 100


class OnFinding:
    """Its methods are called with the lock held."""

    def __init__(self, tracker: JobTracker) -> None:
        self._tracker = tracker
        self._command = tracker.folder.settings.on_finding
        self._queued: deque[bytes] = deque()
        self._running: dict[subprocess.Popen[bytes], float] = {}  # Each with its deadline.
        self._suspicions: dict[tuple[object, ...], Finding] = {}

    def announce(self, findings: list[Finding]) -> None:
        """A suspicion that is proven later is still one finding."""
        for finding in findings:
            key = self._tracker.epoch, finding.kind, finding.group, finding.op, finding.seq
            if self._suspicions.pop(key, None) is None:
                self._queue(finding, withdrawn=False)
            if finding.is_fault and not finding.proven:
                self._suspicions[key] = finding

    def withdraw(self) -> None:
        for (epoch, *_), finding in self._suspicions.items():
            if epoch == self._tracker.epoch:
                self._queue(finding, withdrawn=True)
        self._suspicions = {}

    def _queue(self, finding: Finding, withdrawn: bool) -> None:
        if self._command and len(self._queued) < _MAX_QUEUED:
            collector = self._tracker.collector
            job = summary(self._tracker.folder, collector.job.attempt, collector.world_size)
            line = json.dumps({**finding.to_dict(), "withdrawn": withdrawn, "job": job})
            self._queued.append(f"{line}\n".encode())
            self.poll()

    def poll(self) -> None:
        for process, deadline in list(self._running.items()):
            if process.poll() is not None or time.monotonic() > deadline:
                self._end(process)
        while self._queued and len(self._running) < _MAX_RUNNING:
            try:
                self._running[self._start(self._queued.popleft())] = time.monotonic() + LIMIT_S
            except OSError as error:
                self._tracker.journal.say_once(f"Warning: the --on-finding command did not start: {error}")

    def _start(self, line: bytes) -> subprocess.Popen[bytes]:
        with tempfile.TemporaryFile() as file:  # A pipe would block if the command did not read it.
            file.write(line)
            file.seek(0)
            directory = self._tracker.folder.directory
            return subprocess.Popen(
                self._command, shell=True, stdin=file, stdout=2, cwd=directory, start_new_session=True
            )

    def _end(self, process: subprocess.Popen[bytes]) -> None:
        del self._running[process]
        if process.returncode is None:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
        if process.returncode != 0:
            end = "took too long" if process.returncode is None else describe_end(process.returncode)
            self._tracker.journal.say_once(f"Warning: the --on-finding command failed: {end}.")

    def finish(self) -> None:
        """Let the last commands run for a while, and then end them."""
        deadline = time.monotonic() + LAST_WAIT_S
        while self._running and time.monotonic() < deadline:
            self._tracker.changed.wait(0.02)
            self.poll()
        self._queued.clear()
        for process in list(self._running):
            self._end(process)
