"""The JSON that a browser is sent and sends. scripts/typescript-types turns this module into TypeScript.

Nanoseconds since the epoch do not fit a JavaScript number, so times are milliseconds after
``Update.origin``. An unknown time is None, or NaN in a column.
"""

from __future__ import annotations

from typing import Literal, TypedDict

from nbflight.diagnosis.findings import FindingJson, WaitJson
from nbflight.diagnosis.headline import Headline
from nbflight.job.messages import AbortReport, JobOverview
from nbflight.protocol.inspection import Inspected
from nbflight.protocol.states import RankState

# The columns of the table of operations, with their NumPy types. Groups, signatures and stacks are
# indices into the entries that the browser has been sent.
COLUMNS = {
    "rank": "<i4",
    "id": "<f8",
    "seq": "<f8",
    "issued": "<f8",
    "started": "<f8",
    "ended": "<f8",
    "gpu": "<f8",
    "group": "<i4",
    "signature": "<i4",
    "stack": "<i4",
    "state": "u1",
    "flags": "u1",
}


class Frame(TypedDict):
    file: str
    line: int
    function: str
    source: str
    place: str  # "cell 5, line 12"
    cell: int | None
    user: bool  # It is in the user's code, and not in a library.


class Group(TypedDict):
    name: str
    label: str
    ranks: list[int]
    backend: str


class Signature(TypedDict):
    """What an operation was called with. Calls that agree in all that they must have one `agreement`."""

    op: str
    input_shapes: list[list[int]]
    output_shapes: list[list[int]]
    input_dtypes: list[str]
    output_dtypes: list[str]
    reduce_op: str
    root: int
    peer: int
    tag: int
    input_splits: list[int]
    output_splits: list[int]
    members: list[int]
    agreement: int


Entry = Group | Signature | list[Frame]


class Finding(FindingJson):
    """`frames` has one frame for each of `locations`, and `cause_frames` for the cause and its `related`."""

    since: float | None
    frames: list[Frame]
    cause_frames: list[Frame]


class Wait(WaitJson):
    since: float | None
    group_label: str


class Diagnosis(TypedDict):
    status: str
    headline: Headline
    notices: list[str]
    findings: list[Finding]
    waits: list[Wait]
    notes: list[str]


class RankInfo(TypedDict):
    """`stack` and `native` are indices into `States.stacks`."""

    state: RankState | Literal["unrecorded", "paused"]
    since: float | None
    detail: str
    stack: int
    native: int
    locals: dict[str, str]


class States(TypedDict):
    ranks: list[RankInfo]
    stacks: list[list[Frame]]


class Moment(TypedDict):
    """The ranks' states and the diagnosis at one time. A GPU is bytes used, bytes in all, percent busy."""

    at: float
    states: States
    gpus: list[tuple[int, int, int]]
    diagnosis: Diagnosis


class JobInfo(TypedDict):
    """PyTorch's dumps do not say when they were taken, so `has_dump_time` is false for them."""

    name: str
    attempt: int
    has_dump_time: bool
    reason: str


class Process(TypedDict):
    host: str
    pid: int
    library: str
    device: str


class Mark(TypedDict):
    time: float | None
    kind: str
    text: str
    number: int
    rank: int


class StateInterval(TypedDict):
    """A time during which a rank was in an abnormal state, such as suspended."""

    rank: int
    state: RankState
    start: float
    end: float | None


class GradientNorms(TypedDict):
    """One rank's, by backward pass. A norm is None where it was NaN or inf."""

    rank: int
    cell: int
    is_local: bool  # They are from before the gradients were reduced.
    steps: list[int]
    times: list[float]
    norms: list[float | None]


class Sections(TypedDict, total=False):
    """The parts of an update that are sent only when they have changed."""

    job: JobInfo
    processes: list[Process]
    marks: list[Mark]
    intervals: list[StateInterval]
    states: States
    gpus: list[tuple[int, int, int]]
    diagnosis: Diagnosis
    gradients: list[GradientNorms] | None  # None if values are not checked.
    variables: Inspected | None  # None for a running job, which is asked instead.
    overview: JobOverview | None  # None for a file.


class Position(TypedDict):
    """The first id of each rank that was not sent, and the rank, id, state and flags of open operations."""

    next: list[int]
    open: list[tuple[int, int, int, int]]


class Cursor(Position):
    """What a browser already has. It sends this back unchanged to get the next update."""

    token: str
    entries: int
    digests: dict[str, int]


class Update(TypedDict):
    """`operations` and `heartbeats` are little-endian arrays in base64."""

    cursor: Cursor
    reset: bool  # The browser must forget all earlier updates.
    live: bool
    origin: float  # Milliseconds since the epoch.
    now: float
    limit: int  # How many operations of each rank the browser keeps.
    total: int
    entries: list[Entry]
    operations: dict[str, str]
    heartbeats: str
    sections: Sections


class Query(TypedDict, total=False):
    """With `at` the answer is a Moment, and otherwise an Update. `path` names a file on the server."""

    cursor: Cursor | None
    at: float
    path: str


class InspectQuery(TypedDict):
    expression: str
    frame: int


class Export(TypedDict):
    """The data in an HTML export."""

    update: Update
    moments: list[Moment]


class UnrecordedJob(TypedDict):
    """Ranks that were started without nbflight, and can be scanned."""

    name: str
    pids: list[int]


class JobList(TypedDict):
    """The running jobs and those that have ended lately, oldest first."""

    jobs: list[JobOverview]
    unrecorded: list[UnrecordedJob]


class Card(TypedDict):
    """What a cell shows of the faults that appear while it runs. `marks` has the ids of their cells."""

    job: str
    epoch: int
    diagnosis: Diagnosis
    marks: list[Mark]


class SavedView(TypedDict):
    """Stands in a notebook beside the widget, and lets JupyterLab show the view with no kernel."""

    job: str
    text: str


class DumpResult(TypedDict):
    path: str


class CommandResults(TypedDict):
    """What each of the view's buttons gets back."""

    dump: DumpResult
    abort: AbortReport
    dismiss: None


class ErrorReply(TypedDict):
    message: str


class WidgetRequest(TypedDict):
    """From the widget to its kernel. "hello" says whether the widget needs the kernel to push updates."""

    request: str
    name: Literal["view", "hello", "dump", "abort", "dismiss", "inspect"]
    query: Query
    inspect: InspectQuery | None
    needs_pushes: bool


class KernelMessage(TypedDict, total=False):
    """From the kernel to its widget: the reply to a request, a numbered update, or the job's end."""

    request: str
    result: object
    error: str
    update: Update
    serial: int
    ended: bool
