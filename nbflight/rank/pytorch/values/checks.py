"""The hooks of the value checks. An error in one switches the checks off, and leaves the job alone."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from nbflight.masking.message import mask_message
from nbflight.protocol.checks import Check
from nbflight.rank.import_hooks import AfterImport
from nbflight.rank.patch_registry import Patch
from nbflight.rank.patches import Patches
from nbflight.rank.pytorch.private import c10d, fsdp, models
from nbflight.rank.pytorch.private import tensors as private_tensors
from nbflight.rank.pytorch.values.training import Training
from nbflight.rank.recorder import warn
from nbflight.rank.session import Session

if TYPE_CHECKING:
    from nbflight.rank.pytorch.tap.issuer import Issuer

_DRAIN_S = 2.0


class Checks:
    def __init__(self, session: Session, checks: tuple[Check, ...]) -> None:
        self._session = session
        self.training = Training(session, checks)
        self._is_in_backward = False
        self._is_in_ddp = False  # Its own code is running, in which it broadcasts buffers.
        self._epoch = session.epoch
        self._main = threading.main_thread().ident
        self._patches = Patches()
        self._patches.install(
            {
                Patch.NEW_OPTIMIZER: partial(self._after, self.training.parameters.add),
                Patch.NEW_DDP: self._wrap_new_ddp,
                Patch.DDP_FORWARD: self._wrap_ddp_forward,
                Patch.RUN_BACKWARD: self._wrap_backward,
                Patch.SCALE_LOSS: partial(self._after, self.training.note_scale),
                Patch.SET_EPOCH: partial(self._after, self.training.loaders.note_set_epoch),
                Patch.RESET_LOADER: partial(self._after, self.training.loaders.note_reset),
                Patch.NEXT_INDICES: self._wrap_next_indices,
                Patch.NEXT_BATCH: self._wrap_next_batch,
            }
        )
        self._import_hook = AfterImport(fsdp.PACKAGE, lambda: session.guarded(self._follow_fsdp))
        self._hooks = [
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._after_step),
        ]
        self.training.history.write()

    def close(self) -> None:
        self._import_hook.cancel()
        self._patches.undo()
        self.training.bypasses.end()
        for hook in self._hooks:
            hook.remove()
        self._notify(self.training.note_missed_steps)
        self.drain()
        self.training.checks = ()

    def switch(self, checks: tuple[Check, ...]) -> None:
        self.training.switch(checks)
        self.training.history.write()

    def poll(self) -> None:
        try:
            self.training.readings.poll(self._is_aborted)
        except Exception as error:
            self._switch_off(error)
        self.training.history.write()

    def drain(self) -> None:
        """Write all that has been read. A stream that is stuck is not waited for."""
        deadline = time.monotonic() + _DRAIN_S
        self.poll()
        while self.training.readings.is_waiting and time.monotonic() < deadline and not self._is_aborted():
            if self._session.role.runs_cells or self._session.tracker.is_stalled:
                break
            time.sleep(0.005)
            self.poll()

    def restart(self) -> None:
        """After an abort or a repair, with the GPU idle. Every rank calls it."""
        self.training.readings.poll(self._is_aborted)
        self._epoch = self._session.epoch
        self.training.restart()
        self.training.history.write()

    def _is_aborted(self) -> bool:
        return self._session.aborter.refusing is not None or self._epoch != self._session.epoch

    def _switch_off(self, error: Exception) -> None:
        if self.training.checks:
            why = mask_message(f"{type(error).__name__}: {error}", {type(error).__name__.lower()})
            warn(f"[rank {self._session.rank}] values are no longer checked, after an error: {why}")
            self.training.switch(())

    @c10d.untraced
    def _notify(self, note: Callable[..., None], *arguments: Any) -> None:
        session = self._session
        if not self.training.checks or session.aborter.refusing is not None or models.is_faked():
            return
        if threading.get_ident() != self._main and not (
            self._is_in_backward and private_tensors.is_in_backward()
        ):
            return
        try:
            if not private_tensors.is_capturing():
                if self._epoch != session.epoch:
                    self.restart()
                with private_tensors.unobserved():
                    note(*arguments)
        except Exception as error:
            self._switch_off(error)

    def note_collective(
        self, issuer: Issuer, signature: tuple[Any, ...], tensor: Any, caller: FrameType
    ) -> None:
        """Before it is issued. ``tensor`` is its first input, if it has one."""
        if not self._is_in_ddp:
            self._notify(
                self.training.note_collective, issuer, signature, tensor, caller, self._is_in_backward
            )

    def _after(self, note: Callable[[Any], None], original: Any) -> Any:
        def method(owner: Any, /, *arguments: Any, **options: Any) -> Any:
            result = original(owner, *arguments, **options)
            if not torch.compiler.is_compiling():
                self._notify(note, owner)
            return result

        return c10d.untraced(method, callees_too=False)

    def _wrap_next_indices(self, original: Any) -> Any:
        def next_indices(iterator: Any) -> Any:
            indices = original(iterator)
            self._notify(self.training.loaders.note_indices, iterator, indices)
            return indices

        return c10d.untraced(next_indices, callees_too=False)

    def _wrap_next_batch(self, original: Any) -> Any:
        def next_batch(iterator: Any) -> Any:
            batch = original(iterator)
            self._notify(self.training.note_batch, iterator, batch, torch.is_grad_enabled())
            return batch

        return c10d.untraced(next_batch, callees_too=False)

    @contextmanager
    def _in_ddp(self) -> Iterator[None]:
        self._is_in_ddp = True
        try:
            yield
        finally:
            self._is_in_ddp = False

    def _wrap_new_ddp(self, original: Any) -> Any:
        def init(model: Any, /, *arguments: Any, **options: Any) -> None:
            with self._in_ddp():
                original(model, *arguments, **options)
            self._notify(self.training.note_new_ddp, model)

        return init

    def _wrap_ddp_forward(self, original: Any) -> Any:
        def pre_forward(model: Any, /, *arguments: Any, **options: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(model, *arguments, **options)
            with self._in_ddp():
                inputs = original(model, *arguments, **options)
            if torch.is_grad_enabled() and not self._is_in_backward:
                self._notify(self.training.note_ddp_forward, model, inputs)
            return inputs

        return c10d.untraced(pre_forward)

    def _follow_fsdp(self) -> None:
        self._patches.install({Patch.FSDP_FORWARD: self._wrap_fsdp_forward})

    def _wrap_fsdp_forward(self, original: Any) -> Any:
        def root_pre_forward(state: Any, module: Any, *inputs: Any) -> Any:
            is_root = not torch.compiler.is_compiling() and fsdp.begins_pass(state)
            result = original(state, module, *inputs)
            if is_root and torch.is_grad_enabled() and not self._is_in_backward:
                self._notify(self.training.note_fsdp_forward, state, inputs)
            return result

        return c10d.untraced(root_pre_forward)

    def _wrap_backward(self, original: Any) -> Any:
        def run_backward(roots: Any, *arguments: Any, **options: Any) -> Any:
            if (
                self._is_in_backward
                or not options.get("accumulate_grad")
                or threading.get_ident() != self._main
            ):
                return original(roots, *arguments, **options)
            self._notify(self.training.begin_backward, tuple(roots))
            self._is_in_backward = True  # A checkpoint's pass runs inside this one.
            try:
                result = original(roots, *arguments, **options)
            finally:
                self._is_in_backward = False
                versions = self.training.leave_backward()
            self._notify(self.training.end_backward, versions)
            return result

        return c10d.untraced(run_backward, callees_too=False)

    def _before_step(self, optimizer: Any, *_: Any) -> None:
        if not torch.compiler.is_compiling() and not self._is_in_backward:
            self._notify(self.training.begin_step, optimizer)

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if not torch.compiler.is_compiling() and not self._is_in_backward:
            self._notify(self.training.end_step, optimizer)
