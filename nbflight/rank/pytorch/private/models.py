"""What DDP, pipelines, loaders and the helpers of an optimizer keep in the course of a training step."""

from __future__ import annotations

import gc
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import CodeType
from typing import Any

import torch
from torch._utils import _flatten_dense_tensors
from torch.utils.data import dataloader

from nbflight.rank.pytorch.private.c10d import no_torch_function

DDP_FORWARD = "_pre_forward"
OPTIMIZER_STEP = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__  # Every step runs in it.
LOADER_ITERATORS = (dataloader._SingleProcessDataLoaderIter, dataloader._MultiProcessingDataLoaderIter)
_SCHEDULES = "torch.distributed.pipelining.schedules"


def plain_parts(tensor: Any) -> list[torch.Tensor]:
    """The dense tensors that hold its values on this rank: itself, or those inside a subclass."""
    with no_torch_function():
        if hasattr(type(tensor), "__tensor_flatten__"):
            inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
            return [part for each in inner if isinstance(each, torch.Tensor) for part in plain_parts(each)]
        is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        is_dense = tensor.layout is torch.strided and torch._C._has_storage(tensor) and not tensor.is_meta
        return [tensor] if is_dense and not (is_wrapper or torch.nn.parameter.is_lazy(tensor)) else []


def storage_of(part: torch.Tensor) -> torch.UntypedStorage:
    with no_torch_function():
        return part.untyped_storage()


def version_of(part: torch.Tensor) -> int:
    """How often it has been changed in place."""
    with no_torch_function():
        return 0 if part.is_inference() else part._version


def flattened(tensors: list[torch.Tensor]) -> torch.Tensor:
    """A copy of them all, one after the other."""
    flat: torch.Tensor = _flatten_dense_tensors(tensors)
    return flat.clone() if len(tensors) == 1 else flat


def is_faked() -> bool:
    """True if a mode is active that may trace or fake operations."""
    return bool(torch._C._len_torch_dispatch_stack())


def runs_step(code: CodeType) -> bool:
    """True for an optimizer's step and a pipeline's schedule, whose loops are parts of one step."""
    return code is OPTIMIZER_STEP or "/torch/distributed/pipelining/" in code.co_filename


def batches_given(value: Any) -> int:
    """By a DataLoader's iterator. -1 for anything else."""
    return int(value._num_yielded) if type(value) in LOADER_ITERATORS else -1


def abandon_workers(iterator: Any) -> None:
    """Has the DataLoader that keeps these persistent workers start new ones for its next epoch."""
    if type(iterator) in LOADER_ITERATORS and getattr(iterator, "_persistent_workers", False):
        for holder in gc.get_referrers(iterator):
            fields = vars(holder) if issubclass(type(holder), dataloader.DataLoader) else holder
            if type(fields) is dict and fields.get("_iterator") is iterator:
                fields["_iterator"] = None


def persistent_buffers(module: torch.nn.Module) -> list[tuple[dict[str, Any], str]]:
    buffers = module._buffers
    kept = (name for name, each in buffers.items() if each is not None)
    return [(buffers, name) for name in kept if name not in module._non_persistent_buffers_set]


def saved_tensors(model: torch.nn.Module) -> list[torch.Tensor]:
    """Those of its ``state_dict``, in that order, without running its hooks."""
    return [
        tensor
        for _, module in model.named_modules(remove_duplicate=False)
        for name, tensor in own_tensors(module).items()
        if name not in module._non_persistent_buffers_set
    ]


def own_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Its parameters and buffers, without running any code of a subclass."""
    fields = vars(module)
    named = {**fields.get("_parameters", {}), **fields.get("_buffers", {})}
    return {name: tensor for name, tensor in named.items() if tensor is not None}


def is_zero(optimizer: Any) -> bool:
    """Whether it is a ZeroRedundancyOptimizer, of whose state each rank has another part."""
    return "_all_state_dicts" in vars(optimizer)


def scaler_tensors(scaler: Any) -> list[torch.Tensor]:
    fields = vars(scaler)
    return [tensor for name in ("_scale", "_growth_tracker") if (tensor := fields.get(name)) is not None]


def describe_scale(scaler: Any) -> str:
    return "scale {scale:g} for {_growth_tracker} steps".format(**scaler.state_dict())


def awaits_update(scaler: Any) -> bool:
    return bool(vars(scaler).get("_per_optimizer_states"))


def reset_scaler(scaler: Any, optimizers: list[Any]) -> None:
    """One that still took the gradients for unscaled would step with the next ones as they are, scaled."""
    stages = vars(scaler).get("_per_optimizer_states", {})
    for optimizer in optimizers:
        if id(optimizer) in stages:
            for name in ("grad_scale", "found_inf"):
                vars(optimizer).pop(name, None)
    stages.clear()


def replicated(model: Any) -> list[torch.Tensor]:
    """A DDP model's parameters and buffers, without those that it was told to leave to each rank."""
    named = (*model.module.named_parameters(), *model.module.named_buffers())
    delayed = {id(each) for each in model._delay_all_reduce_params}
    return [each for name, each in named if name not in model.parameters_to_ignore or id(each) in delayed]


def is_settled(model: Any) -> bool:
    """Whether DDP has finished rearranging its buckets, which it does in its first two steps."""
    return bool(model._has_rebuilt_buckets) and not model.static_graph


def is_mid_backward(model: Any) -> bool:
    """If so, DDP's next forward pass would raise "Expected to have finished reduction"."""
    try:
        model._check_reducer_finalized()
    except RuntimeError:
        return True
    return False


def is_joining(model: Any) -> bool:
    return bool(model._join_config.enable)


def structure_key(model: Any) -> str:
    """The same for every replica of a DDP model, whatever each rank calls it, and for few other models."""
    count = sum(1 for _ in model.module.parameters())
    return f"{type(model.module).__name__} {count} {model.static_graph} {model.find_unused_parameters}"


def reset_ddp(model: Any, settled_everywhere: bool) -> None:
    # A pass without gradients on only some ranks leaves them at odds over broadcasting the buffers.
    model.require_forward_param_sync = True
    if settled_everywhere:
        # This keeps the buckets, and with them the order of each sum.
        model._update_process_group(model.process_group)
        return
    # Ranks may have come to different points in rearranging, so all begin again with a new reducer.
    builtin_hook = model._get_ddp_logging_data().get("comm_hook", "").rpartition(".")[2]
    hooks, model._comm_hooks = model._comm_hooks, []
    with _trainable_as_when_wrapped(model):
        model._remove_autograd_hooks()
        parameters, sparse = model._build_params_for_reducer()
        names = model._build_debug_param_to_name_mapping(parameters)
        model._ddp_init_helper(parameters, sparse, names, model.static_graph)
    model._has_rebuilt_buckets = False
    if model.static_graph:
        model.static_graph = False
        model._set_static_graph()
    for hook, state in hooks:
        model.register_comm_hook(state, hook)
    builtin_hooks: Any = torch.distributed.BuiltinCommHookType
    if builtin_hook in builtin_hooks.__members__ and not hooks:
        model._register_builtin_comm_hook(builtin_hooks.__members__[builtin_hook])


@contextmanager
def _trainable_as_when_wrapped(model: Any) -> Iterator[None]:
    """A layer that is frozen now would be left out of a new reducer, and differ once it is thawed."""
    parameters = model._module_parameters
    changed = []
    count = model._get_ddp_logging_data().get("num_parameter_tensors")
    if count != len(parameters) or not all(each.requires_grad for each in parameters):
        buckets = model.reducer._get_zeros_like_grad_buckets()
        reduced = {id(each) for bucket in buckets for each in bucket.parameters()}
        changed = [each for each in parameters if each.requires_grad != (id(each) in reduced)]
        del buckets
    for parameter in changed:
        parameter.requires_grad_(not parameter.requires_grad)
    try:
        yield
    finally:
        for parameter in changed:
            parameter.requires_grad_(not parameter.requires_grad)


def check_hooks(model: Any) -> None:
    """PowerSGD and post-local SGD count steps, and the first keeps errors and factors from step to step."""
    if any(hasattr(state, "iter") for _, state in model._comm_hooks):
        raise ValueError("its communication hook keeps state from the dropped step")


def schedule_kinds() -> tuple[type, ...]:
    return (sys.modules[_SCHEDULES]._PipelineSchedule,) if _SCHEDULES in sys.modules else ()


def reset_schedule(schedule: Any) -> None:
    """Its next step would find the dropped one's losses, receives and buffers."""
    forget(schedule, "_internal_losses", "fwd_recv_ops", "bwd_recv_ops", "unshard_ops")
    forget(schedule, "_deferred_stages", "_finalized_stages")
    for stage in getattr(schedule, "_stages", None) or [schedule._stage]:
        forget(stage, "backward_state", "dw_runner", "bwd_cache", "_gradient_reduction_handle")
        for receives in (*stage.args_recv_info.values(), *stage.grad_recv_info.values()):
            for receive in receives:
                if hasattr(receive, "take_buffer"):  # In earlier releases a buffer serves every step.
                    receive.buffer = None


def forget_meshes() -> None:
    """DTensor's cache would give results on a new mesh an equal old one, whose groups were dropped."""
    if "torch.distributed.tensor" in sys.modules:
        import_module("torch.distributed.tensor.debug")._clear_sharding_prop_cache()


def forget(owner: Any, *names: str) -> None:
    """Which of these there are depends on the release."""
    for name in names:
        value = getattr(owner, name, None)
        if type(value) in (list, dict, set, defaultdict):
            value.clear()  # type: ignore[union-attr]
        elif value is not None:
            setattr(owner, name, None)


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    local: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    return local


def reduced_parameters(model: Any) -> list[torch.Tensor]:
    """Those that a DDP model had when it was wrapped, and was not told to leave to each rank."""
    return [*model._module_parameters, *model._delay_all_reduce_params]


def ignored_parameters(model: Any) -> list[torch.Tensor]:
    ignored = model.parameters_to_ignore
    return [each for name, each in model.module.named_parameters() if name in ignored] if ignored else []


def has_hook(model: Any) -> bool:
    return bool(model._comm_hooks)


def lets_replicas_differ(model: Any) -> bool:
    """Under Join a rank misses steps, and post-local SGD reduces gradients in subgroups or not at all."""
    return is_joining(model) or any(hasattr(state, "subgroup") for _, state in model._comm_hooks)


def replica_ranks(tensor: Any) -> tuple[int, ...] | None:
    """The ranks that hold the same part of a DTensor as this one. None for any other tensor."""
    if not hasattr(tensor, "_spec"):
        return None
    mesh = tensor.device_mesh
    place = zip(tensor.placements, mesh.get_coordinate() or (), strict=False)
    index = tuple(slice(None) if placement.is_replicate() else at for placement, at in place)
    return tuple(sorted(mesh.mesh[index].flatten().tolist())) if index else ()


def sources_of(iterator: Any) -> tuple[Any, list[Any]]:
    """A DataLoader's dataset, and its samplers from the outermost in."""
    samplers = [iterator._index_sampler]
    while len(samplers) < 4:
        fields = getattr(samplers[-1], "__dict__", {})
        if (inner := fields.get("batch_sampler", fields.get("sampler"))) is None:
            break
        samplers.append(inner)
    return iterator._dataset, samplers


def yields_in_order(iterator: Any) -> bool:
    return bool(getattr(iterator, "_in_order", True))


def has_compiled() -> bool:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return dynamo is not None and bool(dynamo.counters.get("frames") or dynamo.counters.get("stats"))
