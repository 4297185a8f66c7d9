"""What the stop button does to a running cell.

Ranks that are training are asked to stop after the same step. Others are interrupted at once, and those
that then stay blocked are aborted.
"""

from __future__ import annotations

import math
import time

from nbflight.notebook.interrupts import GRACE_S, INTERRUPTED, SURE_AFTER_S
from nbflight.notebook.kernels import recovery
from nbflight.notebook.kernels.kernel import Kernel
from nbflight.notebook.kernels.supervisor import Supervisor
from nbflight.notebook.output.printer import faults_in, waiting_ranks
from nbflight.protocol.stop_file import DECIDING, NO_ORDER, ORDERED, StopFile, StopOrder, TrainingProgress
from nbflight.text.phrases import ranks_do, sentence

_IDLE_AFTER_S = 3.0  # Ranks that have not trained for this long, nor for twice their usual gap, have stopped.
_SPARE_PASSES = 64  # For accumulating gradients. With no step in that many, the loop takes none.


def order_for(ranks: list[TrainingProgress], number: int) -> StopOrder:
    """The first counts that no rank has reached. Ranks that never communicate stop as soon as each can."""
    steps, passes = max(each.steps for each in ranks), max(each.passes for each in ranks)
    is_coupled = any(each.is_coupled for each in ranks)
    if any(each.has_optimizer for each in ranks):
        passes += _SPARE_PASSES + (2 * passes // steps if steps else 0)
    else:
        passes = passes + 1 if is_coupled or passes < 2 else 0
    return StopOrder(ORDERED, number, steps + 1 if is_coupled else 0, passes)


class Stopping:
    def __init__(self, watch: Supervisor, kernels: list[Kernel]) -> None:
        self._watch = watch
        self._kernels = kernels
        self._board = StopFile(watch.job.folder.path)
        self._board.clear()
        self._interrupts = 0
        self._number = 0  # Of the latest request to stop.
        self._order: StopOrder | None = None  # Until every rank has obeyed it.
        self._ordered_at = -math.inf
        self.signalled_at = math.inf
        self._unsignalled: list[Kernel] = []
        self._has_warned = False

    def close(self) -> None:
        self._board.close()

    @property
    def has_begun(self) -> bool:
        return self._interrupts > 0

    @property
    def is_pending(self) -> bool:
        """True if the button was pressed, and some rank may not have been interrupted yet."""
        return self._order is not None or bool(self._unsignalled)

    def attend(self) -> None:
        is_new = self._watch.interrupts > self._interrupts
        self._interrupts = self._watch.interrupts
        insists = is_new and self._has_warned  # A double click is one request.
        if self.signalled_at < math.inf:
            self._signal_those_that_listen()
            self._abort_if_blocked(insists)
        elif self._order is not None:
            self._wait_for_step(self._order, insists)
        elif is_new and time.monotonic() - self._ordered_at > GRACE_S:
            self._begin()

    def _begin(self) -> None:
        self._number += 1
        self._board.give(StopOrder(DECIDING, self._number))
        progress = self._progress()
        if self._is_training(progress):
            self._order = order_for(progress, self._number)
            self._board.give(self._order)
            self._ordered_at = time.monotonic()
        else:
            self._signal(self._kernels)

    def _wait_for_step(self, order: StopOrder, insists: bool) -> None:
        progress = self._progress()
        pairs = zip(self._kernels, progress, strict=True)
        training = [kernel for kernel, each in pairs if each.obeyed != order.number]
        if not training:
            self._order, self._has_warned = None, False
        elif insists or not self._is_training(progress):
            self._signal(training)
        elif not self._has_warned and time.monotonic() - self._ordered_at > GRACE_S:
            self._has_warned = True
            self._watch.transcript.say("Stopping at the end of this step. Interrupt again to stop at once.")

    def _progress(self) -> list[TrainingProgress]:
        return [self._board.progress(kernel.rank) for kernel in self._kernels]

    def _is_training(self, ranks: list[TrainingProgress]) -> bool:
        patience_s = max(_IDLE_AFTER_S, *(2 * each.longest_gap_s for each in ranks))
        is_active = any(each.active_at and time.monotonic() - each.active_at < patience_s for each in ranks)
        is_asking = any(kernel.request.prompt for kernel in self._kernels)
        is_hung = "diagnosis" in self._watch.status and any(
            each.waiting for each in faults_in(self._watch.status)
        )
        return is_active and not (is_asking or is_hung)

    def _signal(self, kernels: list[Kernel]) -> None:
        self._order = None
        self.signalled_at = time.monotonic()
        self._has_warned = self._watch.verdicts = False
        self._unsignalled = [kernel for kernel in kernels if kernel.busy]
        # No rank begins another pass before it has its signal.
        self._board.give(StopOrder(DECIDING, self._number))
        self._signal_those_that_listen()

    def _signal_those_that_listen(self) -> None:
        """Before it has begun the cell, a kernel would not hear it."""
        for kernel in [kernel for kernel in self._unsignalled if kernel.request.begun or not kernel.busy]:
            self._unsignalled.remove(kernel)
            kernel.request.prompt = None
            kernel.interrupt()
        if not self._unsignalled and self._board.order().state == DECIDING:
            self._board.give(StopOrder(NO_ORDER, self._number))

    def _abort_if_blocked(self, insists: bool) -> None:
        watch, busy = self._watch, [kernel.rank for kernel in self._kernels if kernel.busy]
        if time.monotonic() - self.signalled_at < GRACE_S or not busy:
            return
        if insists or waiting_ranks(watch.status, SURE_AFTER_S):
            recovery.abort(watch, INTERRUPTED)
        elif not self._has_warned:
            self._has_warned = watch.verdicts = True
            watch.transcript.say(
                sentence(f"{ranks_do(busy, 'has', 'have')} not stopped yet. Interrupt again to abort")
            )
