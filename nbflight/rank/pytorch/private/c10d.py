"""The dispatcher and the process groups."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

_C: Any = torch._C
_bindings: Any = _C._distributed_c10d
module: Any = dist.distributed_c10d
_Function = TypeVar("_Function", bound=Callable[..., Any])

# Functions that init_process_group and new_group look up in their module on each call, so that
# replacing them also reaches programs that have already imported the public ones by name.
RENDEZVOUS = "rendezvous"
MAKE_GROUP = "_new_process_group_helper"
NEW_GROUP = "_new_group_with_tag"
SPLIT_SOURCE = "_get_split_source"
SET_WORLD = "_update_default_pg"
RUN_BACKWARD = "_engine_run_backward"  # Likewise, in torch.autograd.

BATCH_MANAGER = "_coalescing_manager"
START_BATCH, END_BATCH = "_start_coalescing", "_end_coalescing"
# Methods of a ProcessGroup that go to its backends without passing the dispatcher.
UNDISPATCHED = ("_get_backend", "set_timeout", "_wait_for_pending_works")
# Methods that do no more than pass their arguments through the dispatcher to the backend's method
# of the same name. PyTorch 2.13 renamed the last two of each.
ALL_REDUCE = "allreduce"
ALL_GATHER = ("_allgather_base", "all_gather_single")
REDUCE_SCATTER = ("_reduce_scatter_base", "reduce_scatter_single")

ProcessGroup: Any = _bindings.ProcessGroup
Work: Any = _bindings.Work
TIMEOUT_SETTERS = [
    (owner, name)
    for kind in ("ProcessGroup", "Backend", "ProcessGroupGloo", "ProcessGroupNCCL")
    if (owner := getattr(_bindings, kind, None))
    for name in ("set_timeout", "_set_default_timeout")
    if name in vars(owner)
]
OPTIONS = {_bindings.AllreduceOptions, _bindings.AllgatherOptions, _bindings.ReduceScatterOptions}
# A ReduceOp's hash is its number, and much the quickest way to it.
REDUCE_OPS = {int(op): name.lower() for name, op in _bindings.ReduceOp.RedOpType.__members__.items()}
no_torch_function = _C.DisableTorchFunction
current_stream: Callable[[int], int] = getattr(_C, "_cuda_getCurrentRawStream", int)

_BELOW_TAP = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)
_DENSE_KEYS = {"CPU", "CUDA", "ADInplaceOrView", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA"}
_Tensor, _keys_of = torch.Tensor, _C._dispatch_keys
_dense: dict[int, bool] = {}
_dispatch_modes, _function_modes = _C._len_torch_dispatch_stack, _C._is_torch_function_mode_enabled
_profiling, _registering = _C._autograd._profiler_enabled, _bindings._allow_inflight_collective_as_graph_input


def untraced(function: _Function, callees_too: bool = True) -> _Function:
    """Keep torch.compile out of it and of all that it calls: tracing the tap would add graph breaks."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    strategy = frames._FrameExecStrategy(skip, skip if callees_too else frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


class Operator:
    def __init__(self, namespace: str, name: str) -> None:
        overload = getattr(getattr(torch.ops, namespace), name).default
        self.name = name
        self.arguments: list[str] = [argument.name for argument in overload._schema.arguments]
        self._redispatch = overload._handle.redispatch_boxed

    def pass_on(self, keys: Any, arguments: tuple[Any, ...]) -> Any:
        return self._redispatch(keys & _BELOW_TAP, *arguments)

    def intercept(self, library: Any, kernel: Callable[..., Any]) -> None:
        # Every call passes BackendSelect, after autograd and subclasses, and c10d has no kernel there.
        library.impl(self.name, untraced(kernel), "BackendSelect", with_keyset=True)


def remove_kernels(library: Any) -> None:
    library._destroy()


def is_plain(tensor: Any) -> bool:
    """Whether the dispatcher would do nothing but choose the backend, and nobody is watching it."""
    if (
        type(tensor) is not _Tensor
        or _function_modes()
        or _dispatch_modes()
        or _profiling()
        or _registering()
    ):
        return False
    return not tensor.requires_grad and is_dense(tensor)


def is_dense(tensor: Any) -> bool:
    keys = _keys_of(tensor)
    verdict = _dense.get(keys.raw_repr())
    if verdict is None:
        verdict = _dense[keys.raw_repr()] = set(repr(keys).partition("(")[2][:-1].split(", ")) <= _DENSE_KEYS
    return verdict


def groups() -> list[Any]:
    """In the order of their making, which is the same on every rank."""
    return list(module._world.pg_map)


def ranks_of(group: Any) -> tuple[int, ...] | None:
    """None for a group that torch.distributed did not make, or has destroyed."""
    numbering = module._world.pg_group_ranks.get(group)
    return None if numbering is None else tuple(sorted(numbering, key=numbering.__getitem__))


def world_store() -> Any:
    return module._get_default_store()


def group_count() -> int:
    return int(module._world.group_count)


def set_group_count(count: int) -> None:
    module._world.group_count = count


def backend_of(group: Any, device_type: str) -> Any:
    try:
        return group._get_backend(torch.device(device_type))
    except RuntimeError:
        return None


def timeout_of(backend: Any) -> timedelta:
    timeout: timedelta = backend.options._timeout
    return timeout


def default_timeout(backend_name: Any) -> timedelta:
    timeout: timedelta = module._get_default_timeout(backend_name)
    return timeout


def unwrapped(backend: Any) -> Any:
    """TORCH_DISTRIBUTED_DEBUG=DETAIL wraps each backend in a checker."""
    return getattr(backend, "wrapped_pg", backend)


def has_communicator(backend: Any) -> bool:
    return bool(backend._is_initialized())


def close_failed_batch(backend: Any) -> None:
    """When ncclGroupEnd fails, NCCL leaves the batch but PyTorch's count for this thread does not.

    No communicator can then be made. Opening a batch behind PyTorch's back lets it close one.
    """
    ctypes.CDLL("libnccl.so.2", os.RTLD_NOLOAD).ncclGroupStart()
    unwrapped(backend)._group_end()


def forget_batches() -> None:
    """While a batch is left open, collectives are only put on its list."""
    module._world.pg_coalesce_state.clear()


def time_work(group: Any) -> None:
    group._enable_collectives_timing()


def has_broken_off(work: Any) -> bool:
    """After an error of its communicator, a Work calls itself completed while its kernel is still stuck."""
    try:
        result = work.get_future_result()
    except RuntimeError:  # Only NCCL's own have one.
        return False
    return bool(result.done() and int(result.value()) == int(_bindings.WorkResult.COMM_ERROR))


def gpu_time_ns(work: Any) -> int:
    return int(work._get_duration() * 1e6)


def group_like(old: Any, store: Any, ranks: tuple[int, ...]) -> Any:
    """A new group with the members and options of one that was aborted. All members must call it."""
    rank, size = old.rank(), old.size()
    group = ProcessGroup(store, rank, size)
    group.bound_device_id = old.bound_device_id
    made: dict[str, Any] = {}
    for device in sorted(old._device_types, key=str):
        before = unwrapped(old._get_backend(device))
        name = before.name()
        if name not in made:
            made[name] = _backend_like(before, dist.PrefixStore(name, store), ranks, old.group_name)
        group._register_backend(device, getattr(ProcessGroup.BackendType, name.upper()), made[name])
    group._set_default_backend(
        ProcessGroup.BackendType.NCCL if "nccl" in made else ProcessGroup.BackendType.GLOO
    )
    group._set_group_name(old.group_name)
    group._set_group_desc(old.group_desc)
    if "nccl" in made and old.bound_device_id is not None:
        made["nccl"].eager_connect_single_device(old.bound_device_id)
    return group


def _backend_like(old: Any, store: Any, ranks: tuple[int, ...], name: str) -> Any:
    if old.name() == "gloo":
        return _bindings.ProcessGroupGloo(store, old.rank(), old.size(), timeout=timeout_of(old))
    options = _bindings.ProcessGroupNCCL.Options(old.options.is_high_priority_stream)
    options._timeout, options.config = timeout_of(old), old.options.config
    options.global_ranks_in_group, options.group_name = list(ranks), name
    return _bindings.ProcessGroupNCCL(store, old.rank(), old.size(), options)
