"""What DDP, FSDP2, pipelines and the helpers of an optimizer keep in the course of a training step."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch

_FSDP = "torch.distributed.fsdp._fully_shard._fsdp_state"
_SCHEDULES = "torch.distributed.pipelining.schedules"


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a DTensor, or what a functional collective writes to."""
    part: Any = getattr(tensor, "_local_tensor", tensor)
    plain: torch.Tensor = part.elem if type(part).__name__ == "AsyncCollectiveTensor" else part
    return plain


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


def likeness(model: Any) -> str:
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
    parameters, changed = model._module_parameters, []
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
    """A pipeline's last stage would take the dropped step's losses for the next one's."""
    _forget(schedule, "_internal_losses")


def forget_meshes() -> None:
    """DTensor's cache would give results on a new mesh an equal old one, whose groups were dropped."""
    if "torch.distributed.tensor" in sys.modules:
        import_module("torch.distributed.tensor.debug")._clear_sharding_prop_cache()


def fsdp_state(module: torch.nn.Module) -> Any:
    return sys.modules[_FSDP]._get_module_fsdp_state(module) if _FSDP in sys.modules else None


def _param_groups(state: Any) -> list[Any]:
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def shards(state: Any) -> list[torch.Tensor]:
    """During a step the module holds gathered copies in their place."""
    return [parameter.sharded_param for group in _param_groups(state) for parameter in group.fsdp_params]


def reset_fsdp(state: Any) -> None:
    """Forget the step that was under way. The device must be idle."""
    idle = type(state._training_state).IDLE
    state._training_state = idle
    state._modules_to_run_forward.clear()
    state._state_ctx.iter_forward_root = None
    state._state_ctx.post_backward_final_callback_queued = False
    _forget(state._comm_ctx, "all_gather_state", "reduce_scatter_state", "reduce_scatter_states")
    _forget(state._comm_ctx, "post_forward_order", "_last_post_reduce_events")
    for group in _param_groups(state):
        _forget(group, "_all_gather_result", "_post_reduce_event", "_reshard_after_forward_event")
        _forget(group, "_all_reduce_state", "_partial_reduce_output", "_post_forward_indices")
        group._training_state = idle
        for parameter in group.fsdp_params:
            parameter.unsharded_accumulated_grad = parameter.sharded_param.grad = None
            if hasattr(parameter, "_unsharded_param"):
                parameter._unsharded_param.grad = None
            # One by one, because the abort may have come while the group was half gathered.
            if hasattr(parameter, "_unsharded_param") or parameter.all_gather_outputs:
                parameter.to_sharded()
        group._sharded_state = type(group._sharded_state).SHARDED


def _forget(owner: Any, *names: str) -> None:
    """Which of these there are depends on the release."""
    for name in names:
        value = getattr(owner, name, None)
        if type(value) in (list, dict):
            value.clear()  # type: ignore[union-attr]
        elif value is not None:
            setattr(owner, name, None)
