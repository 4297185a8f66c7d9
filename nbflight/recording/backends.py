"""What each backend is known to do. Ranks, the monitor and the diagnosis ask this, and never test a name."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

# What backends' errors say when another rank is at fault.
TIMED_OUT = re.compile(r"timed out|timeout|failed to pass monitoredBarrier", re.IGNORECASE)
PEER_GONE = re.compile(
    r"gloo/transport|Connection (closed|reset) by|ncclRemoteError|remote process exit|DistNetworkError"
)


@dataclass(frozen=True)
class Traits:
    """The defaults describe a backend of which nothing is known, and so claim nothing."""

    # Its operations run in threads of the host, also those on a GPU's tensors.
    on_host: bool = False
    # Its operations are queued on a device's stream, and synchronous ones on the caller's.
    # A rank's lone sends and receives then run in turn, and their end is seen without a wait.
    on_stream: bool = False
    # Its Python methods do the same as the dispatcher's operators, so the tap may call them instead.
    takes_short_cuts: bool = False
    can_abort: bool = False
    # Ranks meet as the group is made, even if it is bound to no device.
    connects_when_made: bool = False
    # A group's first operation also sets up its transport, which can take many seconds.
    connects_at_first_use: bool = False
    # A lone send or recv makes a communicator for its two ranks, even if the group is bound to a device.
    connects_pairs: bool = False
    # Sizes that differ between ranks kill the process.
    dies_on_size_mismatch: bool = False
    # After one timeout, every later operation on the group raises.
    timeout_breaks_group: bool = False
    # PyTorch's recorder marks its entries as completed late, and also when they have failed.
    dumps_hide_failures: bool = False


_NCCL = Traits(on_stream=True, takes_short_cuts=True, can_abort=True, connects_at_first_use=True)
_NCCL2 = replace(_NCCL, connects_when_made=True, timeout_breaks_group=True)
_KNOWN = {
    "gloo": Traits(
        on_host=True,
        takes_short_cuts=True,
        can_abort=True,
        connects_when_made=True,
        dies_on_size_mismatch=True,
        timeout_breaks_group=True,
        dumps_hide_failures=True,
    ),
    "nccl": _NCCL,
    "nccl2": _NCCL2,
    "nccl-lazy": replace(_NCCL2, connects_pairs=True),
    "raw nccl": Traits(on_stream=True, connects_at_first_use=True),
    "cupy": Traits(on_stream=True, can_abort=True),
    **dict.fromkeys(("ncclx", "rccl", "xccl"), Traits(on_stream=True)),
}
_UNKNOWN = Traits()


def traits(backend: str) -> Traits:
    return _KNOWN.get(backend, _UNKNOWN)
