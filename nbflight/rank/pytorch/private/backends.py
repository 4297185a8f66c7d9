"""The backends of a process group: asking them, and making them again.

The calls here are those that NCCL's old backend and ``nccl2`` both have, unless a function says otherwise.
"""

from __future__ import annotations

import copy
import ctypes
import inspect
import os
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from nbflight.rank.pytorch.private.c10d import ProcessGroup, bindings, module

_BUILT_IN = {"gloo", "nccl", "nccl-legacy", "nccl2", "nccl-lazy"}
# What a subclass of ProcessGroup overrides to take calls before they reach the dispatcher.
_OPERATION_METHODS = ("allreduce", "broadcast", "allgather", "reduce_scatter", "barrier", "send", "recv")


class Creation(NamedTuple):
    """What a group was made with, which a third party's backend need not be able to tell later."""

    timeout: timedelta = dist.default_pg_timeout
    options: Any = None


def device_types(group: Any) -> list[str]:
    """The types of device that the group serves, with the CPU first."""
    return sorted((device.type for device in group._device_types), key=lambda name: (name != "cpu", name))


def backend_of(group: Any, device_type: str) -> Any:
    return group._get_backend(torch.device(device_type))


def unwrapped(backend: Any) -> Any:
    """TORCH_DISTRIBUTED_DEBUG=DETAIL wraps each backend in a checker."""
    return getattr(backend, "wrapped_pg", backend)


def name_of(group: Any, device_type: str) -> str:
    """What the backend calls itself, or else the name that it was asked for by."""
    try:
        return str(unwrapped(backend_of(group, device_type)).name()).lower()
    except RuntimeError:
        return _asked_name(group, device_type)


def _asked_name(group: Any, device_type: str) -> str:
    return asked_names(module._world.pg_backend_config[group]).get(device_type, "")


def asked_names(backend: str) -> dict[str, str]:
    """By device type, for an argument such as "nccl" or "cpu:gloo,cuda:nccl"."""
    names = module.BackendConfig(backend).get_device_backend_map()
    return {device_type: str(name) for device_type, name in names.items()}


def built_name(asked: str) -> str:
    """What the backend that is asked for by this name will call itself."""
    if asked == "nccl" and hasattr(dist.Backend, "_ensure_backend_registered"):
        dist.Backend._ensure_backend_registered(asked)
        return "nccl2" if _plugin(asked) and "nccl2" in _plugin(asked).creator_fn.__name__ else "nccl"
    return "nccl" if asked == "nccl-legacy" else asked


def _plugin(name: str) -> Any:
    return dist.Backend._plugins.get(name.upper())


def bypasses_dispatcher(group: Any) -> bool:
    """True for a subclass of ProcessGroup that carries out operations itself."""
    overridden = (
        getattr(type(group), name) is not getattr(ProcessGroup, name) for name in _OPERATION_METHODS
    )
    return not group._device_types or any(overridden)


def is_reconfigurable(group: Any) -> bool:
    """True if it was made with ``enable_reconfigure``, so that its members can change."""
    options = (_options_of(backend_of(group, device_type)) for device_type in device_types(group))
    return any(getattr(each, "enable_reconfigure", False) for each in options)


def has_native_hooks(group: Any) -> bool:
    """PyTorch's own recorder and its NaN check are hooks in the dispatcher's operators, since 2.14."""
    is_recorded = group in getattr(module._world, "pg_flight_recorder_hooks", ())
    return is_recorded or os.environ.get("TORCH_DIST_NAN_CHECK") == "1"


def _options_of(backend: Any) -> Any:
    try:
        return unwrapped(backend).options
    except (AttributeError, RuntimeError):
        return None


def timeout_of(backend: Any) -> timedelta | None:
    timeout: timedelta | None = getattr(_options_of(backend), "_timeout", None)
    return timeout


def default_timeout(backend_name: Any) -> timedelta:
    timeout: timedelta = module._get_default_timeout(backend_name)
    return timeout


def error_of(backend: Any) -> str:
    with suppress(AttributeError, RuntimeError):
        return str(unwrapped(backend).get_error().name).removesuffix("SUCCESS")
    return ""


def is_lazy(options: Any) -> bool:
    """True if ``nccl2`` is told to make its communicator at the first operation."""
    return bool(getattr(options, "lazy_init", False))


def lazy_options(backend_name: str) -> Any:
    """Options with which making a group waits for no peer, provided that it is given no device."""
    if built_name(backend_name) != "nccl2":
        return None
    options = bindings.ProcessGroupNCCL2.Options()
    options.lazy_init = True
    return options


def connects_later(group: Any, backend: Any) -> bool:
    """True if its communicator is yet to be made, by the first operation."""
    backend = unwrapped(backend)
    if hasattr(backend, "_is_initialized"):  # Only the old backend can be asked.
        return not backend._is_initialized()
    return is_lazy(_options_of(backend)) or group.bound_device_id is None


def would_split(backend_name: str, options: Any) -> bool:
    """True if ``new_group`` would split the world's communicator, for which it needs every rank."""
    world = dist.group.WORLD
    find_source = module._get_split_source
    if getattr(world, "bound_device_id", None) is None or is_lazy(options):
        return False
    arguments = (world, backend_name)[: len(inspect.signature(find_source).parameters)]
    return find_source(*arguments) is not None


def close_failed_batch(backend: Any) -> None:
    """When ncclGroupEnd fails, NCCL leaves the batch but the old backend's count for this thread does not.

    No communicator can then be made. Opening a batch behind PyTorch's back lets it close one.
    """
    if close := getattr(unwrapped(backend), "_group_end", None):
        ctypes.CDLL("libnccl.so.2", os.RTLD_NOLOAD).ncclGroupStart()
        close()


def time_work(group: Any) -> bool:
    """Returns whether its Works will know their time on the GPU."""
    try:
        group._enable_collectives_timing()
    except RuntimeError:
        return False
    return True


def failure_of(work: Any) -> str:
    """Returns "COMM_ERROR", "TIMEOUT" or "". ``is_completed`` is true after a failure, even a stuck one."""
    try:
        result = work.get_future_result()
    except RuntimeError:  # Only NCCL's own have one.
        return ""
    return str(bindings.WorkResult(int(result.value())).name).removesuffix("SUCCESS") if result.done() else ""


def gpu_time_ns(work: Any) -> int:
    return int(work._get_duration() * 1e6)


def group_like(old: Any, store: Any, ranks: tuple[int, ...], creation: Creation) -> Any:
    """A new group with the members and options of one that was aborted. All members must call it."""
    group = ProcessGroup(store, old.rank(), old.size())
    group.bound_device_id = old.bound_device_id
    made: dict[str, Any] = {}
    for device_type in device_types(old):
        name = _asked_name(old, device_type)
        before = unwrapped(backend_of(old, device_type))
        if name not in made:
            request = _request(
                old, dist.PrefixStore(name, store), ranks, timeout_of(before) or creation.timeout
            )
            is_plugin = name not in _BUILT_IN and _plugin(name) is not None
            made[name] = (
                _from_plugin(_plugin(name), request, group, creation.options)
                if is_plugin
                else backend_like(before, request, old.bound_device_id)
            )
        kind = dist.Backend.backend_type_map.get(name, ProcessGroup.BackendType.CUSTOM)
        group._register_backend(torch.device(device_type), kind, made[name])
        group._set_default_backend(kind)  # The last one, so an accelerator's before the CPU's.
    group._set_group_name(old.group_name)
    group._set_group_desc(old.group_desc)
    if (device := old.bound_device_id) is not None and backend_of(group, device.type).supports_splitting:
        backend_of(group, device.type).eager_connect_single_device(device)
    return group


def _request(old: Any, store: Any, ranks: tuple[int, ...], timeout: timedelta) -> Any:
    request = bindings._DistributedBackendOptions()
    request.store = store
    request.group_rank = old.rank()
    request.group_size = old.size()
    request.group_id = old.group_name
    request.global_ranks_in_group = list(ranks)
    request.timeout = timeout
    return request


def _from_plugin(plugin: Any, request: Any, group: Any, options: Any) -> Any:
    if not plugin.extended_api:
        return plugin.creator_fn(request.store, request.group_rank, request.group_size, request.timeout)
    if hasattr(request, "process_group"):
        request.process_group = group
    return plugin.creator_fn(request, options)


def backend_like(old: Any, request: Any, device: torch.device | None) -> Any:
    """A new backend of the same class as ``old``, which must be one of PyTorch's own."""
    place = request.store, request.group_rank, request.group_size
    if isinstance(old, bindings.ProcessGroupGloo):
        return bindings.ProcessGroupGloo(*place, timeout=request.timeout)
    # nccl2 connects in its constructor. Given no device, it would take the one of its rank in the group.
    takes_device = "device_id" in (type(old).__init__.__doc__ or "")
    return type(old)(*place, _options_like(old, request), **({"device_id": device} if takes_device else {}))


def _options_like(old: Any, request: Any) -> Any:
    options = copy.copy(old.options)
    options.split_from = None
    options.global_ranks_in_group = request.global_ranks_in_group
    options.group_name = request.group_id
    if is_lazy(options):  # A restarted rank's world is lazy, and must connect when its peers' worlds do.
        options.lazy_init = False
    return options
