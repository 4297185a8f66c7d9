"""Reads the arguments of a CuPy communicator's methods."""

from __future__ import annotations

from typing import Any

from nbflight.rank.definitions import COLLECTIVES, Channel
from nbflight.recording.model import NONE

# Each method's name in a recording, and its parameters.
METHODS = {
    "allReduce": ("all_reduce", "sendbuf recvbuf count datatype op stream"),
    "reduce": ("reduce", "sendbuf recvbuf count datatype op root stream"),
    "broadcast": ("broadcast", "sendbuff recvbuff count datatype root stream"),
    "bcast": ("broadcast", "buff count datatype root stream"),
    "reduceScatter": ("reduce_scatter_tensor", "sendbuf recvbuf recvcount datatype op stream"),
    "allGather": ("all_gather_into_tensor", "sendbuf recvbuf count datatype stream"),
    "send": ("send", "sendbuf count datatype peer stream"),
    "recv": ("recv", "recvbuf count datatype peer stream"),
}
# ncclDataType_t and ncclRedOp_t.
_DTYPES = dict(enumerate(["int8", "uint8", "int32", "uint32", "int64", "uint64"]))
_DTYPES |= dict(enumerate(["float16", "float32", "float64", "bfloat16"], 6))
_REDUCE_OPS = dict(enumerate(["sum", "product", "max", "min", "avg"]))


def read(
    op: str, named: dict[str, Any], ranks: tuple[int, ...], rank: int
) -> tuple[tuple[Any, ...], Channel, tuple[int, ...]]:
    """The signature, the channel and the addresses written. NCCL sees counts, so shapes are flat."""
    count = int(named.get("count", named.get("recvcount", 0)))
    dtype = _DTYPES.get(named["datatype"], str(named["datatype"]))
    given = () if op == "recv" else ((count * len(ranks) if op == "reduce_scatter_tensor" else count,),)
    taken = () if op == "send" else ((count * len(ranks) if op == "all_gather_into_tensor" else count,),)
    root, peer = (
        dict(enumerate(ranks)).get(named[key], NONE) if key in named else NONE for key in ("root", "peer")
    )
    reduce_op = _REDUCE_OPS.get(named.get("op", NONE), "")
    signature = (op, given, taken, (dtype,) * len(given), (dtype,) * len(taken), reduce_op, root, peer)
    channel = {"send": (rank, peer, 0), "recv": (peer, rank, 0)}.get(op, COLLECTIVES)
    return signature, channel, tuple(named[key] for key in ("recvbuf", "recvbuff", "buff") if key in named)
