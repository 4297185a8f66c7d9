"""A recording: all that is known of one attempt of one job, at one moment.

Ranks are global. Times are nanoseconds since the epoch on the monitor's clock, and 0 when unknown.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbflight.protocol.states import RankState
from nbflight.recording.backends import Traits, traits
from nbflight.recording.control_flow import Branch, Outline
from nbflight.recording.evidence import Evidence, evidence_of
from nbflight.recording.user_code import is_in_debugger
from nbflight.recording.values import Values
from nbflight.text.places import cell_number

Table = NDArray[Any]
Shape = tuple[int, ...]
NONE = -1  # In a column: no such rank, stack or batch.
SETUP = "setup"  # The backend of the stand-in groups that hold the calls which make groups.
RAW_NCCL = "raw nccl"  # The backend of communicators that are used without PyTorch or CuPy.
UNRECORDED, UNABORTABLE, LIMIT_ENDED = "unrecorded", "unabortable", "limit_ended"  # Kinds of Mark.
NOTICE, NOTICE_ENDED, STUCK, FREED = "notice", "notice_ended", "stuck", "freed"  # More kinds of Mark.
ALL_TOPICS, DIFFERENCES, LOSSES = range(3)  # What a notice is about.

# One row for each operation, sorted by rank and then id.
OPERATION = np.dtype(
    [
        ("rank", "<i4"),
        ("id", "<i8"),  # Counts up in the order in which the rank issued its operations.
        ("group", "<i4"),  # Index into Recording.groups.
        # From 1. Collectives count within the group; send and recv within their group, sender,
        # receiver and tag. 0 when unknown.
        ("seq", "<i8"),
        ("signature", "<i4"),  # Index into Recording.signatures.
        ("stack", "<i4"),  # Index into Recording.stacks, or NONE.
        ("batch", "<i8"),  # The id of the first operation of its batch, or NONE.
        ("state", "u1"),  # OpState
        ("flags", "u1"),  # OpFlag
        ("issued_ns", "<i8"),
        ("started_ns", "<i8"),
        ("ended_ns", "<i8"),
        ("gpu_ns", "<i8"),
    ]
)

# How far each rank has come, also where the operations themselves are no longer held.
PROGRESS = np.dtype(
    [
        ("rank", "<i4"),
        ("group", "<i4"),
        ("sender", "<i4"),  # Sender and receiver are NONE for the group's collectives.
        ("receiver", "<i4"),
        ("tag", "<i8"),
        ("issued", "<i8"),  # The highest seq issued.
        ("completed", "<i8"),  # The highest seq seen to complete, or NONE when unknown.
    ]
)


class Frame(NamedTuple):
    file: str  # A path, or "<cell 5>" for the notebook cell with that execution count.
    line: int
    function: str
    source: str = ""

    @property
    def cell(self) -> int | None:
        return cell_number(self.file)


Stack = tuple[Frame, ...]  # Innermost first.


class Scope(NamedTuple):
    """Summaries of the variables of one frame, by names such as ``step`` and ``self.stopping``."""

    frame: Frame
    values: dict[str, str]


class Signature(NamedTuple):
    """What an operation was called with. docs/file-format.md lists the names of operations."""

    op: str
    input_shapes: tuple[Shape, ...] = ()
    output_shapes: tuple[Shape, ...] = ()
    input_dtypes: tuple[str, ...] = ()  # As in torch: "float32".
    output_dtypes: tuple[str, ...] = ()
    reduce_op: str = ""  # "sum", "max", ...; empty when there is none or it is unknown.
    root: int = NONE
    peer: int = NONE  # Of send and recv. NONE for a recv from any rank.
    tag: int = 0
    # Of all_to_all: elements sent to, and expected from, each member in the group's order.
    input_splits: tuple[int, ...] = ()
    output_splits: tuple[int, ...] = ()
    members: tuple[int, ...] = ()  # Of new_group: the ranks asked for.

    def route(self, rank: int) -> tuple[int, int, int]:
        """The sender, receiver and tag under which ``rank`` counts this call in the progress table."""
        ends = {"send": (rank, self.peer, self.tag), "recv": (self.peer, rank, self.tag)}
        return ends.get(self.op, (NONE, NONE, 0))


class Group(NamedTuple):
    """One incarnation of a process group. Making it again, or an abort, gives another with the same name."""

    name: str
    description: str = ""
    ranks: tuple[int, ...] = ()  # In the group's own order. Empty when unknown.
    backend: str = ""  # "nccl", "gloo", "cupy", SETUP, ...
    timeout_s: float = 0.0
    epoch: int = 0  # How many aborts came before it.
    generation: int = 0  # How many worlds were destroyed before it.

    @property
    def traits(self) -> Traits:
        return traits(self.backend)


@dataclass
class Rank:
    rank: int
    recorded: bool = True  # False when it left no dump or no ring.
    host: str = ""
    pid: int = 0
    library: str = ""  # "torch 2.11.0, NCCL 2.28.9"
    device: str = ""
    state: RankState = RankState.UNKNOWN
    since_ns: int = 0
    detail: str = ""  # The exception's last line, "killed by SIGKILL", ... Only for people to read.
    ended: bool = False  # Its process is gone.
    cell: int = 0  # The latest cell that it began or was left out of; 0 outside a notebook's ranks.
    stack: Stack = ()  # Where it is: where it raised, or holds the GIL, in those states.
    native_stack: Stack = ()
    locals: dict[str, str] = field(default_factory=dict)  # Summaries, from the frame that raised.
    heartbeat_ns: int = 0
    lost: int = 0  # Operations that its ring overwrote before they were read.
    gpu_memory: int = 0  # Bytes.
    gpu_memory_total: int = 0
    gpu_use: int = NONE  # Percent.
    error_type: str = ""  # The class of the exception that it raised, without its module.
    returncode: int | None = None  # As subprocess gives it: minus the number of a signal that killed it.
    # From when until when it was last seen making progress without issuing an operation.
    moving_since_ns: int = 0
    moved_ns: int = 0
    # From its latest snapshot, which it takes when it stops issuing operations.
    scopes: tuple[Scope, ...] = ()  # Of the user's frames, innermost first.
    branches: tuple[Branch, ...] = ()
    trail_until: int = NONE  # Its branches are known up to the operation with this id. NONE if they are not.
    worker_stack: Stack = ()  # Where the DataLoader worker that it waits for is stuck.
    values: Values | None = None  # None if its values are not checked.

    @property
    def is_paused(self) -> bool:
        """True if it is waiting at a debugger's prompt."""
        return self.state is RankState.RUNNING and not self.ended and is_in_debugger(self.stack)

    @property
    def was_interrupted(self) -> bool:
        """True if an interrupt ended its cell. ``stack`` is then where it was at that time."""
        return self.state is RankState.IDLE and self.error_type == KeyboardInterrupt.__name__


class Change(NamedTuple):
    """A rank entered a state."""

    time_ns: int
    rank: int
    state: RankState
    detail: str = ""
    cell: int = 0
    stack: Stack = ()
    error_type: str = ""
    returncode: int | None = None


class Mark(NamedTuple):
    """A moment on the timeline.

    ``cell``: number is the execution count, text the front end's id of the cell. ``dump``: text is
    the reason. ``abort``: number is the epoch that it begins. ``gap``: number operations of the
    rank were overwritten unread. ``graph``: the rank captured operations into a CUDA graph whose replays
    cannot be seen. ``off``: the rank's recorder switched itself off, so its later operations are unknown.
    ``unrecorded`` and ``unabortable``: text names what the rank cannot record or may not be able to
    abort, until a ``limit_ended`` of the same rank and number. ``notice``: text is something that the user
    must see to, and number its topic. It stands until a ``notice_ended`` for that topic or for all.
    ``stuck``: text says why an abort could not free the rank. It stands until the rank is marked ``freed``.
    """

    time_ns: int
    kind: str
    text: str = ""
    number: int = 0
    rank: int = NONE


@dataclass
class Job:
    id: str = ""
    name: str = ""
    attempt: int = 0  # Elastic restarts before this one.
    source: str = "nbflight"  # Or "pytorch", "log" or "scan". Recording.evidence says what follows.
    taken_ns: int = 0  # 0 for PyTorch's dumps, which do not say.
    stall_after_s: float = 5.0
    reason: str = ""  # Why it was dumped.
    notes: list[str] = field(default_factory=list)  # What is left out or unreadable, in sentences.


@dataclass(repr=False, eq=False)
class Recording:
    """Public: ``world_size``, ``diagnose()`` and ``to_pandas()``. The fields may change."""

    job: Job
    ranks: list[Rank]  # Every rank of the world, in order.
    groups: list[Group] = field(default_factory=list)
    signatures: list[Signature] = field(default_factory=list)
    stacks: list[Stack] = field(default_factory=list)
    operations: Table = field(default_factory=lambda: np.zeros(0, OPERATION))
    progress: Table = field(default_factory=lambda: np.zeros(0, PROGRESS))
    changes: list[Change] = field(default_factory=list)  # By time.
    marks: list[Mark] = field(default_factory=list)  # By time.
    outlines: dict[str, Outline] = field(default_factory=dict)  # By file.
    parameters: dict[str, tuple[str, ...]] = field(default_factory=dict)  # Their names, by ``Model.names``.

    @property
    def world_size(self) -> int:
        return len(self.ranks)

    @property
    def evidence(self) -> Evidence:
        """What the source of this recording can tell."""
        return evidence_of(self.job.source, self.job.taken_ns)

    @property
    def epoch(self) -> int:
        """The number of aborts so far. Faults in the groups of earlier epochs are over."""
        return max((mark.number for mark in self.marks if mark.kind == "abort"), default=0)

    # These two look their functions up by name because the model imports nothing above itself.

    def diagnose(self) -> Any:
        """The status of the job and one finding for each root cause."""
        return import_module("nbflight.diagnosis.verdict").diagnose(self)

    def to_pandas(self) -> Any:
        """A DataFrame with one row for each operation of each rank."""
        return import_module("nbflight.formats.dataframe").to_dataframe(self)

    def __repr__(self) -> str:
        return f"<Recording of {self.world_size} ranks, {len(self.operations):,} operations>"
