"""Sees the waits and batches of functional collectives, which compiled code and DTensor use.

They issue their operations through the c10d operators, where the tap records them. But they wait, and
open a batch, in C++.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from nbflight.rank.pytorch.private import c10d

if TYPE_CHECKING:
    from nbflight.rank.pytorch.world import World

Kernel = Callable[..., Any]
CurrentWorld = Callable[[], "World | None"]
NAMESPACE = "_c10d_functional"


def _wait_tensor(operator: c10d.Operator, current: CurrentWorld) -> Kernel:
    def wait_tensor(keys: torch.DispatchKeySet, tensor: torch.Tensor) -> Any:
        world = current()
        if world is None or not world.works.by_address:
            return operator.pass_on(keys, (tensor,))
        pending = world.works.by_address.get(c10d.address_of(tensor))
        return world.works.wait(pending, operator.pass_on, keys, (tensor,))

    return wait_tensor


def _wait_tensors(operator: c10d.Operator, current: CurrentWorld) -> Kernel:
    wait_tensor = _wait_tensor(c10d.Operator(NAMESPACE, "wait_tensor"), current)

    def wait_tensors(keys: torch.DispatchKeySet, tensors: list[torch.Tensor]) -> Any:
        if (world := current()) is not None:
            world.session.recorder.take_over()
            for tensor in tensors:  # One by one, so that the one which hangs is known.
                if c10d.address_of(tensor) in world.works.by_address:
                    wait_tensor(keys, tensor)
        return operator.pass_on(keys, (tensors,))

    return wait_tensors


def _transfers(operator: c10d.Operator, current: CurrentWorld) -> Kernel:
    """Links each send or recv to the tensor that it returns, since the program waits on that tensor."""

    def transfers(keys: torch.DispatchKeySet, *arguments: Any) -> Any:
        world = current()
        if world is None:
            return operator.pass_on(keys, arguments)
        with world.works.collecting() as issued:
            result = operator.pass_on(keys, arguments)
        for tensor, pending in zip(result if isinstance(result, list) else [result], issued, strict=False):
            world.works.alias(c10d.address_of(tensor), pending)
        return result

    return transfers


def _batch(operator: c10d.Operator, current: CurrentWorld) -> Kernel:
    unbatched = _transfers(operator, current)

    def batch(keys: torch.DispatchKeySet, *arguments: Any) -> Any:
        world = current()
        kinds, peers, tags, tensors, group_name = arguments
        if world is not None and tensors and tensors[0].is_cuda:
            group = c10d.group_named(group_name)
            if world.batching_issuer(group, tensors[0].device) is not None:
                return issue_batch(world, group, kinds, peers, tags, tensors)
        return unbatched(keys, *arguments)

    return batch


def issue_batch(
    world: World, group: Any, kinds: list[str], peers: list[int], tags: list[int], tensors: list[torch.Tensor]
) -> list[torch.Tensor]:
    """Does what ``batch_p2p_ops`` does, through methods that are tapped and routed to a rebuilt group."""
    device = tensors[0].device
    calls = [{"isend": group.send, "irecv": group.recv}[kind] for kind in kinds]
    with world.works.collecting() as issued, c10d.batch(group, device) as batch:
        for call, tensor, peer, tag in zip(calls, tensors, peers, tags, strict=True):
            call([tensor], peer, tag)
    results = [
        each.new_empty(0) if kind == "isend" else each for kind, each in zip(kinds, tensors, strict=True)
    ]
    for result in results:
        for work in batch.works:
            c10d.register_work(result, work)
        for pending in issued:
            world.works.alias(c10d.address_of(result), pending)
    return results


KERNELS: dict[str, Callable[[c10d.Operator, CurrentWorld], Kernel]] = {
    "wait_tensor": _wait_tensor,
    "wait_tensors": _wait_tensors,
    "isend": _transfers,
    "irecv": _transfers,
    "batch_p2p_ops": _batch,
}
