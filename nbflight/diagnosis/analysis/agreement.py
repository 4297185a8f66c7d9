"""What the calls of one match must agree on, and what may rightly differ."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from nbflight.recording.model import NONE, Shape, Signature
from nbflight.text.phrases import shorten

# Two ways to call what is one operation on the wire.
_FAMILIES = {
    "all_gather_into_tensor": "all_gather",
    "reduce_scatter_tensor": "reduce_scatter",
    "all_to_all_single": "all_to_all",
    "send": "p2p",
    "recv": "p2p",
}
_IN_PLACE = ("all_reduce", "all_reduce_coalesced", "broadcast", "reduce", "p2p")
_GATHERS = ("all_gather", "all_gather_coalesced", "all_gather_into_tensor_coalesced")
_SCATTERS = ("reduce_scatter", "reduce_scatter_tensor_coalesced")
_UNEVEN = ("gather", "scatter", "all_to_all")
ROOTED = ("broadcast", "scatter", "gather", "reduce")
# None of these can end on one rank before all have called it.
_SYNCHRONISING = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier", "monitored_barrier")


class Terms(NamedTuple):
    """The parts of a signature that must be equal on all ranks, most important first."""

    operation: str
    size: tuple[int, ...] = ()
    dtype: tuple[str, ...] = ()
    reduce_op: str = ""
    root: int = NONE
    members: tuple[int, ...] = ()


def family(op: str) -> str:
    return _FAMILIES.get(op, op)


def synchronises(op: str) -> bool:
    return op.startswith(_SYNCHRONISING)


@lru_cache(maxsize=16_384)
def terms(signature: Signature) -> Terms:
    name = family(signature.op)
    if name not in (*_IN_PLACE, *_GATHERS, *_SCATTERS, *_UNEVEN):
        return Terms(name, members=tuple(sorted(signature.members)))
    counts = [prod(shape) for shape in _shared_shapes(signature)]
    # A list of equal tensors matches one flat tensor. An uneven list is the same list on every rank.
    size = (sum(counts),) if len(set(counts)) == 1 else tuple(counts)
    return Terms(name, size, _dtypes(signature), signature.reduce_op, signature.root)


def _shared_shapes(signature: Signature) -> tuple[Shape, ...]:
    name = family(signature.op)
    if name in _GATHERS:
        return signature.output_shapes
    if name == "gather":  # Only the root has a list, but all pass a tensor of one size.
        return signature.input_shapes[:1]
    return () if name in _UNEVEN else signature.input_shapes or signature.output_shapes


def _dtypes(signature: Signature) -> tuple[str, ...]:
    """Where a rank has no tensor to pass, a dump may hold an empty stand-in of any dtype."""
    has_input = any(map(prod, signature.input_shapes)) or not any(map(prod, signature.output_shapes))
    return tuple(sorted(set(signature.input_dtypes * has_input or signature.output_dtypes)))


def first_difference(sides: Sequence[Terms]) -> str:
    return next(name for name in Terms._fields if len({getattr(side, name) for side in sides}) > 1)


def describe_term(signature: Signature, name: str) -> str:
    """The call's value of the field ``name`` of Terms, in words: ``shape [8]``, ``root 0``."""
    if name == "size":
        is_even_gather = family(signature.op) in _GATHERS and len(terms(signature).size) == 1
        shapes = (signature.input_shapes if is_even_gather else ()) or _shared_shapes(signature)
        return shorten(f"shape {', '.join(str(list(shape)) for shape in shapes[:8])}", 80)
    return {
        "dtype": " and ".join(_dtypes(signature)),
        "reduce_op": f"reduce op {signature.reduce_op}",
        "root": f"root {signature.root}",
        "members": shorten(f"ranks {list(signature.members[:64])}", 80),
    }[name]


class BadSplit(NamedTuple):
    sender: int
    receiver: int
    sent: int
    expected: int


def bad_splits(members: Sequence[int], signatures: Mapping[int, Signature]) -> list[BadSplit]:
    """The pairs of an all_to_all in which one rank sends another amount than the other expects."""
    known = [
        (place, rank, signatures[rank])
        for place, rank in enumerate(members)
        if rank in signatures
        and len(signatures[rank].input_splits) == len(signatures[rank].output_splits) == len(members)
    ]
    return [
        BadSplit(sender, receiver, sends.input_splits[to], expects.output_splits[origin])
        for origin, sender, sends in known
        for to, receiver, expects in known
        if sends.input_splits[to] != expects.output_splits[origin]
    ]


def is_balanced(members: Sequence[int], signatures: Mapping[int, Signature]) -> bool:
    """Whether nothing shows that an all_to_all's ranks send other amounts than they expect."""
    calls = [signatures[rank] for rank in members if rank in signatures]
    if any(call.input_splits for call in calls):
        sent = list(zip(*(call.input_splits for call in calls), strict=False))
        return sent == [call.output_splits for call in calls] or not bad_splits(members, signatures)
    # The oldest dumps, which have no dtypes, hold only the first tensor of a list.
    is_complete = len(calls) == len(members) and all(
        call.input_dtypes and call.output_dtypes for call in calls
    )
    return not is_complete or not sum(map(surplus, calls))


def surplus(signature: Signature) -> int:
    """Elements sent less elements expected. Over all the ranks of an all_to_all it sums to 0."""
    return sum(map(prod, signature.input_shapes)) - sum(map(prod, signature.output_shapes))
