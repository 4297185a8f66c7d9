"""Follows optimizer steps, so that those which were only queued behind a hang can be undone.

The rescued copy undoes what a step did on the GPU. But its bookkeeping on the CPU, such as Adam's
count of steps and the learning rate that a scheduler set after it, was done when it was queued.
"""

from __future__ import annotations

import inspect
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from types import CodeType, FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from nbflight.rank import cuda_driver, stacks
from nbflight.rank.pytorch import schedulers
from nbflight.rank.pytorch.private import c10d
from nbflight.rank.session import Session

_STEP = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__  # Every optimizer's step runs in it.
_LBFGS = inspect.getfile(torch.optim.LBFGS)


class Step(NamedTuple):
    optimizer: Any
    parameters: list[torch.Tensor]  # Those that had a gradient.
    states_before: int
    gpu: cuda_driver.Gpu
    done: cuda_driver.Event
    set_schedulers_back: Callable[[], None]


class OptimizerSteps:
    def __init__(self, session: Session, between_steps: Callable[[], None]) -> None:
        """``between_steps`` is called after a step, every few seconds."""
        self._between_steps, self._called_at = between_steps, 0.0
        self._session = session
        self.taken: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self.queued: deque[Step] = deque()
        self.frozen = False  # From the rescue on, what is queued stays queued: the abort makes it all run.
        self._before: tuple[int, int] = (0, 0)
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
        """A step that is half done can be neither kept nor undone.

        Its closure comes before that. Lightning runs the whole forward and backward pass there.
        """
        inner: set[CodeType | None] = set()
        for caller in stacks.outwards(frame):
            if caller.f_code is _STEP:
                given = (*caller.f_locals.get("args", ()), *caller.f_locals.get("kwargs", {}).values())
                return inner.isdisjoint(map(_code_of, given))
            inner.add(caller.f_code)
        return False

    def is_between_closures(self) -> bool:
        """L-BFGS moves the parameters between the calls of its closure, which cannot be let run on."""
        frames = stacks.outwards(stacks.main_frame())
        return any(frame.f_code.co_filename == _LBFGS for frame in frames)

    def _pre(self, optimizer: Any, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._before = id(optimizer), len(optimizer.state)

    def _post(self, optimizer: Any, *_: Any) -> None:
        # Compiled steps keep their counts on the GPU. One step may also pass here twice, through super().
        if not torch.compiler.is_compiling() and self._before[0] == id(optimizer):
            self._session.guarded(self._note, optimizer, self._before[1])

    def _note(self, optimizer: Any, states_before: int) -> None:
        self._before = (0, 0)
        self.taken[optimizer] = self.taken.get(optimizer, 0) + 1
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
                gpu = cuda_driver.gpu(stepped[0].get_device())
                stream = c10d.current_stream(gpu.index)
                if not gpu.is_capturing(stream):
                    done, way_back = gpu.record(stream), schedulers.way_back(optimizer)
                    self.queued.append(Step(optimizer, stepped, states_before, gpu, done, way_back))

    def poll(self) -> None:
        if self._session.aborter.refusing is None:
            self.drop_done()

    def drop_done(self) -> int:
        dropped = 0
        while self.queued and not self.frozen:
            step = self.queued[0]
            with step.gpu.current():
                if not step.gpu.probe(step.done):
                    break
            if self.queued and self.queued[0] is step:
                step.gpu.release(self.queued.popleft().done)
                dropped += 1
        return dropped

    def undo_queued(self) -> int:
        """Returns the most steps undone for any one optimizer."""
        before = dict(self.taken)
        while self.queued:
            step = self.queued.pop()
            step.gpu.release(step.done)
            step.set_schedulers_back()
            state = step.optimizer.state
            for parameter in list(state)[step.states_before :]:
                del state[parameter]
            for parameter in step.parameters:
                count = state.get(parameter, {}).get("step")
                if count is not None and not getattr(count, "is_cuda", False):
                    state[parameter]["step"] = count - 1
            self.taken[step.optimizer] -= 1
        return max((count - self.taken[optimizer] for optimizer, count in before.items()), default=0)


def _code_of(closure: Any) -> CodeType | None:
    if isinstance(closure, partial):
        return _code_of(closure.func)
    function = closure if hasattr(closure, "__code__") else type(closure).__call__
    return getattr(function, "__code__", None)
