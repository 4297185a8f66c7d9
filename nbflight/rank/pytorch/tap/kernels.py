"""Sees every collective and p2p call.

It sits on the c10d operators of PyTorch's dispatcher, where DDP's reducer, FSDP and compiled code all pass.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed import ProcessGroup, Work

from nbflight.rank import stacks
from nbflight.rank.nccl import plugin
from nbflight.rank.patch_registry import Patch
from nbflight.rank.patches import Patches, Wrapper
from nbflight.rank.pytorch import subgroups
from nbflight.rank.pytorch.backends.groups import target_of, watched
from nbflight.rank.pytorch.private import c10d
from nbflight.rank.pytorch.private.c10d import untraced
from nbflight.rank.pytorch.tap import compiled, cuda_graphs, fast_path, functional
from nbflight.rank.pytorch.tap.calls import OPERATORS, Call, CallReader, is_uneven_list
from nbflight.rank.pytorch.tap.issuer import CudaIssuer, Issuer
from nbflight.rank.pytorch.tap.router import with_rebuilt_group
from nbflight.recording.model import UNRECORDED

if TYPE_CHECKING:
    from nbflight.rank.pytorch.world import World

world: World | None = None
native: ModuleType | None = None  # The compiled tap, if it is in use.
description = ""  # Which tap is in use, and why.
_libraries: list[torch.library.Library] = []
_patches = Patches()
_forwarding = Patches()


def install(may_be_compiled: bool) -> None:
    """Installs the whole tap or, if that fails, none of it."""
    global native, description
    if _libraries:
        return
    try:
        native, description = compiled.load(may_be_compiled)
        _intercept_operators()
        _wrap_methods()
    except BaseException:
        uninstall()
        raise


def _intercept_operators() -> None:
    _libraries.extend(torch.library.Library(name, "IMPL") for name in ("c10d", functional.NAMESPACE))
    for name in c10d.operator_names("c10d"):
        operator = c10d.Operator("c10d", name)
        if name in OPERATORS:
            reader = CallReader(operator)
            operator.intercept(_libraries[0], _kernel(operator, reader), native is not None)
            if native is not None:
                native.intercept(name, *reader.places)
        elif "process_group" in operator.arguments:
            operator.intercept(_libraries[0], _unknown(operator))
    for name in functional.KERNELS.keys() & c10d.operator_names(functional.NAMESPACE):
        operator = c10d.Operator(functional.NAMESPACE, name)
        kernel = functional.KERNELS[name](operator, lambda: world)
        operator.intercept(_libraries[1], kernel, native is not None and name == "wait_tensor")
    if native is not None:
        native.intercept_wait_tensor()


def _wrap_methods() -> None:
    wrappers: dict[Patch, Wrapper] = {
        Patch.WAIT: _wait,
        **cuda_graphs.wrappers(lambda: world),
        Patch.BATCH_MANAGER: _batch_manager,
        Patch.START_BATCH: _start_batch,
        Patch.END_BATCH: _end_batch,
        Patch.RUN_BACKWARD: _run_backward,
        Patch.SYMMETRIC_MEMORY: _share_memory,
        Patch.SPLIT_GROUP: _split_group,
        Patch.SHUT_DOWN: partial(_shut_down, waits=True),
        Patch.ABORT: partial(_shut_down, waits=False),
        Patch.SET_TIMEOUT: _set_timeout,
    }
    _patches.install(wrappers | (fast_path.WRAPPERS if native is None else {}))


def uninstall() -> None:
    if native is not None:
        native.remove_kernels()
    while _libraries:
        c10d.remove_kernels(_libraries.pop())
    _forwarding.undo()
    _patches.undo()


def forward_undispatched() -> None:
    """After the first abort, send the methods that bypass the dispatcher to the rebuilt group too."""

    def forward(original: Any) -> Any:
        return untraced(
            lambda group, *arguments, **options: original(target_of(group), *arguments, **options)
        )

    _forwarding.undo()
    _forwarding.install({Patch.UNDISPATCHED: forward})


def _kernel(operator: c10d.Operator, reader: CallReader) -> Callable[..., Any]:
    at = reader.group_at

    def kernel(keys: torch.DispatchKeySet, *arguments: Any) -> Any:
        found = None if world is None else _look_up(world, reader, arguments)
        if found is None:
            with plugin.claiming():  # The verdict says that its group is not recorded.
                return operator.pass_on(keys, arguments)
        issuer, call, device = found
        tap = issuer.world.compiled
        key = b"" if tap is None else tap.last_key()
        if (checks := issuer.world.checks) is not None:
            checks.note_collective(issuer, call.signature, reader.first_input(arguments), sys._getframe())

        def issue() -> Any:
            return operator.pass_on(keys, with_rebuilt_group(arguments, at, issuer.group))

        # DDP's reducer and the functional collectives call from C++, and wait for what they issue.
        detached = call.asynchronous and _called_from_python(sys._getframe().f_back)
        if isinstance(issuer, CudaIssuer) and is_uneven_list(call.signature):
            return issuer.run(call, device, detached, partial(issuer.as_batch, issue), True)
        learn = partial(tap.learn, key, issuer, call, detached) if tap is not None and key else None
        return issuer.run(call, device, detached, issue, True, learn)

    return kernel


def _unknown(operator: c10d.Operator) -> Callable[..., Any]:
    """For an operator of a newer PyTorch. It cannot be recorded, but must reach a rebuilt group."""
    at = operator.arguments.index("process_group")

    def kernel(keys: torch.DispatchKeySet, *arguments: Any, **options: Any) -> Any:
        if world is not None:
            world.session.limits.add(operator.name, UNRECORDED, f"the operator c10d::{operator.name}")
            if (group := watched.get(c10d.ProcessGroup.unbox(arguments[at]))) is not None:
                if group.aborted:
                    group.rebuild()
                arguments = with_rebuilt_group(arguments, at, group)
        return operator.pass_on(keys, arguments, **options)

    return kernel


def _share_memory(original: Any) -> Any:
    def rendezvous(*arguments: Any, **options: Any) -> Any:
        if world is not None:
            world.session.limits.add("symmetric memory", UNRECORDED, "symmetric memory")
        return original(*arguments, **options)

    return untraced(rendezvous)


def _look_up(world: World, reader: CallReader, arguments: tuple[Any, ...]) -> tuple[Issuer, Call, int] | None:
    try:
        with c10d.no_torch_function():  # Reading a shape would fire the user's TorchFunctionMode.
            device = reader.device(arguments)
            user_group = c10d.ProcessGroup.unbox(arguments[reader.group_at])
            group = watched.get(user_group) or world.watch(user_group)
            if device is None:
                return None
            if group is None:
                world.note_use_of_unwatched(user_group)
                return None
            if (issuer := group.issuers.get(device.type)) is None:
                return None
            return (
                issuer,
                reader.read(arguments, group.ranks, world.session.rank, issuer.calls.on_host),
                device.index,
            )
    except Exception as error:
        world.session.recorder.switch_off(error)
        return None


def _called_from_python(caller: FrameType | None) -> bool:
    while caller is not None and stacks.is_own(caller.f_code):
        caller = caller.f_back
    return caller is not None and caller.f_code.co_filename == c10d.FILE


def _wait(original: Any) -> Any:
    def wait(work: Work, *arguments: Any, **options: Any) -> Any:
        if world is None:
            return original(work, *arguments, **options)
        return world.works.wait(world.works.by_work.get(work), original, work, *arguments, **options)

    return untraced(wait) if native is None else partial(native.wait, original, untraced(wait))


def _run_backward(original: Any) -> Any:
    """DDP waits in C++, where an abort causes an error of Gloo's. Raise Aborted instead of that error."""

    def run_backward(*arguments: Any, **options: Any) -> Any:
        try:
            return original(*arguments, **options)
        except RuntimeError:
            if world is not None:
                world.session.aborter.admit()
            raise

    return untraced(run_backward, callees_too=False)


def _batching_issuer(group: ProcessGroup, device: torch.device) -> CudaIssuer | None:
    return None if world is None else world.batching_issuer(group, device)


def _batch_manager(original: Any) -> Any:
    """PyTorch leaves a batch open if an exception leaves its block, and no abort could then begin."""

    @contextmanager
    def manager(group: Any = None, device: Any = None, async_ops: bool = False) -> Iterator[Any]:
        try:
            with original(group, device, async_ops) as batch:
                yield batch
        except BaseException:
            group = group or torch.distributed.group.WORLD
            issuer = device and _batching_issuer(group, torch.device(device))
            if issuer and issuer.calls.batch is not None and issuer.session.role.handles_errors:
                c10d.forget_batches()
                with suppress(Exception):
                    getattr(group, c10d.END_BATCH)(device)
            raise

    return manager


def _start_batch(original: Any) -> Any:
    def start(group: ProcessGroup, device: torch.device) -> Any:
        issuer = _batching_issuer(group, device)
        return (
            original(target_of(group), device)
            if issuer is None
            else issuer.start_batch(lambda: original(issuer.group.target, device))
        )

    return untraced(start)


def _end_batch(original: Any) -> Any:
    def end(group: ProcessGroup, device: torch.device) -> Any:
        issuer = _batching_issuer(group, device)
        finish = partial(original, target_of(group), device)
        return finish() if issuer is None else issuer.end_batch(finish)

    return untraced(end)


def _split_group(original: Any) -> Any:
    def split_group(group: ProcessGroup, ranks: list[int], *arguments: Any, **options: Any) -> Any:
        def make() -> Any:
            with plugin.claiming():
                return original(target_of(group), ranks, *arguments, **options)

        known = None if world is None else world.watch(group)
        if known is None or known.world.session.closed.is_set():
            return make()
        return subgroups.split_group(known, ranks, options.get("group_name") or "", make)

    return split_group


def _set_timeout(original: Any) -> Any:
    def set_timeout(*arguments: Any, **options: Any) -> None:
        original(*arguments, **options)
        for group in list(watched.values()):
            for backend in group.backends.values():
                group.world.session.guarded(backend.note_timeout)

    return set_timeout


def _shut_down(original: Any, waits: bool) -> Any:
    def shut_down(group: ProcessGroup) -> Any:
        known = watched.get(group)
        if known is None:
            return original(group)
        if waits:
            known.wait_for_gpu()
        try:
            return None if known.aborted else original(known.target)
        finally:
            known.forget()

    return shut_down
