"""What the stop button does to a running cell.

Ranks that are training are asked to stop after the same step. Others are interrupted at once, and those
that then stay blocked are aborted.
"""

from __future__ import annotations

import math
import time

from nbflight.notebook.abort import sequence
from nbflight.notebook.interrupts import GRACE_S, INTERRUPTED, SURE_AFTER_S
from nbflight.notebook.kernels.kernel import Kernel
from nbflight.notebook.kernels.supervisor import Supervisor
from nbflight.notebook.output.printer import faults_in, waiting_ranks
from nbflight.protocol.stop_file import DECIDING, NO_ORDER, ORDERED, StopFile, StopOrder, TrainingProgress
from nbflight.text.phrases import ranks_do, sentence

_IDLE_AFTER_S = 3.0  # Ranks that have not trained for this long, nor for twice their usual gap, have stopped.
_SPARE_PASSES = 64  # For accumulating gradients. With no step in that many, the loop takes none.


def order_for(ranks: list[TrainingProgress], number: int) -> StopOrder:
    """The first counts that no rank has reached. Ranks that never communicate stop as soon as each can."""
    steps = max(each.steps for each in ranks)
    passes = max(each.passes for each in ranks)
    is_coupled = any(each.is_coupled for each in ranks)
    if any(each.has_optimizer for each in ranks):
        passes += _SPARE_PASSES + (2 * passes // steps if steps else 0)
    else:
        passes = passes + 1 if is_coupled or passes < 2 else 0
    return StopOrder(ORDERED, number, steps + 1 if is_coupled else 0, passes)


class Stopping:
    def __init__(self, supervisor: Supervisor, kernels: list[Kernel]) -> None:
        self._supervisor = supervisor
        self._kernels = kernels
        self._stop_file = StopFile(supervisor.job.folder.path)
        self._interrupts = 0
        self._number = 0  # Of the latest request to stop.
        self._order: StopOrder | None = None  # Until every rank has obeyed it.
        self._ordered_at = -math.inf
        self.signalled_at = math.inf
        self._unsignalled: list[Kernel] = []
        self._has_warned = False

    def close(self) -> None:
        self._stop_file.close()

    @property
    def has_begun(self) -> bool:
        return self._interrupts > 0

    @property
    def is_pending(self) -> bool:
        """True if the button was pressed, and some rank may not have been interrupted yet."""
        return self._order is not None or bool(self._unsignalled)

    def update(self) -> None:
        is_new = self._supervisor.interrupts > self._interrupts
        self._interrupts = self._supervisor.interrupts
        insists = is_new and self._has_warned  # A double click is one request.
        if self.signalled_at < math.inf:
            self._signal_started_kernels()
            self._abort_if_blocked(insists)
        elif self._order is not None:
            self._wait_for_step(self._order, insists)
        elif is_new and time.monotonic() - self._ordered_at > GRACE_S:
            self._begin()

    def _begin(self) -> None:
        self._number += 1
        self._stop_file.give(StopOrder(DECIDING, self._number))
        progress = self._progress()
        if self._is_training(progress):
            self._order = order_for(progress, self._number)
            self._stop_file.give(self._order)
            self._ordered_at = time.monotonic()
        else:
            self._signal(self._kernels)

    def _wait_for_step(self, order: StopOrder, insists: bool) -> None:
        progress = self._progress()
        pairs = zip(self._kernels, progress, strict=True)
        training = [kernel for kernel, each in pairs if each.obeyed != order.number]
        if not training:
            self._order = None
            self._has_warned = False
        elif insists or not self._is_training(progress):
            self._signal(training)
        elif not self._has_warned and time.monotonic() - self._ordered_at > GRACE_S:
            self._has_warned = True
            self._supervisor.transcript.say(
                "Stopping at the end of this step. Interrupt again to stop at once."
            )

    def _progress(self) -> list[TrainingProgress]:
        return [self._stop_file.progress(kernel.rank) for kernel in self._kernels]

    def _is_training(self, ranks: list[TrainingProgress]) -> bool:
        patience_s = max(_IDLE_AFTER_S, *(2 * each.longest_gap_s for each in ranks))
        is_active = any(each.active_at and time.monotonic() - each.active_at < patience_s for each in ranks)
        is_asking = any(kernel.request.prompt for kernel in self._kernels)
        is_hung = any(each.waiting for each in faults_in(self._supervisor.status))
        return is_active and not (is_asking or is_hung)

    def _signal(self, kernels: list[Kernel]) -> None:
        self._order = None
        self.signalled_at = time.monotonic()
        self._has_warned = self._supervisor.shows_verdicts = False
        self._unsignalled = [kernel for kernel in kernels if kernel.busy]
        # No rank begins another pass before it has its signal.
        self._stop_file.give(StopOrder(DECIDING, self._number))
        self._signal_started_kernels()

    def _signal_started_kernels(self) -> None:
        """A kernel ignores an interrupt until it has begun the cell, so it is signalled only then."""
        for kernel in [kernel for kernel in self._unsignalled if kernel.request.begun or not kernel.busy]:
            self._unsignalled.remove(kernel)
            kernel.request.prompt = None
            kernel.interrupt()
        if not self._unsignalled and self._stop_file.order().state == DECIDING:
            self._stop_file.give(StopOrder(NO_ORDER, self._number))

    def _abort_if_blocked(self, insists: bool) -> None:
        supervisor = self._supervisor
        busy = [kernel.rank for kernel in self._kernels if kernel.busy]
        if time.monotonic() - self.signalled_at < GRACE_S or not busy:
            return
        if insists or waiting_ranks(supervisor.status, SURE_AFTER_S):
            sequence.begin(supervisor, INTERRUPTED)
        elif not self._has_warned:
            self._has_warned = supervisor.shows_verdicts = True
            supervisor.transcript.say(
                sentence(f"{ranks_do(busy, 'has', 'have')} not stopped yet. Interrupt again to abort")
            )
