"""The dispatcher and the process groups."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.utils import _python_dispatch, _pytree

_C: Any = torch._C
bindings: Any = _C._distributed_c10d
module: Any = dist.distributed_c10d
_Function = TypeVar("_Function", bound=Callable[..., Any])

FILE: str = module.__file__
RUN_BACKWARD = "_engine_run_backward"  # In torch.autograd.
END_BATCH = "_end_coalescing"
# The backend's methods that the fast path calls. The dispatcher's operators do no more than call these.
ALL_REDUCE = "allreduce"
ALL_GATHER = "_allgather_base"
REDUCE_SCATTER = "_reduce_scatter_base"

ProcessGroup: Any = bindings.ProcessGroup
Work: Any = bindings.Work
group_named: Callable[[str], Any] = bindings._resolve_process_group
register_work: Callable[[torch.Tensor, Any], None] = bindings._register_work
OPTIONS = {bindings.AllreduceOptions, bindings.AllgatherOptions, bindings.ReduceScatterOptions}
# A ReduceOp's hash is its number, and much the quickest way to it.
REDUCE_OPS = {int(op): name.lower() for name, op in bindings.ReduceOp.RedOpType.__members__.items()}
no_dispatch_modes: Any = _python_dispatch._disable_current_modes
no_torch_function = _C.DisableTorchFunction
current_stream: Callable[[int], int] = getattr(_C, "_cuda_getCurrentRawStream", int)

_BELOW_TAP = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)
_DENSE_KEYS = {"ADInplaceOrView"} | {
    kind + device for kind in ("", "Autograd", "Autocast") for device in ("CPU", "CUDA", "XPU")
}
_Tensor = torch.Tensor
_keys_of = _C._dispatch_keys
_dense: dict[int, bool] = {}
_dispatch_modes = _C._len_torch_dispatch_stack
_function_modes = _C._is_torch_function_mode_enabled
_profiling = _C._autograd._profiler_enabled
_registering = bindings._allow_inflight_collective_as_graph_input


def untraced(function: _Function, callees_too: bool = True) -> _Function:
    """Keep torch.compile out of it and of all that it calls: tracing the tap would add graph breaks."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    strategy = frames._FrameExecStrategy(skip, skip if callees_too else frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def intercepting(handle: Callable[[Any, Any, Any], Any]) -> AbstractContextManager[object]:
    """Within it, this thread's operators on plain tensors go to ``handle``, with their arguments."""

    class Mode(_python_dispatch.TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # Otherwise its first use imports Dynamo, which takes seconds.

        def __torch_dispatch__(
            self, operator: Any, types: Any, arguments: Any = (), options: Any = None
        ) -> Any:
            # A subclass such as DTensor comes back with its local tensors.
            is_plain = all(kind in (torch.Tensor, torch.nn.Parameter) for kind in types)
            return handle(operator, arguments, options or {}) if is_plain else NotImplemented

    return _pushed(Mode())  # type: ignore[no-untyped-call]


@contextmanager
def _pushed(mode: Any) -> Iterator[None]:
    """Entering a mode would also set flags that all threads share."""
    _C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        _C._pop_torch_dispatch_stack(None)


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], tree: Any) -> Any:
    return _pytree.tree_map_only(torch.Tensor, function, tree)


class Operator:
    def __init__(self, namespace: str, name: str) -> None:
        overload = getattr(getattr(torch.ops, namespace), name).default
        self.name = name
        self.arguments: list[str] = [argument.name for argument in overload._schema.arguments]
        self._redispatch = overload._handle.redispatch_boxed

    def pass_on(self, keys: Any, arguments: tuple[Any, ...], **options: Any) -> Any:
        return self._redispatch(keys & _BELOW_TAP, *arguments, **options)

    def intercept(self, library: Any, kernel: Callable[..., Any], is_behind_compiled: bool = False) -> None:
        # Every call passes BackendSelect, after autograd and subclasses, and c10d has no kernel there.
        # No call has the other key, so only the compiled tap reaches a kernel under it.
        key = "TESTING_ONLY_GenericMode" if is_behind_compiled else "BackendSelect"
        library.impl(self.name, untraced(kernel), key, with_keyset=True)


def operator_names(namespace: str) -> list[str]:
    """The operators that this release has in a namespace."""
    prefix = f"{namespace}::"
    return [name.removeprefix(prefix) for name in _C._dispatch_get_all_op_names() if name.startswith(prefix)]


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


def address_of(tensor: Any) -> int:
    """Where its data is or, for an empty tensor, its storage. 0 if it has neither."""
    with no_torch_function():
        if type(tensor) is not _Tensor or not is_dense(tensor):
            return 0
        return int(tensor.data_ptr() or tensor.untyped_storage()._cdata)


def groups() -> list[Any]:
    """All process groups, in the order in which they were made. That is the same on every rank."""
    return list(module._world.pg_map)


def ranks_of(group: Any) -> tuple[int, ...] | None:
    """None for a group that torch.distributed did not make, or has destroyed."""
    numbering = module._world.pg_group_ranks.get(group)
    return None if numbering is None else tuple(sorted(numbering, key=numbering.__getitem__))


def name_of(group: Any) -> str:
    """The name that torch.distributed gave the group. A subclass of ProcessGroup may not know it."""
    return str(module._world.pg_names.get(group, ""))


def world_store() -> Any:
    return module._get_default_store()


def group_count() -> int:
    return int(module._world.group_count)


def set_group_count(count: int) -> None:
    module._world.group_count = count


def batch(group: Any, device: torch.device) -> Any:
    """A context whose sends and receives go to the GPU together. Its value has their ``works`` afterwards."""
    return module._coalescing_manager(group, device, async_ops=True)


def forget_batches() -> None:
    """Drop any batch that was left open. It would collect later collectives and never run them."""
    module._world.pg_coalesce_state.clear()
