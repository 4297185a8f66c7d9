"""The three busiest calls go from Python straight to the backend, when the dispatcher would add nothing.

Going from C++ to Python and back is most of what the tap on the dispatcher costs.
"""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

import torch
from torch.distributed import ProcessGroup

from nbflight.rank.definitions import COLLECTIVES
from nbflight.rank.patch_registry import Patch
from nbflight.rank.patches import Wrapper
from nbflight.rank.pytorch.backends.groups import watched
from nbflight.rank.pytorch.private import c10d
from nbflight.rank.pytorch.private.c10d import OPTIONS, REDUCE_OPS, is_plain, untraced
from nbflight.rank.pytorch.tap.issuer import Issuer

_hooked: list[bool] = []  # Not empty once the program has hooks of its own, which the fast path would miss.


def _issuer(group: object, tensor: torch.Tensor, options: object) -> Issuer | None:
    """None if the call must go through the dispatcher."""
    known = watched.get(group)
    if known is None or _hooked or type(options) not in OPTIONS or not is_plain(tensor):
        return None
    return known.fast_issuers.get("cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else "")


def _all_reduce(original: Any) -> Any:
    def allreduce(group: ProcessGroup, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) == 2 and not keywords:
            tensors, options = arguments
            if (
                type(tensors) is list
                and len(tensors) == 1
                and (issuer := _issuer(group, tensors[0], options))
            ):
                tensor = tensors[0]
                shapes = (tensor.shape,)
                dtypes = (tensor.dtype,)
                signature = ("all_reduce", shapes, shapes, dtypes, dtypes, REDUCE_OPS[hash(options.reduceOp)])
                if (checks := issuer.world.checks) is not None:
                    checks.note_collective(issuer, signature, tensor, sys._getframe())
                call = (signature, COLLECTIVES, options.asyncOp, (tensor.data_ptr(),))
                issue = partial(issuer.router.call_backend, c10d.ALL_REDUCE, arguments)
                return issuer.run(call, tensor.get_device(), call[2], issue, False)
        return original(group, *arguments, **keywords)

    return untraced(allreduce)


def _input_to_output(op: str, method: str, original: Any) -> Any:
    def input_to_output(group: ProcessGroup, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) == 3 and not keywords:
            output, given, options = arguments
            if (issuer := _issuer(group, output, options)) and is_plain(given):
                reduce_op = REDUCE_OPS[hash(options.reduceOp)] if op == "reduce_scatter_tensor" else ""
                signature = (op, (given.shape,), (output.shape,), (given.dtype,), (output.dtype,), reduce_op)
                if (checks := issuer.world.checks) is not None:
                    checks.note_collective(issuer, signature, given, sys._getframe())
                call = (signature, COLLECTIVES, options.asyncOp, (output.data_ptr(),))
                issue = partial(issuer.router.call_backend, method, arguments)
                return issuer.run(call, output.get_device(), call[2], issue, False)
        return original(group, *arguments, **keywords)

    return untraced(input_to_output)


def _register_hook(original: Any) -> Any:
    def register(group: ProcessGroup, *arguments: Any, **options: Any) -> Any:
        _hooked[:] = [True]
        return original(group, *arguments, **options)

    return register


WRAPPERS: dict[Patch, Wrapper] = {
    Patch.ALL_REDUCE: _all_reduce,
    Patch.ALL_GATHER: partial(_input_to_output, "all_gather_into_tensor", c10d.ALL_GATHER),
    Patch.REDUCE_SCATTER: partial(_input_to_output, "reduce_scatter_tensor", c10d.REDUCE_SCATTER),
    Patch.REGISTER_HOOK: _register_hook,
}
