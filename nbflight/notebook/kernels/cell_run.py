"""One ``%%ranks`` cell, from sending its code to its success or its one error."""

from __future__ import annotations

import math
import time
from contextlib import closing, suppress
from typing import Any, NoReturn

from nbflight.errors import Aborted, FlightError
from nbflight.notebook.cells import Cell
from nbflight.notebook.interrupts import GRACE_S, INTERRUPTED, SURE_AFTER_S, WAY_OUT
from nbflight.notebook.kernels import prompts, recovery
from nbflight.notebook.kernels.kernel import Kernel
from nbflight.notebook.kernels.stopping import Stopping
from nbflight.notebook.kernels.supervisor import Supervisor
from nbflight.notebook.output.failures import RankError, concise
from nbflight.notebook.output.outcomes import Outcomes
from nbflight.notebook.output.printer import faults_in, waiting_ranks
from nbflight.rank.stop.steps import left_mid_step, out_of_step, stopped_between_steps

_SETTLE_S = 2.0
_ERROR_HOLD_S = 1.0  # Ranks that fail within this time of each other share one traceback.
_OUT_OF_STEP = "The ranks are now out of step. Run `%flight abort` before their next collective."
_BETWEEN_STEPS = "Every rank stopped at the end of a training step, so training can go on."


class CellRun:
    def __init__(self, watch: Supervisor, ranks: list[int], cell: Cell, shell: Any) -> None:
        self._watch, self._job, self._cell, self._shell = watch, watch.job, cell, shell
        self._kernels = [watch.job.kernels[rank] for rank in ranks]
        self._left_out = [each for each in watch.job.kernels.values() if each.free and each.rank not in ranks]
        self._attended = bool(getattr(getattr(shell, "kernel", None), "_allow_stdin", True))
        self._failed_at = math.inf

    def run(self, code: str) -> None:
        watch = self._watch
        if watch.interrupts:
            raise concise(KeyboardInterrupt("the cell was not run"))
        with closing(Stopping(watch, self._kernels)) as self._stopping:
            self._send(code)
            self._outcomes = Outcomes(self._kernels)
            watch.way_out, watch.before_news = WAY_OUT * self._attended, self._show_causes
            while self._busy and not watch.abort:
                watch.tick()
                self._attend()
        watch.way_out, watch.before_news = "", lambda: None
        self._end()

    @property
    def _busy(self) -> list[Kernel]:
        return [kernel for kernel in self._kernels if kernel.busy]

    def _send(self, code: str) -> None:
        cell, lines = self._cell, self._cell.source.split("\n")
        magic_line = next((at for at, line in enumerate(lines, 1) if line.lstrip().startswith("%%ranks")), 1)
        about = {"number": cell.number, "id": cell.id, "source": cell.source, "first_line": magic_line + 1}
        for kernel in self._kernels:
            kernel.execute(code, about, self._attended)
        for kernel in self._left_out:
            kernel.call("sit_out", number=cell.number, cell_id=cell.id).what = f"cell {cell.number}"

    def _attend(self) -> None:
        if self._outcomes.unshown and self._busy:
            self._failed_at = min(self._failed_at, time.monotonic())
            if time.monotonic() - self._failed_at > _ERROR_HOLD_S:
                self._watch.look()  # The errors may be an abort's doing.
                self._show_errors()
        self._stopping.attend()
        asking = next((kernel for kernel in self._busy if kernel.request.prompt), None)
        if asking and not self._stopping.is_pending and not self._watch.abort:
            prompts.relay(self._watch, asking)
        if not self._attended and not self._watch.abort:
            self._fail_if_hopeless()

    def _show_causes(self) -> None:
        """A traceback comes before the verdict on it, unless it only follows from a death."""
        if all(kernel.returncode is None for kernel in self._kernels):
            self._show_errors()

    def _show_errors(self) -> None:
        """Those of ranks that have stopped while others go on."""
        if self._busy and not self._watch.abort and (lines := self._outcomes.take_tracebacks(early=True)):
            self._watch.transcript.say("\n".join(lines))
        self._failed_at = math.inf

    def _fail_if_hopeless(self) -> None:
        """Nobody can press Abort under nbconvert, and waiting cannot mend a proven fault."""
        status = self._watch.status
        waiting = set(waiting_ranks(status, SURE_AFTER_S)) & {kernel.rank for kernel in self._busy}
        for finding in faults_in(status):
            if finding.proven and waiting.intersection(finding.waiting):
                self._show_errors()
                raise RankError(
                    f"{finding.summary} The ranks are left as they are; `%flight abort` frees them."
                )

    def _end(self) -> None:
        watch, outcomes = self._watch, self._outcomes
        watch.tick(0)
        for rank, traceback in outcomes.survived():
            watch.transcript.write(rank, "stderr", "\n".join(traceback) + "\n")
        watch.look()
        watch.until(lambda: watch.abort or not (self._sitting_out() or self._unjudged()), _SETTLE_S)
        was_interrupted, counts = self._stopping.has_begun, []
        with suppress(FlightError):  # An abort or a death has come between, and is the news.
            counts = self._counts() if (outcomes.failed or was_interrupted) and not watch.abort else []
        tangled = bool(counts) and out_of_step(counts)
        if tangled and was_interrupted:
            recovery.abort(watch, f"{INTERRUPTED}, which left the ranks out of step")
        if watch.abort:
            raise Aborted("\n".join(recovery.conclude(watch)))
        notes = [_OUT_OF_STEP] if tangled else self._settle(counts)
        if outcomes.failed:
            self._fail(notes)
        if notes:
            watch.transcript.say("\n".join(notes))
        if self._stopping.is_pending and not any(each["has_stopped"] for each in counts):
            raise concise(KeyboardInterrupt("the cell had run to its end"))

    def _settle(self, counts: list[dict[str, Any]]) -> list[str]:
        """See that training can go on in the next cell. Returns what the user must know."""
        own = [counts[kernel.rank] for kernel in self._kernels] if counts else []
        if left_mid_step(own, self._outcomes.raised_alike and not self._stopping.has_begun):
            return recovery.settle(self._watch)
        return [_BETWEEN_STEPS] if own and stopped_between_steps(own) else []

    def _sitting_out(self) -> bool:
        return any(kernel.busy for kernel in self._left_out)

    def _unjudged(self) -> bool:
        """A suspicion belongs withdrawn in the cell that raised it."""
        all_went_on = len(self._kernels) == len(self._job.kernels) and not self._outcomes.failed
        return all_went_on and self._job.bulletin.suspects

    def _counts(self) -> list[dict[str, Any]]:
        """How far each rank has come, or [] if some cannot be asked."""
        watch, job = self._watch, self._job
        if job.lost or not all(kernel.free for kernel in job.kernels.values()):
            return []
        deadline = min(self._stopping.signalled_at + GRACE_S, time.monotonic() + SURE_AFTER_S)
        while True:
            counts = recovery.on_all(watch, "counts")
            if not any(count["open"] for count in counts) or time.monotonic() > deadline:
                break
            watch.tick()  # A GPU may still be working through what was queued.
        if any(count["broken"] for count in counts):  # The monitor is about to rebuild after a timeout.
            watch.until(lambda: watch.abort, SURE_AFTER_S)
        return counts

    def _fail(self, notes: list[str]) -> NoReturn:
        outcomes = self._outcomes
        dead = [kernel.rank for kernel in self._kernels if kernel.returncode is not None]
        advice = [recovery.offer(self._watch, dead)] if dead else []
        advice += [
            f"`{name}` is defined in the notebook, not on the ranks. `%flight push {name}` copies it to them."
            for name in sorted(outcomes.undefined_names() & self._shell.user_ns.keys())
        ]
        error = KeyboardInterrupt() if outcomes.only_interrupted else RankError(outcomes.summary())
        lines = outcomes.take_tracebacks(early=False) or [f"\x1b[31mRankError\x1b[0m: {error}"]
        raise concise(error, lines + advice + notes)
