"""The three busiest calls go from Python straight to the backend, when the dispatcher would add nothing.

Going from C++ to Python and back is most of what the tap on the dispatcher costs.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from nbflight.rank.pytorch.backends.groups import watched
from nbflight.rank.pytorch.private import c10d
from nbflight.rank.pytorch.private.c10d import OPTIONS, REDUCE_OPS, is_plain, untraced

_hooked: list[bool] = []  # Not empty once the program has hooks of its own, which a short cut would miss.


def _lane(group: Any, tensor: Any, options: Any) -> Any:
    known = watched.get(group)
    if known is None or _hooked or type(options) not in OPTIONS or not is_plain(tensor):
        return None
    return known.short_cut_lanes.get("cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else "")


def _all_reduce(original: Any) -> Any:
    def allreduce(group: Any, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) == 2 and not keywords:
            tensors, options = arguments
            if type(tensors) is list and len(tensors) == 1 and (lane := _lane(group, tensors[0], options)):
                shapes, dtypes = (tensors[0].shape,), (tensors[0].dtype,)
                signature = ("all_reduce", shapes, shapes, dtypes, dtypes, REDUCE_OPS[hash(options.reduceOp)])
                return lane.perform_plain(signature, tensors[0], c10d.ALL_REDUCE, arguments)
        return original(group, *arguments, **keywords)

    return untraced(allreduce)


def _between(op: str, method: str, original: Any) -> Any:
    def between(group: Any, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) == 3 and not keywords:
            output, given, options = arguments
            if (lane := _lane(group, output, options)) and is_plain(given):
                reduce_op = REDUCE_OPS[hash(options.reduceOp)] if op == "reduce_scatter_tensor" else ""
                signature = (op, (given.shape,), (output.shape,), (given.dtype,), (output.dtype,), reduce_op)
                return lane.perform_plain(signature, output, method, arguments)
        return original(group, *arguments, **keywords)

    return untraced(between)


def _register_hook(original: Any) -> Any:
    def register(group: Any, *arguments: Any, **options: Any) -> Any:
        _hooked[:] = [True]
        return original(group, *arguments, **options)

    return register


# What to wrap each method of ProcessGroup in.
WRAPPERS: dict[str, Callable[[Any], Any]] = {
    c10d.ALL_REDUCE: _all_reduce,
    **dict.fromkeys(c10d.ALL_GATHER, partial(_between, "all_gather_into_tensor", c10d.ALL_GATHER[0])),
    **dict.fromkeys(c10d.REDUCE_SCATTER, partial(_between, "reduce_scatter_tensor", c10d.REDUCE_SCATTER[0])),
    **dict.fromkeys(("register_pre_hook", "register_post_hook"), _register_hook),
}
