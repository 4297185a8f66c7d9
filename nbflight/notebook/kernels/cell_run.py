"""One ``%%ranks`` cell, from sending its code to its success or its one error."""

from __future__ import annotations

import math
import time
from contextlib import closing, suppress
from typing import Any, NoReturn

from nbflight.errors import Aborted, FlightError
from nbflight.notebook.abort import sequence
from nbflight.notebook.abort.outcome import restart_advice
from nbflight.notebook.cells import Cell
from nbflight.notebook.interrupts import GRACE_S, HANG_ADVICE, INTERRUPTED, SURE_AFTER_S
from nbflight.notebook.kernels import prompts
from nbflight.notebook.kernels.kernel import Kernel
from nbflight.notebook.kernels.stopping import Stopping
from nbflight.notebook.kernels.supervisor import Supervisor
from nbflight.notebook.output.failures import RankError, concise
from nbflight.notebook.output.outcomes import Outcomes
from nbflight.notebook.output.printer import faults_in, waiting_ranks
from nbflight.protocol import requests
from nbflight.protocol.recovery import Counts
from nbflight.protocol.stop_file import StopFile
from nbflight.rank.stop.steps import left_mid_step, out_of_step, stopped_between_steps

_SETTLE_S = 2.0
_ERROR_HOLD_S = 1.0  # Ranks that fail within this time of each other share one traceback.
_OUT_OF_STEP = "The ranks are now out of step. Run `%flight abort` before their next collective."
_BETWEEN_STEPS = "Every rank stopped at the end of a training step, so training can go on."


class CellRun:
    def __init__(self, supervisor: Supervisor, ranks: list[int], cell: Cell, shell: Any) -> None:
        self._supervisor = supervisor
        self._job = supervisor.job
        self._cell = cell
        self._shell = shell
        self._kernels = [supervisor.job.kernels[rank] for rank in ranks]
        self._left_out = [
            each for each in supervisor.job.kernels.values() if each.free and each.rank not in ranks
        ]
        self._attended = bool(getattr(getattr(shell, "kernel", None), "_allow_stdin", True))
        self._failed_at = math.inf

    def start(self, code: str) -> None:
        if self._supervisor.interrupts:
            raise concise(KeyboardInterrupt("the cell was not run"))
        with closing(StopFile(self._job.folder.path)) as stop_file:
            stop_file.clear()
        self._send(code)

    def wait(self) -> None:
        """It may be called in a later cell than ``start``, on another instance."""
        supervisor = self._supervisor
        with closing(Stopping(supervisor, self._kernels)) as self._stopping:
            self._outcomes = Outcomes(self._kernels)
            supervisor.hang_advice = HANG_ADVICE if self._attended else ""
            supervisor.after_findings = self._show_causes
            while self._busy and not supervisor.abort:
                supervisor.tick()
                self._update()
        supervisor.hang_advice = ""
        supervisor.after_findings = lambda: None
        try:
            self._end()
        except BaseException:
            self._job.failed_ranks = self._outcomes.failed_ranks
            raise
        self._pass_on_help()

    def _pass_on_help(self) -> None:
        """``x?`` answers in the reply, and not in the output."""
        for payload in self._outcomes.first_payloads():
            if payload.get("source") == "page":
                self._shell.payload_manager.write_payload(payload)

    @property
    def _busy(self) -> list[Kernel]:
        return [kernel for kernel in self._kernels if kernel.busy]

    def _send(self, code: str) -> None:
        cell = self._cell
        self._job.printer.note_cell(cell)
        lines = cell.source.split("\n")
        magic_line = next((at for at, line in enumerate(lines, 1) if line.lstrip().startswith("%%ranks")), 1)
        about = requests.CellInfo(
            number=cell.number, id=cell.id, source=cell.source, first_line=magic_line + 1
        )
        for kernel in self._kernels:
            kernel.execute(code, about, self._attended)
        for kernel in self._left_out:
            request = kernel.call(requests.SIT_OUT, requests.CellId(number=cell.number, id=cell.id))
            request.what = f"cell {cell.number}"

    def _update(self) -> None:
        if self._outcomes.unshown and self._busy:
            self._failed_at = min(self._failed_at, time.monotonic())
            if time.monotonic() - self._failed_at > _ERROR_HOLD_S:
                self._supervisor.refresh()  # The errors may be an abort's doing.
                self._show_errors()
        self._stopping.update()
        asking = next((kernel for kernel in self._busy if kernel.request.prompt), None)
        if asking and not self._stopping.is_pending and not self._supervisor.abort:
            prompts.relay(self._supervisor, asking)
        if not self._attended and not self._supervisor.abort:
            self._fail_on_proven_fault()

    def _show_causes(self) -> None:
        """A traceback comes under the verdict on it, unless it only follows from a death."""
        if all(kernel.returncode is None for kernel in self._kernels):
            self._show_errors()

    def _show_errors(self) -> None:
        """Show the tracebacks of ranks that have failed while others go on."""
        if (
            self._busy
            and not self._supervisor.abort
            and (lines := self._outcomes.take_tracebacks(early=True))
        ):
            self._supervisor.transcript.say("\n".join(lines))
        self._failed_at = math.inf

    def _fail_on_proven_fault(self) -> None:
        """Nobody can press Abort under nbconvert, and waiting cannot fix a proven fault."""
        status = self._supervisor.status
        waiting = set(waiting_ranks(status, SURE_AFTER_S)) & {kernel.rank for kernel in self._busy}
        for finding in faults_in(status):
            if finding.proven and waiting.intersection(finding.waiting):
                self._show_errors()
                raise RankError(
                    f"{finding.summary} The ranks are left as they are; `%flight abort` frees them."
                )

    def _end(self) -> None:
        supervisor = self._supervisor
        outcomes = self._outcomes
        supervisor.tick(0)
        for rank, traceback in outcomes.survived():
            supervisor.transcript.write(rank, "stderr", "\n".join(traceback) + "\n")
        supervisor.refresh()
        supervisor.until(
            lambda: supervisor.abort or not (self._sitting_out() or self._has_stale_suspicion()), _SETTLE_S
        )
        was_interrupted = self._stopping.has_begun
        counts: list[Counts] = []
        with suppress(FlightError):  # An abort or a death came first, and is reported instead.
            counts = self._counts() if (outcomes.failed or was_interrupted) and not supervisor.abort else []
        is_out_of_step = bool(counts) and out_of_step(counts)
        if is_out_of_step and was_interrupted:
            sequence.begin(supervisor, f"{INTERRUPTED}, which left the ranks out of step")
        if supervisor.abort:
            raise Aborted("\n".join(sequence.report(supervisor, sequence.finish(supervisor))))
        notes = [_OUT_OF_STEP] if is_out_of_step else self._settle(counts)
        if outcomes.failed:
            self._fail(notes)
        if notes:
            supervisor.transcript.say("\n".join(notes))
        if self._stopping.is_pending and not any(each["has_stopped"] for each in counts):
            raise concise(KeyboardInterrupt("the cell had run to its end"))

    def _settle(self, counts: list[Counts]) -> list[str]:
        """See that training can go on in the next cell. Returns what the user must know."""
        own = [counts[kernel.rank] for kernel in self._kernels] if counts else []
        if left_mid_step(own, self._outcomes.raised_alike and not self._stopping.has_begun):
            return sequence.report(self._supervisor, sequence.rebuild(self._supervisor))
        return [_BETWEEN_STEPS] if own and stopped_between_steps(own) else []

    def _sitting_out(self) -> bool:
        return any(kernel.busy for kernel in self._left_out)

    def _has_stale_suspicion(self) -> bool:
        """True if the cell has ended well, but the monitor has yet to withdraw a suspected hang."""
        all_went_on = len(self._kernels) == len(self._job.kernels) and not self._outcomes.failed
        return all_went_on and self._job.printer.suspects

    def _counts(self) -> list[Counts]:
        """How far each rank has come, or [] if some cannot be asked."""
        supervisor = self._supervisor
        job = self._job
        if job.lost or not all(kernel.free for kernel in job.kernels.values()):
            return []
        deadline = min(self._stopping.signalled_at + GRACE_S, time.monotonic() + SURE_AFTER_S)
        while True:
            counts = supervisor.call_all(requests.COUNTS, None)
            if not any(count["open"] for count in counts) or time.monotonic() > deadline:
                break
            supervisor.tick()  # A GPU may still be working through what was queued.
        if any(count["broken"] for count in counts):  # The monitor is about to rebuild after a timeout.
            supervisor.until(lambda: supervisor.abort, SURE_AFTER_S)
        return counts

    def _fail(self, notes: list[str]) -> NoReturn:
        outcomes = self._outcomes
        dead = [kernel.rank for kernel in self._kernels if kernel.returncode is not None]
        advice = [restart_advice(dead, self._job.everyone)] if dead else []
        advice += [
            f"`{name}` is defined in the notebook, not on the ranks. `%flight push {name}` copies it to them."
            for name in sorted(outcomes.undefined_names() & self._shell.user_ns.keys())
        ]
        error = KeyboardInterrupt() if outcomes.only_interrupted else RankError(outcomes.summary())
        lines = outcomes.take_tracebacks(early=False) or [f"\x1b[31mRankError\x1b[0m: {error}"]
        raise concise(error, lines + advice + notes)
