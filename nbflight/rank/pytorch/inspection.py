"""Looking at tensors from a side thread, with no collective and no wait for a stream that may be stuck."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from nbflight.protocol.inspection import RankValue
from nbflight.rank.cuda import driver
from nbflight.rank.cuda.device_copy import Block, copy_to_host
from nbflight.rank.pytorch.private import c10d, models

MAX_BYTES = 1 << 28
_MAX_BRIEF_BYTES = 1 << 22
_SAMPLE = 1024
_SHOWN = 8  # A tensor of up to so many elements is shown whole.


@contextmanager
def inspecting() -> Iterator[None]:
    with torch.no_grad(), c10d.intercepting(_run_on_host):
        yield


def _run_on_host(operator: Any, arguments: Any, options: Any) -> Any:
    """A GPU's kernel would queue behind the hang, so the operator runs on copies, on the CPU."""
    if "c10d" in operator.namespace:
        raise PermissionError("inspect never issues a collective")
    if operator.is_view:
        return operator(*arguments, **options)
    if "device" in options:
        options = {**options, "device": torch.device("cpu")}
    arguments, options = c10d.map_tensors(_on_host, (arguments, options))
    return operator(*arguments, **options)


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.device.type in ("cpu", "meta"):
        return tensor
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    size = span * tensor.element_size() * bool(tensor.numel())
    if size > MAX_BYTES or tensor.device.type != "cuda":
        raise PermissionError(
            f"inspect reads at most {MAX_BYTES >> 20} MiB, from the CPU or CUDA: take a slice"
        )
    if not size or not models.storage_of(tensor).nbytes():
        raise PermissionError("the tensor has no memory at present, as when FSDP has freed it")
    copy = torch.from_numpy(copy_to_host(Block(driver.gpu(tensor.device.index), tensor.data_ptr(), size)))
    return copy.view(tensor.dtype).as_strided(tensor.shape, tensor.stride())


def describe_tensor(value: Any, is_brief: bool) -> RankValue | None:
    """None if it is no tensor, or its values cannot be read."""
    if (
        not isinstance(value, torch.Tensor)
        or value.is_nested
        or value.layout != torch.strided
        or value.is_meta
    ):
        return None
    with c10d.no_dispatch_modes(), c10d.no_torch_function():
        local = models.local_shard(value)
        text = f"{type(value).__name__} {list(value.shape)} {str(value.dtype).removeprefix('torch.')}"
        text += f" on {local.device}" + f", local shard {list(local.shape)}" * (local is not value)
        size = local.numel() * local.element_size()
        is_readable = 0 < size <= (_MAX_BRIEF_BYTES if is_brief else MAX_BYTES)
        if (
            not is_readable
            or type(local) not in (torch.Tensor, torch.nn.Parameter)
            or not models.storage_of(local).nbytes()
        ):
            return RankValue(name="", place="", text=text, identity=text, sample=[])
        flat = _on_host(local.detach()).reshape(-1).contiguous()
        numbers = (
            flat.abs().float()
            if flat.is_complex()
            else flat.to(torch.float64 if size < _MAX_BRIEF_BYTES else torch.float32)
        )
        digest = zlib.crc32(flat.view(torch.uint8).numpy().data)
        sample = numbers[:: max(len(flat) // _SAMPLE, 1)][:_SAMPLE].nan_to_num(0, 0, 0).tolist()
        return RankValue(
            name="",
            place="",
            text=f"{text}: {_statistics(numbers)}",
            identity=f"{text} {digest}",
            sample=sample,
        )


def _statistics(numbers: torch.Tensor) -> str:
    if len(numbers) <= _SHOWN:
        return ", ".join(f"{number:.6g}" for number in numbers.tolist())
    nans = int(numbers.isnan().sum())
    known = numbers[~numbers.isnan()] if nans else numbers
    span = f"{float(known.min()):.6g} to {float(known.max()):.6g}, " if len(known) else ""
    return f"{span}{nans:,} NaN"
