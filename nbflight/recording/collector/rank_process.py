"""What the collector knows of one ring, and so of the rank process that writes it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Final, Literal

from nbflight.protocol.inspection import Answer
from nbflight.protocol.messages import About, RankStatus, Snapshot, StackRows, blank_status
from nbflight.protocol.states import RankState
from nbflight.recording.collector.tables import to_branch, to_stack
from nbflight.recording.control_flow import Branch
from nbflight.recording.model import NONE, Frame, Rank, Scope, Stack
from nbflight.recording.ring import layout
from nbflight.recording.values import Values

GONE: Final = "gone"
Condition = Literal["", "gil", "stopped", "gone"]  # Empty while the process runs.


def ring_order(name: str, about: About) -> tuple[int, float, int, str]:
    """Sorts rings by attempt and then age. A process that joins again adds a number to the name."""
    return about["attempt"], about["started"], len(name), name


@dataclass
class Health:
    """What its host sees of a rank's process from outside."""

    condition: Condition = ""
    since_ns: int = 0
    detail: str = ""
    returncode: int | None = None
    stack: StackRows = field(default_factory=list)  # The frames of the thread that holds the GIL.
    gpu_use: int = NONE
    gpu_memory_total: int = 0


@dataclass
class RankProcess:
    about: About
    first_id: int  # A restarted rank's operations are numbered on from those of its former ring.
    first_epoch: int = 0  # How many aborts came before its process.
    rank: int = field(init=False)
    status: RankStatus = field(default_factory=blank_status)
    own_state: RankState = RankState.RUNNING
    own_stack: Stack = ()
    health: Health = field(default_factory=Health)
    offset_ns: int = 0  # Add it to a time on the rank's host to get the monitor's.
    heartbeat_ns: int = 0
    watchdog_ns: int = 0
    lost: int = 0
    log_position: int = -1
    defined: dict[str, dict[int, int]] = field(
        default_factory=lambda: {"group": {}, "signature": {}, "stack": {}}
    )
    holder_stack: Stack = ()
    unreachable_ns: int = 0  # Since when its host has been silent.
    is_limited: bool = False  # It comes over a limited link: it may be forged, and it takes no orders.
    switched_off: bool = False  # Its recorder is off, so the ring tells nothing more.
    resumed_ns: int = 0  # When it last left a state that was seen from outside.
    ended_ns: int = 0
    # It was ended because of something else, by its launcher or by nbflight, so its end is no fault
    # and it keeps the state that it had.
    torn_down: bool = False
    # The state last put among the changes by the collector.
    shown: tuple[RankState, str, Stack] | None = None

    answer: Answer | None = None
    values: Values | None = None
    # Of its latest snapshot.
    question: int = 0
    snapshot_id: int = NONE  # The id of its next operation at that time.
    scopes: tuple[Scope, ...] = ()
    branches: tuple[Branch, ...] | None = None
    worker_stack: Stack = ()

    def __post_init__(self) -> None:
        self.rank = self.about["rank"]

    def local_time(self, time_ns: int) -> int:
        return time_ns + self.offset_ns if time_ns else 0

    def set_status(self, status: RankStatus) -> None:
        self.status = status
        self.own_state = RankState(status["state"])
        self.own_stack = to_stack(status["stack"])

    def set_snapshot(self, snapshot: Snapshot) -> None:
        rows = snapshot["branches"]
        self.question = snapshot["question"]
        self.snapshot_id = self.first_id + snapshot["operations"]
        self.scopes = tuple(Scope(Frame(*frame), values) for frame, values in snapshot["scopes"])
        self.branches = None if rows is None else tuple(to_branch(row, self.first_id) for row in rows)
        self.worker_stack = to_stack(snapshot["worker_stack"])

    @property
    def outside_state(self) -> RankState | None:
        """A state that the rank cannot report itself."""
        own = self.own_state
        if own is RankState.EXITED:
            return None
        if self.ended_ns and not self.torn_down:
            # A script that raised is meant to end. A notebook's rank is meant to go on.
            return None if own is RankState.RAISED and not self.status["cell"] else RankState.DEAD
        if self.unreachable_ns and not self.ended_ns:
            return RankState.UNREACHABLE
        return RankState(self.health.condition) if self.health.condition in ("gil", "stopped") else None

    @property
    def state(self) -> RankState:
        return self.outside_state or self.own_state

    @property
    def over(self) -> bool:
        return bool(self.ended_ns) or self.own_state is RankState.EXITED

    @property
    def failed(self) -> bool:
        """Its process has ended, in a way that makes a launcher end the others."""
        return bool(self.ended_ns) and (
            self.own_state is not RankState.EXITED or bool(self.health.returncode)
        )

    def forget_old_definitions(self) -> None:
        """Those that the log has overwritten, a quarter of it at a time."""
        oldest = self.log_position - layout.LOG_BYTES
        for kind, numbers in self.defined.items():
            if next(iter(numbers), oldest) < oldest - layout.LOG_BYTES // 4:
                self.defined[kind] = {
                    position: number for position, number in numbers.items() if position >= oldest
                }

    def _since_and_detail(self) -> tuple[int, str]:
        outside = self.outside_state
        health = self.health
        # A rank can change its state between its last heartbeat and its silence.
        after_ns = max(self.local_time(self.status["since_ns"]), self.resumed_ns) + 1
        if outside is RankState.DEAD:
            # Its last sign of life: its peers can see its sockets close before we see it gone.
            lived_ns = self.ended_ns if health.condition else self.heartbeat_ns or self.ended_ns
            return max(lived_ns, after_ns), health.detail
        if outside is RankState.UNREACHABLE:
            return self.unreachable_ns, f"no word from {self.about['host'] or 'its host'}"
        if outside:
            return max(self.local_time(health.since_ns), after_ns), ""
        detail = self.status["detail"] or (health.detail if self.failed else "")
        return self.local_time(self.status["since_ns"]), detail

    def to_rank(self) -> Rank:
        about = self.about
        status = self.status
        state = self.state
        since_ns, detail = self._since_and_detail()
        return Rank(
            self.rank,
            host=about["host"],
            pid=about["pid"],
            library=about["library"],
            device=about["device"],
            state=state,
            since_ns=since_ns,
            detail=detail,
            ended=bool(self.ended_ns),
            cell=status["cell"],
            # The rank's own stack is from before the GIL was taken, and would blame the wrong line.
            stack=self.holder_stack if state is RankState.GIL else self.own_stack,
            locals=dict(status["locals"]),
            heartbeat_ns=self.heartbeat_ns,
            lost=self.lost,
            gpu_memory=status["gpu_memory"],
            gpu_memory_total=self.health.gpu_memory_total,
            gpu_use=self.health.gpu_use,
            error_type=status["error_type"] if state in (RankState.RAISED, RankState.IDLE) else "",
            returncode=self.health.returncode,
            moving_since_ns=self.local_time(status["moving_since_ns"]),
            moved_ns=self.local_time(status["moved_ns"]),
            scopes=self.scopes,
            branches=self.branches or (),
            worker_stack=self.worker_stack,
            values=self.values,
        )


def compare_strings(processes: Iterable[RankProcess], ranks: list[Rank]) -> None:
    """Add to each hidden string whether other ranks hold the same. The digests stay out of the recording."""
    holders: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    for process in processes:
        for name, text in process.status["digests"].items():
            key_id, _, digest = text.partition(":")
            if name in ranks[process.rank].locals:
                holders[name, key_id][process.rank] = digest
    for (name, _), digests in holders.items():
        outcome = "the same on" if len(set(digests.values())) == 1 else "differs among"
        for rank in digests if len(digests) > 1 else ():
            ranks[rank].locals[name] += f", {outcome} {len(digests)} ranks"
