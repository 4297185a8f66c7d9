"""What a rank reports after a cell that failed, before its groups are rebuilt, and after that."""

from __future__ import annotations

from typing import Literal, TypedDict

from nbflight.protocol.replicas import Models, RepairDone


class Counts(TypedDict):
    """How far a rank has come. The notebook compares these to see whether the ranks can go on as they are."""

    open: int  # Operations that have not ended.
    broken: bool  # One of its groups has failed or was aborted.
    collectives: dict[str, int]  # The last sequence number in each group.
    sent: dict[str, int]  # By group, receiver and tag.
    received: dict[str, int]
    training: list[int]  # Forward passes, backward passes and optimizer steps in this cell.
    is_mid_pass: bool  # A model was left inside a forward or backward pass.
    has_stopped: bool  # The stop button has stopped it between two steps.


class GroupId(TypedDict):
    name: str
    ranks: list[int]


class Survey(TypedDict):
    """What every rank must know of one rank before the groups are rebuilt."""

    rank: int
    groups: list[GroupId]
    # It has the world that the notebook made, has destroyed it, or has since made its own.
    world: Literal["first", "none", "own"]
    groups_made: int  # PyTorch's count, from which it names new groups.
    gpu_error: str  # Why CUDA is of no more use to this process, or "".
    unsettled: list[str]  # The kind of each DDP model whose buckets are not final yet.
    models: Models
    is_mid_step: bool
    changed_counters: list[str]  # The integers that the cell has changed.


class _OfRank(TypedDict):
    rank: int


class RankReport(_OfRank, total=False):
    """What an abort kept and lost on one rank. A field that is missing or empty does not apply.

    Names are paths from the user's variables. They can hold dictionary keys, which are not masked yet.
    """

    # The rescue of its tensors.
    rescued_bytes: int
    rescue_failure: str  # Why nothing was rescued.
    at_risk: list[str]  # The tensors that this failure concerns.
    unsaved: list[str]  # Tensors for which there was no room or time.

    # Values that cannot be trusted.
    written_addresses: list[int]  # Aborted operations were writing there.
    written: list[str]  # The names for those addresses.
    computed: list[str]  # Tensors that may have been first computed by work queued behind the hang.

    # The training step that was under way.
    undone_steps: int  # Optimizer steps that were only queued.
    half_stepped: bool  # The abort came inside an optimizer's step.
    had_gradients: bool
    awaits_update: bool  # A loss scaler's update() was still to come.
    rewound: bool  # Random state and running statistics were set back to the step's start.
    loaders_ahead: list[str]  # Iterators that have already yielded the step's batch.
    counters_ahead: dict[str, list[int]]  # Each variable's value at that step, and now.
    counters: dict[str, int]  # The integers that the cell has changed on any rank.

    # What the user must set up again.
    graphs_reset: bool
    raw_communicators: list[str]  # The lines that asked for one.
    not_reset: list[str]  # Models, each with its error.
    dropped_groups: list[str]  # Those that some of their ranks lack.
    group_errors: list[str]  # Of groups that could not be rebuilt.
    destroyed_world: list[int]  # The ranks that no longer have the job's first world.

    # The repair, which only a notebook's ranks report.
    repairs: list[RepairDone]
    was_given_model: bool
    models: Models  # As they are afterwards.
