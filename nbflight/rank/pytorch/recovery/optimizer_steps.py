"""Follows optimizer steps, so that those which were only queued behind a hang can be undone.

The rescued copy undoes what a step did on the GPU. But its bookkeeping on the CPU, such as Adam's
count of steps and the learning rate that a scheduler set after it, was done when it was queued.
"""

from __future__ import annotations

import inspect
import math
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from types import CodeType, FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from nbflight.protocol.replicas import StepInputs
from nbflight.rank import stacks
from nbflight.rank.cuda import driver
from nbflight.rank.pytorch.private import c10d, models
from nbflight.rank.pytorch.recovery import schedulers
from nbflight.rank.pytorch.recovery.step_start import StepStart
from nbflight.rank.pytorch.recovery.training import Training
from nbflight.rank.session import Session

_LBFGS = inspect.getfile(torch.optim.LBFGS)


class Step(NamedTuple):
    """It keeps no model alive, since the program may need the memory at once."""

    optimizer: ref[Any]
    parameter_ids: list[int]  # Of those that had a gradient.
    states_before: int
    gpu: driver.Gpu
    done: driver.Event
    schedulers: schedulers.Saved
    start: StepStart | None
    earlier_inputs: StepInputs  # Those of the step before.


@dataclass
class _History:
    """The steps that one optimizer has taken."""

    taken: int = 0
    passes: int = 0  # Backward passes in this process, at its last step.
    shared_passes: int = -1  # Those of them that communicated.
    inputs: StepInputs = field(default_factory=list)  # Of its last step.
    steps_alone: bool = False
    ended_at: float = -math.inf  # When its last step was seen to end, on the CPU or the GPU.


class _Begun(NamedTuple):
    optimizer_id: int = 0
    states: int = 0
    operations: int = 0
    inputs: tuple[float, ...] = ()


class OptimizerSteps:
    def __init__(self, session: Session, training: Training, between_steps: Callable[[], None]) -> None:
        """``between_steps`` is called after a step, every few seconds."""
        self._between_steps = between_steps
        self._called_at = 0.0
        self._session = session
        self._training = training
        self._histories: WeakKeyDictionary[Any, _History] = WeakKeyDictionary()
        self.queued: deque[Step] = deque()
        self.frozen = False  # From the rescue on, what is queued stays queued: the abort makes it all run.
        self._begun = _Begun()
        self._hooks = [
            register_optimizer_step_pre_hook(self._pre),
            register_optimizer_step_post_hook(self._post),
        ]
        self._patches = schedulers.follow()

    def close(self) -> None:
        self._patches.undo()
        for hook in self._hooks:
            hook.remove()

    def is_stepping(self, frame: FrameType | None) -> bool:
        """True if ``frame`` is inside an optimizer's step, which can be neither kept nor undone half way.

        The step's closure does not count. Lightning runs the whole forward and backward pass there.
        """
        inner: set[CodeType | None] = set()
        for caller in stacks.outwards(frame):
            if caller.f_code is models.OPTIMIZER_STEP:
                given = (*caller.f_locals.get("args", ()), *caller.f_locals.get("kwargs", {}).values())
                return inner.isdisjoint(map(_code_of, given))
            inner.add(caller.f_code)
        return False

    def is_between_closures(self) -> bool:
        """True inside a step of L-BFGS, which changes the parameters between the calls of its closure."""
        frames = stacks.outwards(stacks.main_frame())
        return any(frame.f_code.co_filename == _LBFGS for frame in frames)

    def oldest_first(self, optimizers: list[Any]) -> list[Any]:
        places = {id(each): at for at, each in enumerate(self._training.optimizers)}
        return sorted(optimizers, key=lambda each: places.get(id(each), -1))

    def taken(self, optimizer: Any) -> int:
        return self._history(optimizer).taken

    def set_taken(self, optimizer: Any, count: int) -> None:
        self._history(optimizer).taken = count

    def count(self, optimizer: Any) -> int:
        """Its steps by its own count if it keeps one, which also covers compiled steps and checkpoints."""
        counts = [
            state["step"] for state in optimizer.state.values() if type(state) is dict and "step" in state
        ]
        return max(map(int, counts), default=self.taken(optimizer))

    def steps_alone(self, optimizer: Any) -> bool:
        """True if it has ever applied gradients that were computed without communicating, as in local SGD."""
        return self._history(optimizer).steps_alone

    def inputs(self, optimizer: Any) -> StepInputs:
        """What a step would start from: the backward passes, the changes to the gradients, and the rates."""
        with c10d.no_torch_function():
            gradients = (each.grad for group in optimizer.param_groups for each in group["params"])
            first = next((each for each in gradients if each is not None), None)
        if first is None:
            return []
        versions = [models.version_of(each) for each in (first, *models.plain_parts(first))]
        rates = [rate for group in optimizer.param_groups if type(rate := group.get("lr")) is float]
        return [self._training.passes - self._history(optimizer).passes, *versions, *rates]

    def last_inputs(self, optimizer: Any) -> StepInputs:
        """The inputs of its last step, or [] if that step communicated, so that no rank can repeat it."""
        return self._history(optimizer).inputs

    def forget_passes(self) -> None:
        """Count the backward passes so far for no later step, since their gradients were dropped."""
        for history in self._histories.values():
            history.passes = self._training.passes

    def _history(self, optimizer: Any) -> _History:
        if optimizer not in self._histories:
            self._histories[optimizer] = _History(passes=self._training.optimizers.get(optimizer, 0))
        return self._histories[optimizer]

    def _pre(self, optimizer: Any, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._session.guarded(self._begin, optimizer)

    def _post(self, optimizer: Any, *_: Any) -> None:
        # Compiled steps keep their counts on the GPU. One step may also pass here twice, through super().
        if not torch.compiler.is_compiling() and self._begun.optimizer_id == id(optimizer):
            self._session.guarded(self._note, optimizer)
            self._training.note_step(optimizer)

    def _begin(self, optimizer: Any) -> None:
        operations = self._session.recorder.ring.head
        self._begun = _Begun(id(optimizer), len(optimizer.state), operations, tuple(self.inputs(optimizer)))

    def _note(self, optimizer: Any) -> None:
        begun = self._begun
        self._begun = _Begun()
        history = self._history(optimizer)
        operations = self._session.recorder.ring.head
        history.taken += 1
        history.ended_at = time.monotonic()
        history.steps_alone |= (
            history.passes != self._training.passes and history.shared_passes == self._training.shared_passes
        )
        earlier_inputs = history.inputs
        history.inputs = list(begun.inputs) if begun.operations == operations else []
        history.passes = self._training.passes
        history.shared_passes = self._training.shared_passes
        if time.monotonic() - self._called_at > 5:
            self._called_at = time.monotonic()
            self._between_steps()
        if not (self._session.tracker.busy or self.frozen):
            return
        with c10d.no_torch_function():
            stepped = [
                each for group in optimizer.param_groups for each in group["params"] if each.grad is not None
            ]
            if stepped and stepped[0].is_cuda:
                gpu = driver.gpu(stepped[0].get_device())
                stream = c10d.current_stream(gpu.index)
                if not gpu.is_capturing(stream):
                    done = gpu.record(stream)
                    ids = list(map(id, stepped))
                    saved = schedulers.Saved(optimizer)
                    start = self._training.start
                    self.queued.append(
                        Step(ref(optimizer), ids, begun.states, gpu, done, saved, start, earlier_inputs)
                    )

    def poll(self) -> None:
        if self._session.aborter.refusing is None:
            self.drop_done()

    def drop_done(self) -> int:
        dropped = 0
        for gpu, steps in groupby(() if self.frozen else self.queued.copy(), lambda step: step.gpu):
            with gpu.current():
                for step in steps:
                    if self.frozen or not gpu.has_fired(step.done):
                        return dropped
                    if self.queued and self.queued[0] is step:
                        gpu.release(self.queued.popleft().done)
                        dropped += 1
                        if (optimizer := step.optimizer()) is not None:
                            self._history(optimizer).ended_at = time.monotonic()
        return dropped

    def unfinished_at(self, moment: float) -> list[Any]:
        """The optimizers with a step that is still queued, or that has ended since then."""
        queued = {step.optimizer() for step in self.queued}
        return [
            each for each, history in self._histories.items() if each in queued or history.ended_at > moment
        ]

    def undo_queued(self) -> int:
        """Returns the most steps undone for any one optimizer."""
        undone: Counter[int] = Counter()
        while self.queued:
            step = self.queued.pop()
            step.gpu.release(step.done)
            self._training.start = step.start
            if (optimizer := step.optimizer()) is not None:
                self._undo(step, optimizer)
                undone[id(optimizer)] += 1
        return max(undone.values(), default=0)

    def _undo(self, step: Step, optimizer: Any) -> None:
        step.schedulers.put_back(optimizer)
        state = optimizer.state
        for parameter in list(state)[step.states_before :]:
            del state[parameter]
        stepped = set(step.parameter_ids)
        for fields in (fields for parameter, fields in state.items() if id(parameter) in stepped):
            count = fields.get("step")
            if count is not None and not getattr(count, "is_cuda", False):
                fields["step"] = count - 1
        self._history(optimizer).taken -= 1
        self._history(optimizer).inputs = step.earlier_inputs


def _code_of(closure: Any) -> CodeType | None:
    if isinstance(closure, partial):
        return _code_of(closure.func)
    function = closure if hasattr(closure, "__code__") else type(closure).__call__
    return getattr(function, "__code__", None)
