"""The JSON that a rank and its monitor exchange through the ring file.

Times are ``time.time_ns()`` on the rank's host. JSON turns an enum into its string and a tuple into a list,
so a reader converts an enum before it compares it with ``is``.
"""

from __future__ import annotations

from typing import Literal, TypedDict

from nbflight.protocol.abort import AbortOrder, AbortProgress
from nbflight.protocol.inspection import Inspection
from nbflight.protocol.states import RankState

FrameRow = tuple[str, int, str, str]  # File, line, function and source.
StackRows = list[FrameRow]  # Innermost first.
# The group's position in the log, sender, receiver, tag, and the highest sequence number issued.
ProgressRow = tuple[int, int, int, int, int]


class About(TypedDict):
    """Who a rank is. It adds its heartbeat thread, library and GPU when it has them."""

    rank: int
    world_size: int
    attempt: int  # Elastic restarts before this process.
    host: str
    pid: int
    started: float  # psutil's creation time of the process, which tells a reused pid.
    library: str  # "torch 2.11.0, NCCL 2.28.9"
    tap: str  # "compiled", or "Python, because ...". Empty without PyTorch.
    plugin: str  # NCCL's profiler plugin: "on", or "off, because ...". Empty without a GPU.
    device: str  # "cuda:0" or "cpu"
    gpu: str  # The GPU's UUID, or "".
    pipe: str  # The named pipe that the monitor serves for it, or "".
    heartbeat_thread: int  # The thread's native id.
    abort_signal: int  # The signal that makes its main thread read an abort's order, or 0.


class RankStatus(TypedDict):
    """What a rank is doing. It writes this on each change of state, and each second while its stack moves."""

    state: RankState  # RUNNING, IDLE, RAISED or EXITED. The monitor works out the others.
    since_ns: int
    detail: str  # The last line of its exception.
    error_type: str  # The class of that exception, without its module. When IDLE, that of an interrupt.
    cell: int
    stack: StackRows  # Where the main thread is, or where it raised or was interrupted.
    moving_since_ns: int  # From when until when it was last seen making progress without any operation.
    moved_ns: int
    locals: dict[str, str]
    digests: dict[str, str]  # "<key's id>:<HMAC>" of each hidden string in locals. No recording holds them.
    threads: dict[str, int | None]  # Native ids by Python's ids, main thread first, without nbflight's own.
    progress: list[ProgressRow]
    gpu_memory: int  # Bytes that its allocator had reserved at the last cell or a recent optimizer step.
    error: str  # An asynchronous error or a timeout in this epoch, or "".
    breaks_group: bool  # That error leaves its group unusable until an abort.
    abort: AbortProgress | None


def blank_about(rank: int, world_size: int) -> About:
    return About(
        rank=rank,
        world_size=world_size,
        attempt=0,
        host="",
        pid=0,
        started=0,
        library="",
        tap="",
        plugin="",
        device="",
        gpu="",
        pipe="",
        heartbeat_thread=0,
        abort_signal=0,
    )


def blank_status() -> RankStatus:
    """That of a rank which has not written one yet."""
    return RankStatus(
        state=RankState.RUNNING,
        since_ns=0,
        detail="",
        error_type="",
        cell=0,
        stack=[],
        moving_since_ns=0,
        moved_ns=0,
        locals={},
        digests={},
        threads={},
        progress=[],
        gpu_memory=0,
        error="",
        breaks_group=False,
        abort=None,
    )


class Orders(TypedDict, total=False):
    """What the monitor wants of a rank now.

    It is a state and not a queue, so that a suspended rank or a restarted monitor has missed nothing.
    """

    abort: AbortOrder


class Question(TypedDict):
    """What the monitor asks of the ranks. Without ``inspect``, it asks for a fresh Snapshot."""

    number: int
    asked_ns: int
    inspect: Inspection | None


class Snapshot(TypedDict):
    """What a rank knows of how it came to where it is. The lists hold the tuples of ``recording``."""

    question: int  # The latest that it had read.
    operations: int  # How many it had issued.
    scopes: list[tuple[FrameRow, dict[str, str]]]
    branches: list[tuple[object, ...]] | None  # None if they are not recorded.
    worker_stack: StackRows


class ValueWindow(TypedDict):
    """The latest of what a rank's value checks have seen."""

    rows: tuple[object, ...]  # The fields of ``recording.values.Values``.


class GroupEntry(TypedDict):
    """Defines a group. Equal fields on two ranks mean the same group."""

    type: Literal["group"]
    fields: dict[str, object]  # Those of ``recording.model.Group``.


class SignatureEntry(TypedDict):
    type: Literal["signature"]
    fields: dict[str, object]  # Those of ``recording.model.Signature`` that differ from their defaults.


class StackEntry(TypedDict):
    type: Literal["stack"]
    frames: StackRows


class ChangeEntry(TypedDict):
    """The rank has entered a state. The fields are those of its status."""

    type: Literal["change"]
    time_ns: int
    state: RankState
    detail: str
    error_type: str
    cell: int
    stack: StackRows


class MarkEntry(TypedDict):
    """The fields are those of ``recording.model.Mark``."""

    type: Literal["mark"]
    time_ns: int
    kind: str
    text: str
    number: int


class CellEntry(TypedDict):
    """A cell's masked source. The monitor cannot ask a rank for the line that holds its GIL."""

    type: Literal["cell"]
    file: str  # The name under which IPython compiled it.
    name: str  # "<cell 5>"
    lines: list[str]


class OutlineEntry(TypedDict):
    type: Literal["outline"]
    file: str
    statements: list[tuple[object, ...]]  # Those of ``recording.control_flow``. They add to earlier ones.


class ParametersEntry(TypedDict):
    """The names of the parameters whose digests a ``recording.values.Step`` has."""

    type: Literal["parameters"]
    key: str
    names: list[str]


# A definition is written again after the log has moved on by a quarter, so it can have several positions.
Definition = GroupEntry | SignatureEntry | StackEntry
LogEntry = Definition | ChangeEntry | MarkEntry | CellEntry | OutlineEntry | ParametersEntry
