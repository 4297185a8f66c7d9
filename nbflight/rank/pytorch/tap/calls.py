"""Reads the arguments of PyTorch's c10d operators."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from nbflight.rank.definitions import COLLECTIVES, Channel
from nbflight.rank.pytorch.private import c10d
from nbflight.recording.model import NONE

# Each operator's name in a recording, and which of its arguments it reads and writes.
OPERATORS: dict[str, tuple[str, int | None, int | None]] = {
    "allreduce_": ("all_reduce", 0, 0),
    "allreduce_coalesced_": ("all_reduce_coalesced", 0, 0),
    "broadcast_": ("broadcast", 0, 0),
    "reduce_": ("reduce", 0, 0),
    "allgather_": ("all_gather", 1, 0),
    "_allgather_base_": ("all_gather_into_tensor", 1, 0),
    "allgather_coalesced_": ("all_gather_coalesced", 1, 0),
    "allgather_into_tensor_coalesced_": ("all_gather_into_tensor_coalesced", 1, 0),
    "reduce_scatter_": ("reduce_scatter", 1, 0),
    "_reduce_scatter_base_": ("reduce_scatter_tensor", 1, 0),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter_tensor_coalesced", 1, 0),
    "alltoall_": ("all_to_all", 1, 0),
    "alltoall_base_": ("all_to_all_single", 1, 0),
    "gather_": ("gather", 1, 0),
    "gather_into_tensor_": ("gather", 1, 0),
    "scatter_": ("scatter", 1, 0),
    "barrier": ("barrier", None, None),
    "monitored_barrier_": ("monitored_barrier", None, None),
    "send": ("send", 0, None),
    "recv_": ("recv", None, 0),
    "recv_any_source_": ("recv", None, 0),
}


class Call(NamedTuple):
    signature: tuple[Any, ...]  # The fields of a Signature, in order.
    channel: Channel
    asynchronous: bool
    written: tuple[int, ...]


def tensors_in(value: torch.Tensor | list[Any]) -> list[torch.Tensor]:
    return [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, list) else [value]


class CallReader:
    def __init__(self, operator: c10d.Operator) -> None:
        self._op, self._inputs, self._outputs = OPERATORS[operator.name]
        self._names = operator.arguments
        self.group_at = self._names.index("process_group")

    @property
    def places(self) -> list[int]:
        """The number of arguments, and where the group, reduce op, inputs and outputs are, or NONE."""
        reduce_op = self._names.index("reduce_op") if "reduce_op" in self._names else None
        places = len(self._names), self.group_at, reduce_op, self._inputs, self._outputs
        return [NONE if at is None else at for at in places]

    def device(self, arguments: tuple[Any, ...]) -> torch.device | None:
        """The device of the call's tensors, or None if it has none or only meta tensors."""
        tensors = tensors_in(list(arguments[: self.group_at]))
        return tensors[0].device if tensors and not tensors[0].is_meta else None

    def first_input(self, arguments: tuple[Any, ...]) -> torch.Tensor | None:
        inputs = [] if self._inputs is None else tensors_in(arguments[self._inputs])
        return inputs[0] if inputs else None

    def read(self, arguments: tuple[Any, ...], ranks: tuple[int, ...], rank: int, has_tags: bool) -> Call:
        named = dict(zip(self._names, arguments, strict=False))
        inputs = [] if self._inputs is None else tensors_in(arguments[self._inputs])
        outputs = [] if self._outputs is None else tensors_in(arguments[self._outputs])
        peer = _global_rank(ranks, named.get("dst", named.get("src")))
        tag: int = named.get("tag", 0) if has_tags else 0
        signature = (
            self._op,
            tuple([tensor.shape for tensor in inputs]),
            tuple([tensor.shape for tensor in outputs]),
            tuple([tensor.dtype for tensor in inputs]),
            tuple([tensor.dtype for tensor in outputs]),
            c10d.REDUCE_OPS.get(named["reduce_op"].op(), "") if "reduce_op" in named else "",
            _global_rank(ranks, named.get("root_rank")),
            peer,
            tag,
            *self._splits(named, inputs, outputs, len(ranks)),
        )
        channels = {"send": (rank, peer, tag), "recv": (peer, rank, tag)}
        written = tuple([tensor.data_ptr() for tensor in outputs if tensor.layout is torch.strided])
        return Call(signature, channels.get(self._op, COLLECTIVES), named.get("async_op", True), written)

    def _splits(
        self, named: dict[str, Any], inputs: list[torch.Tensor], outputs: list[torch.Tensor], size: int
    ) -> list[tuple[int, ...]]:
        if self._op == "all_to_all":
            return [tuple([tensor.numel() for tensor in side]) for side in (inputs, outputs)]
        if self._op == "all_to_all_single":
            sides = (inputs[0], named["input_split_sizes"]), (outputs[0], named["output_split_sizes"])
            return [_elements(tensor, rows, size) for tensor, rows in sides]
        return []


def is_uneven_list(signature: tuple[Any, ...]) -> bool:
    side = {"reduce_scatter": 1, "all_gather": 2}.get(signature[0])
    return side is not None and len(set(signature[side])) > 1


def _elements(tensor: torch.Tensor, rows: list[int], size: int) -> tuple[int, ...]:
    row = math.prod(tensor.shape[1:])
    return tuple([count * row for count in rows]) or (tensor.numel() // size,) * size


def _global_rank(ranks: tuple[int, ...], index: int | None) -> int:
    # An index out of range is PyTorch's to complain about.
    return ranks[index] if index is not None and 0 <= index < len(ranks) else NONE
