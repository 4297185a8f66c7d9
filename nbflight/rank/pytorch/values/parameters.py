"""Sorts the parameters that a rank trains into sets, by the ranks that hold copies of them.

A set keeps no reference to a parameter. A strong one would keep its memory, and PyTorch refuses to swap a
tensor that has a weak one.
"""

from __future__ import annotations

import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, Literal
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.nn.parallel import DistributedDataParallel

from nbflight.masking.message import mask_keys
from nbflight.rank import stacks
from nbflight.rank.insight.frame_variables import variables
from nbflight.rank.pytorch.private import c10d, fsdp, models
from nbflight.rank.pytorch.recovery.inventory import parameters_of
from nbflight.rank.pytorch.recovery.reach import TensorReach
from nbflight.rank.pytorch.values.fingerprints import digest
from nbflight.rank.session import Session
from nbflight.recording.values import NO_LINE, Line

Kind = Literal["ddp", "mesh", "plain", "own"]  # As in a Model. "own" parameters have no copies.
_MAX_OPTIMIZERS = 16
_SAMPLED = 6
_MAX_NAME = 120


@dataclass(eq=False)
class Progress:
    """What has happened to a set since the last abort or repair."""

    steps: int = 0
    cell: int = 0
    steps_in_cell: int = 0
    passes: int = 0  # As in a Model.
    stepped_at: int = -1  # The rank's count of backward passes when its last step began.
    unstepped: int = 0  # Passes of a DDP model that no optimizer has stepped yet.
    exchanges: int | None = None  # The rank's count of exchanges at its first pass.
    # Since its last step:
    forwards: int = 0
    is_reduced: bool = False

    def next_step(self, cell: int) -> int:
        return 1 + self.steps_in_cell * (cell == self.cell)


@dataclass(eq=False)
class ParameterSet:
    identity: str  # The same on every rank that made the same things in the same order.
    kind: Kind
    ranks: tuple[int, ...]
    places: list[int]  # Among its owner's parameters.
    shapes: list[tuple[int, ...]]
    sampled: list[int]  # Places in this set of a few small parameters, which are compared in every step.
    name: str = ""
    names: list[str] = field(default_factory=list)
    bypass: Line = NO_LINE
    was_searched: bool = False  # For that line.
    steps_alone: bool = False
    progress: Progress = field(default_factory=Progress)


@dataclass
class _Owner:
    """A DDP model or an optimizer."""

    identity: str
    ids: list[int] = field(default_factory=list)
    trained: set[int] = field(
        default_factory=set
    )  # Places of the parameters that have ever needed gradients.
    sets: list[ParameterSet] = field(default_factory=list)


Bound = tuple[ParameterSet, Any, list[torch.Tensor]]  # A set with its owner and its parameters.


class Parameters:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._owners: WeakKeyDictionary[Any, _Owner] = WeakKeyDictionary()
        self._made: Counter[str] = Counter()
        self.fsdp_roots: WeakSet[Any] = WeakSet()
        self.shapes: set[tuple[int, ...]] = set()  # Of plain parameters.
        self.largest = 0  # Elements of the largest of those.

    def __bool__(self) -> bool:
        return bool(self._owners)

    def add(self, owner: Any) -> None:
        if owner in self._owners:
            return
        is_ddp = isinstance(owner, DistributedDataParallel)
        if not is_ddp:
            optimizers = [each for each in self._owners if not isinstance(each, DistributedDataParallel)]
            for oldest in optimizers[:-_MAX_OPTIMIZERS]:
                del self._owners[oldest]
        makers = f"{self._session.status.fields['cell']} {is_ddp and c10d.ranks_of(owner.process_group)}"
        self._made[makers] += 1
        self._owners[owner] = _Owner(f"{makers} {self._made[makers]}")

    def sets_of(self, owner: Any) -> list[ParameterSet]:
        """As of the last ``bind``."""
        return self._owners[owner].sets if owner in self._owners else []

    def restart(self) -> None:
        for owner in self._owners.values():
            for each in owner.sets:
                each.progress = Progress()

    def bind(self) -> list[Bound]:
        """All sets, as they are now."""
        owners = list(self._owners.items())
        wrappers = [(it, known) for it, known in owners if isinstance(it, DistributedDataParallel)]
        bound = []
        for owner, known in owners:
            is_ddp = isinstance(owner, DistributedDataParallel)
            parameters = models.reduced_parameters(owner) if is_ddp else parameters_of(owner)
            ids = list(map(id, parameters))
            is_same = ids == known.ids
            trained = known.trained if is_same else set()
            if len(trained) < len(ids):
                trained = trained | {at for at, each in enumerate(parameters) if each.requires_grad}
            if not is_same or trained != known.trained:
                known.ids = ids
                known.trained = trained
                known.sets = self._sort(owner, known, parameters, [it for it, _ in wrappers])
            bound += [(each, owner, [parameters[at] for at in each.places]) for each in known.sets]
        return bound

    def forget_sorting(self) -> None:
        """A new wrapper can take over parameters that an optimizer already has."""
        for owner, known in self._owners.items():
            if not isinstance(owner, DistributedDataParallel) and any(
                it.kind == "plain" for it in known.sets
            ):
                known.ids = []

    def _sort(
        self, owner: Any, known: _Owner, parameters: list[Any], wrappers: list[Any]
    ) -> list[ParameterSet]:
        places: dict[tuple[Kind, tuple[int, ...]], list[int]] = defaultdict(list)
        if isinstance(owner, DistributedDataParallel):
            places["ddp", c10d.ranks_of(owner.process_group) or ()] = sorted(known.trained)
        else:
            reduced = {id(each) for wrapper in wrappers for each in models.reduced_parameters(wrapper)}
            copies: dict[int, tuple[int, ...]] = dict.fromkeys(
                (id(each) for it in wrappers for each in models.ignored_parameters(it)), ()
            )
            copies |= {at: ranks for root in self.fsdp_roots for at, ranks in fsdp.flat_replicas(root)}
            for at in sorted(known.trained):
                if id(parameters[at]) not in reduced:
                    places[self._kind(parameters[at], copies.get(id(parameters[at])))].append(at)
        return [_new_set(known.identity, *key, some, parameters) for key, some in places.items() if some]

    def _kind(self, parameter: Any, ranks: tuple[int, ...] | None) -> tuple[Kind, tuple[int, ...]]:
        ranks = models.replica_ranks(parameter) if ranks is None else ranks
        if ranks is not None:
            return ("mesh", ranks) if len(ranks) > 1 else ("own", ())
        self.shapes.add(tuple(parameter.shape))
        self.largest = max(self.largest, parameter.numel())
        return "plain", tuple(range(self._session.world_size))

    def name(self, bound: list[Bound]) -> None:
        """Give names to those that have none yet. It searches the user's variables, which is slow."""
        if not (unnamed := [each for each in bound if not each[0].names]):
            return
        found = dict(self._session.namespace)
        for frame in reversed(list(stacks.outwards(sys._getframe(1)))):
            if stacks.is_users(frame.f_code) and frame.f_code.co_name != "<module>":
                found |= variables(frame)
        reach = TensorReach({name: value for name, value in found.items() if name[:1] != "_"}, quick=True)
        for each, owner, parameters in unnamed:
            paths = [reach.path_to(parameter) for parameter in parameters]
            if each.kind == "ddp":
                given = {id(parameter): name for name, parameter in owner.module.named_parameters()}
                names = [given.get(id(parameter), "") for parameter in parameters]
                holders = {str(reach.path_to(owner) or "")}
            else:
                names = [str(path) if path and ".param_groups" not in str(path) else "" for path in paths]
                holders = {path.holder() for path, name in zip(paths, names, strict=True) if path and name}
            each.name = _shown(holders.pop()) if len(holders) == 1 else ""
            each.names = [
                _shown(name) or f"parameter {at}" for at, name in zip(each.places, names, strict=True)
            ]


def _shown(name: str) -> str:
    return mask_keys(name.replace("._orig_mod", "").removeprefix("_orig_mod."))[-_MAX_NAME:]


def _new_set(
    owner: str, kind: Kind, ranks: tuple[int, ...], places: list[int], parameters: list[Any]
) -> ParameterSet:
    shapes = [tuple(parameters[at].shape) for at in places]
    sizes = [parameters[at].numel() for at in places]
    limit = sorted(sizes)[min(max(len(sizes) // 2, _SAMPLED), len(sizes) - 1)]
    small = [at for at, size in enumerate(sizes) if size <= limit]
    sampled = sorted({small[at * (len(small) - 1) // (_SAMPLED - 1)] for at in range(_SAMPLED)})
    return ParameterSet(digest((owner, kind, ranks, places, shapes)), kind, ranks, places, shapes, sampled)
