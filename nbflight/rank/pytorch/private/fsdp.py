"""What FSDP1 and FSDP2 keep in the course of a training step.

A state is an ``FSDPState`` of FSDP2, or a ``FullyShardedDataParallel`` module of FSDP1.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from itertools import chain
from types import CodeType
from typing import Any

import torch
import torch.distributed as dist

from nbflight.rank.pytorch.private import c10d
from nbflight.rank.pytorch.private.models import forget

PACKAGE = "torch.distributed.fsdp"
ROOT_FORWARD = "_root_pre_forward"  # It takes a state and its module, at the start of each forward pass.
_FIRST = f"{PACKAGE}.fully_sharded_data_parallel"
_SECOND = f"{PACKAGE}._fully_shard._fsdp_state"


def root_forward_owners() -> list[Any]:
    return [sys.modules[_FIRST], sys.modules[_SECOND].FSDPState]


def state_of(module: torch.nn.Module) -> Any:
    if _FIRST in sys.modules and isinstance(module, sys.modules[_FIRST].FullyShardedDataParallel):
        return module if "_fsdp_wrapped_module" in vars(module).get("_modules", ()) else None
    return sys.modules[_SECOND]._get_module_fsdp_state(module) if _SECOND in sys.modules else None


def _is_first(state: Any) -> bool:
    return isinstance(state, torch.nn.Module)


def begins_pass(state: Any) -> bool:
    """At ``ROOT_FORWARD``: true for the outermost module."""
    return state._is_root is not False if _is_first(state) else state._state_ctx.iter_forward_root is None


def is_mid_pass(root: Any) -> bool:
    """True if a forward or backward pass has begun and not ended."""
    if _is_first(root):
        states = vars(root).get("_all_fsdp_states", [root])
        is_queued = vars(root).get("_post_backward_callback_queued", False)
        return is_queued or any(each.training_state.name != "IDLE" for each in states)
    context = root._state_ctx
    is_open = context.iter_forward_root is not None or context.post_backward_final_callback_queued
    return is_open or any(each._training_state.name != "IDLE" for each in context.all_states)


def _param_groups(state: Any) -> list[Any]:
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def shards(state: Any) -> list[torch.Tensor]:
    """During a step the module holds gathered copies in their place."""
    if _is_first(state):
        flat = state._handle and state._handle.flat_param
        return [] if flat is None else [getattr(flat, "_local_shard", flat)]
    return [parameter.sharded_param for group in _param_groups(state) for parameter in group.fsdp_params]


def sharing_ranks(states: list[Any], parameters: list[torch.Tensor]) -> list[int] | None:
    """The ranks over which these parameters are spread, or None if they are not sharded."""
    for parameter in parameters:
        if (mesh := getattr(parameter, "device_mesh", None)) is not None:
            return sorted(mesh.mesh.flatten().tolist())
    for state in _flattening(states, parameters):
        is_hybrid = getattr(state, "_inter_node_pg", None) is not None
        return list(c10d.ranks_of(dist.group.WORLD if is_hybrid else state.process_group) or ())
    return None


def lasting_values(states: list[Any], parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    """The parameters, or their shards if they are FSDP1's, which points them elsewhere during a pass."""
    return [each for state in _flattening(states, parameters) for each in shards(state)] or parameters


def _flattening(states: list[Any], parameters: list[torch.Tensor]) -> Iterator[Any]:
    """The states of FSDP1 that hold some of these parameters."""
    wanted = set(map(id, parameters))
    for state in filter(_is_first, states):
        flat = state._handle and state._handle.flat_param
        if flat is not None and not wanted.isdisjoint(map(id, [flat, *(flat._params or ())])):
            yield state


def sharing_group(model: torch.nn.Module) -> Any:
    """A group of just the ranks that share this model. A mesh of several dimensions may have none."""
    states = [state for state in map(state_of, model.modules()) if state is not None]
    parameters: list[torch.Tensor] = list(model.parameters())
    ranks = sharing_ranks(states, parameters) or []
    meshes = (mesh for each in parameters if (mesh := getattr(each, "device_mesh", None)) is not None)
    groups = chain(
        [dist.group.WORLD],
        (state.process_group for state in filter(_is_first, states)),
        (mesh.get_group() for mesh in meshes if mesh.ndim == 1),
    )
    return next((each for each in groups if sorted(c10d.ranks_of(each) or [-1]) == sorted(ranks)), None)


def data_parallel_ranks(root: Any) -> tuple[int, ...]:
    """Those that should each have their own batch. The root must have begun a forward pass."""
    if _is_first(root):
        is_hybrid = getattr(root, "_inter_node_pg", None) is not None
        return c10d.ranks_of(dist.group.WORLD if is_hybrid else root.process_group) or ()
    groups = (group for state in (root, *root._state_ctx.all_states) for group in _param_groups(state))
    return next((tuple(sorted(group.mesh_info.mesh.mesh.flatten().tolist())) for group in groups), ())


def flat_replicas(root: Any) -> list[tuple[int, tuple[int, ...]]]:
    """For FSDP1: the id of each parameter, with the ranks that hold the same shard."""
    found = []
    for state in vars(root).get("_all_fsdp_states", ()) if _is_first(root) else ():
        if (handle := state._handle) is not None:
            group = (
                getattr(state, "_inter_node_pg", None)
                if handle.uses_sharded_strategy
                else state.process_group
            )
            ranks = c10d.ranks_of(group) or ()
            found += [(id(each), ranks) for each in (handle.flat_param, *(handle.flat_param._params or ()))]
    return found


def is_caller(in_torch: list[CodeType], near: list[CodeType]) -> bool:
    """Whether FSDP is calling a collective, going by the nearest callers and those of them inside PyTorch."""
    is_custom = any(code.co_filename.endswith("/_fsdp_collectives.py") for code in near)
    return is_custom or any("/torch/distributed/fsdp/" in code.co_filename for code in in_torch)


def reset(state: Any) -> None:
    """Forget the step that was under way. The device must be idle."""
    if _is_first(state):
        _reset_first(state)
    elif state._is_root and hasattr(state, "_reset_iter_state"):
        # PyTorch's own reset knows this release's fields, but would wait for the aborted operations.
        for each in state._state_ctx.all_states:
            _reset_second(each)
        state._reset_iter_state()
    else:
        _reset_second(state)


def _reset_first(state: Any) -> None:
    state.training_state = type(state.training_state).IDLE
    state._post_backward_callback_queued = False
    state._free_event_queue._queue.clear()
    order = state._exec_order_data
    order.handles_post_forward_order.clear()
    order.current_order_index = 0
    if order.is_first_iter:
        order.handles_pre_forward_order.clear()
    if (handle := state._handle) is None or not hasattr(handle.flat_param, "_local_shard"):
        return
    flat = handle.flat_param
    handle._training_state = type(handle._training_state).IDLE
    handle._ran_pre_backward_hook = handle._prefetched = False
    handle._needs_pre_forward_unshard = handle._needs_pre_backward_unshard = False
    handle._post_forward_index = None
    if order.is_first_iter:
        handle._pre_forward_order_index = None
    if hooks := vars(flat).pop("_post_backward_hook_state", None):
        hooks[-1].remove()
    vars(flat).pop("_saved_grad_shard", None)
    flat.grad = None
    flat._post_backward_called = False
    with torch.no_grad():
        handle.reshard(handle.uses_sharded_strategy)
    if handle._uses_param_mixed_precision and flat._mp_shard.untyped_storage().nbytes():
        handle._free_low_precision_sharded_param()
    for parameter in flat._params or ():
        parameter.grad = None


def _reset_second(state: Any) -> None:
    idle = type(state._training_state).IDLE
    state._training_state = idle
    state._modules_to_run_forward.clear()
    state._state_ctx.iter_forward_root = None
    state._state_ctx.post_backward_final_callback_queued = False
    forget(state._comm_ctx, "all_gather_state", "reduce_scatter_state", "reduce_scatter_states")
    forget(state._comm_ctx, "post_forward_order", "_last_post_reduce_events", "active_gradient_reduction")
    for group in _param_groups(state):
        forget(group, "_all_gather_result", "_post_reduce_event", "_reshard_after_forward_event")
        forget(group, "_all_reduce_state", "_partial_reduce_output", "_post_forward_indices")
        group._training_state = idle
        for parameter in group.fsdp_params:
            parameter.sharded_param.grad = None
            if "unsharded_accumulated_grad" in vars(parameter):
                parameter.unsharded_accumulated_grad = None
            if hasattr(parameter, "_unsharded_param"):
                parameter._unsharded_param.grad = None
            # One by one, because the abort may have come while the group was half gathered.
            if hasattr(parameter, "_unsharded_param") or parameter.all_gather_outputs:
                parameter.to_sharded()
        group._sharded_state = type(group._sharded_state).SHARDED
