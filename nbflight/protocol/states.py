"""The states of operations and ranks. Their numbers and names are stored in files: never change one."""

from enum import Enum, IntEnum, IntFlag


class OpState(IntEnum):
    SCHEDULED = 0
    STARTED = 1
    COMPLETED = 2
    FAILED = 3
    ABORTED = 4
    LOST = 5  # The ring overran it while it was open, so its end is unknown.


class OpFlag(IntFlag):
    # Its start can be seen, so SCHEDULED means that it has not begun.
    TIMED = 1
    # The user issued it asynchronously and has not waited for it, so the rank is not blocked by it.
    DETACHED = 2
    # Its end is read off the stream that waited for it, so it may be over while it reads as open.
    END_IS_BOUND = 4
    # nbflight raised instead of issuing it, because a peer's size differs.
    REFUSED = 8
    # The library raised without issuing it (a bad argument), so the rank's next operation has its seq.
    REJECTED = 16
    # It ran in the replay of a CUDA graph, and its times are those of the whole replay.
    REPLAYED = 32


class RankState(str, Enum):
    UNKNOWN = "unknown"  # Nothing says: a PyTorch dump, or a rank that was never heard from.
    RUNNING = "running"  # Waiting is not stored: it is running, with an operation open.
    IDLE = "idle"  # Between cells.
    RAISED = "raised"  # Its cell or its program ended in an exception.
    GIL = "gil"
    STOPPED = "stopped"
    DEAD = "dead"  # The process vanished without saying that it had finished.
    EXITED = "exited"  # Its program came to an orderly end.
    UNREACHABLE = "unreachable"  # Its host's relay is silent.
