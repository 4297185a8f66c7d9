"""Follows the phases of training in the main thread: forward passes, backward passes and optimizer steps."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from itertools import takewhile
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel

from nbflight.rank import stacks
from nbflight.rank.abort.census import Census
from nbflight.rank.abort.counters import Counters
from nbflight.rank.abort.reach import variables_of
from nbflight.rank.cuda.stream_marks import StreamMarks
from nbflight.rank.import_hooks import AfterImport
from nbflight.rank.patches import Patches
from nbflight.rank.pytorch.private import c10d, fsdp, models
from nbflight.rank.pytorch.recovery.reach import TensorReach
from nbflight.rank.pytorch.recovery.step_start import Slot, StepStart, statistics_of
from nbflight.rank.session import Session
from nbflight.rank.stop.line_trap import LineTrap

# More than this, with no optimizer step, is a loop that takes none. It must not all be rewound.
_MAX_PASSES_IN_STEP = 1024
_MAX_FORWARDS_IN_PASS = 8

c10d.untraced(LineTrap.on_call)
c10d.untraced(LineTrap.on_event)


class Training:
    def __init__(self, session: Session, before_forward: Callable[[Any, Any], None]) -> None:
        """``before_forward`` gets a DDP model twice, or the state and the module of FSDP's outermost one."""
        self._session = session
        self._before_forward = before_forward
        self.marks = StreamMarks(session, c10d.current_stream)
        self.census = Census(self.marks, self._list_storages)
        self.start: StepStart | None = None  # Of the step that is under way, or comes next.
        self.passes = 0  # Backward passes in this process.
        self.shared_passes = 0  # Those in which it issued an operation.
        self.events_in_cell = [0, 0, 0]  # Forward passes, backward passes and steps.
        self.counters = Counters()
        self.optimizers: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # With `passes` when it was made.
        self._roots: WeakSet[Any] = WeakSet()  # DDP models and FSDP states that have run in this cell.
        self._statistics: WeakKeyDictionary[Any, list[list[Slot]]] = WeakKeyDictionary()
        self._is_in_backward = False
        self._patches = Patches()
        self._import_hook: AfterImport | None = None
        self._is_on = session.folder.kind.survives_abort
        if self._is_on:
            self._patches.wrap(torch.optim.Optimizer, "__init__", self._wrap_optimizer)
            self._patches.wrap(torch.autograd, c10d.RUN_BACKWARD, self._wrap_backward)
            self._patches.wrap(DistributedDataParallel, models.DDP_FORWARD, self._wrap_ddp)
            self._import_hook = AfterImport(fsdp.PACKAGE, lambda: session.guarded(self._follow_fsdp))

    def close(self) -> None:
        self._is_on = False
        self._patches.undo()
        if self._import_hook is not None:
            self._import_hook.cancel()

    def _follow_fsdp(self) -> None:
        for owner in fsdp.root_forward_owners():
            self._patches.wrap(owner, fsdp.ROOT_FORWARD, self._wrap_fsdp)

    def begin_cell(self) -> None:
        self.events_in_cell = [0, 0, 0]
        self.counters.begin_cell(self._session.namespace)
        self._statistics.clear()
        self._roots.clear()
        self.start = StepStart(self._session)
        self.census.begin_cell()

    @property
    def is_mid_pass(self) -> bool:
        """True if a model was left inside a forward or backward pass, and cannot be used as it is."""
        return any(
            models.is_mid_backward(root)
            if isinstance(root, DistributedDataParallel)
            else fsdp.is_mid_pass(root)
            for root in list(self._roots)
        )

    def _list_storages(self) -> set[StorageWeakRef]:
        if self._session.gpu is None:
            return set()
        tensors = TensorReach(variables_of(self._session), quick=True).tensors()
        return {StorageWeakRef(models.storage_of(each)) for each, _ in tensors}

    def _note_event(self) -> None:
        self.census.note_event()
        self._session.arrays.census.note_event()

    def _notify(self, note: Callable[..., None], *arguments: Any) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        if self._is_on and is_main and self._session.recorder.on and not self._is_captured():
            self._session.guarded(note, *arguments)

    def _is_captured(self) -> bool:
        """True while the program is only being traced, or captured in a CUDA graph."""
        gpu = self._session.gpu
        return models.is_faked() or (gpu is not None and gpu.is_capturing(c10d.current_stream(gpu.index)))

    def _wrap_optimizer(self, original: Any) -> Any:
        def init(optimizer: Any, *arguments: Any, **options: Any) -> None:
            original(optimizer, *arguments, **options)
            if not torch.compiler.is_compiling():
                self._notify(self._note_optimizer, optimizer)

        return c10d.untraced(init)

    def _wrap_backward(self, original: Any) -> Any:
        def run_backward(*arguments: Any, **options: Any) -> Any:
            if self._is_in_backward or not options.get("accumulate_grad"):
                return original(*arguments, **options)
            notify(self._note_backward)
            self._is_in_backward = True  # A checkpoint's pass runs inside this one.
            operations = ring.head
            try:
                return original(*arguments, **options)
            finally:
                self.shared_passes += ring.head != operations or not self._session.recorder.on
                self._is_in_backward = False

        notify = c10d.untraced(self._notify)
        ring = self._session.recorder.ring
        return c10d.untraced(run_backward, callees_too=False)

    def _wrap_ddp(self, original: Any) -> Any:
        def pre_forward(model: Any, /, *arguments: Any, **options: Any) -> Any:
            if not torch.compiler.is_compiling():
                self._before_forward(model, model)
                self._notify(self._note_forward, model, model)
            return original(model, *arguments, **options)

        return c10d.untraced(pre_forward)

    def _wrap_fsdp(self, original: Any) -> Any:
        def root_pre_forward(state: Any, module: Any, *arguments: Any, **options: Any) -> Any:
            if not torch.compiler.is_compiling() and fsdp.begins_pass(state):
                self._before_forward(state, module)
                self._notify(self._note_forward, state, module)
            return original(state, module, *arguments, **options)

        return c10d.untraced(root_pre_forward)

    def _note_optimizer(self, optimizer: Any) -> None:
        """Building a model draws random numbers, which are no part of its first step."""
        self.optimizers[optimizer] = self.passes
        self._note_event()
        if self.start is None or not self.start.has_begun:
            self.start = StepStart(self._session)

    def _note_forward(self, root: Any, model: Any) -> None:
        self._roots.add(root)
        if not torch.is_grad_enabled() or self._is_in_backward:
            return
        if self._session.stopper is not None:
            self._session.stopper.note_forward(bool(self.optimizers))
        self.events_in_cell[0] += 1
        start = self._step_under_way(is_forward=True)
        start.forwards += 1
        if model not in self._statistics:
            self._statistics[model] = statistics_of(model)
        start.keep_statistics(model, self._statistics[model], self.marks.now)

    def _note_backward(self) -> None:
        if self._session.stopper is not None:
            self._session.stopper.note_backward(_program_frames(), bool(self.optimizers))
        self.passes += 1
        self.events_in_cell[1] += 1
        self._step_under_way(is_forward=False).passes += 1

    def _step_under_way(self, is_forward: bool) -> StepStart:
        start = self.start
        if (
            start is None
            or (not start.has_begun and start.was_seeded_since)
            or start.passes >= (_MAX_PASSES_IN_STEP if self.optimizers else 1)
            or (is_forward and start.forwards >= _MAX_FORWARDS_IN_PASS * (start.passes + 1))
        ):
            start = self.start = StepStart(self._session)
        if start.counters is None:
            start.counters = self.counters.at_step(self._session.namespace)
        self._note_event()
        return start

    def note_step(self, optimizer: Any) -> None:
        self._notify(self._note_step, optimizer)

    def _note_step(self, optimizer: Any) -> None:
        self.optimizers.setdefault(optimizer, 0)
        self.events_in_cell[2] += 1
        self.start = StepStart(self._session)
        self._note_event()
        if self._session.stopper is not None:
            self._session.stopper.note_step(_program_frames())


def _program_frames() -> list[FrameType]:
    """From the cell inwards, up to an optimizer's step or a pipeline's schedule, which must not be left."""
    frames = stacks.within_cell(sys._getframe())
    return list(takewhile(lambda frame: not models.runs_step(frame.f_code), frames))
