"""A copy in host memory of the tensors that the work in stuck streams can write to."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef

from nbflight.rank.abort.rescue import Rescue
from nbflight.rank.cuda import driver
from nbflight.rank.cuda.device_copy import Block
from nbflight.rank.pytorch.private import models
from nbflight.rank.pytorch.recovery.inventory import Inventory
from nbflight.rank.pytorch.recovery.optimizer_steps import OptimizerSteps
from nbflight.rank.pytorch.recovery.pinned import PinnedCopy
from nbflight.rank.pytorch.recovery.training import Training
from nbflight.rank.session import Session


class Snapshot(Rescue):
    """Models and optimizers must fit. Of the other tensors, the smallest are taken that fit too."""

    def __init__(self, session: Session, steps: OptimizerSteps, training: Training) -> None:
        super().__init__(session)
        self.left_out: list[UntypedStorage] = []
        self._steps = steps
        self._training = training
        self._storages: dict[int, UntypedStorage] = {}  # By address.
        self._blocks: list[Block] = []
        self._pinned = PinnedCopy([])
        self._kept: set[int] = set()  # They are put back even if they are not known to be old.

    def _choose(self) -> None:
        self._steps.drop_done()
        inventory = Inventory(self._session)
        tensors = [*filter(_is_on_gpu, (each for each, _ in inventory.reach.tensors())), *inventory.pinned]
        state = _storages(filter(_is_on_gpu, inventory.state()))
        others = _storages(tensors)
        found = others | state
        self._storages = {each: found[each] for each in self._fitting(_sizes(state), _sizes(others))}
        self.left_out = [storage for address, storage in others.items() if address not in self._storages]
        # A tensor that was changed in place is likely to be older than the change.
        self._kept = {*state, *_storages(filter(models.version_of, tensors))}
        self._blocks = [
            Block(driver.gpu(storage.device.index), address, storage.nbytes())
            for address, storage in self._storages.items()
            if storage.device.type == "cuda"
        ]
        self._pinned = PinnedCopy(
            [each for each in inventory.pinned if models.storage_of(each).data_ptr() in self._storages]
        )

    def _take(self) -> None:
        self._steps.drop_done()
        self._training.marks.probe()
        self._pinned.take()
        self._copy.take(filter(self._is_in_use, self._blocks))

    def _has_stepped(self) -> bool:
        return bool(self._steps.drop_done())

    def put_back(self) -> list[UntypedStorage]:
        """The device must be idle. Returns the storages that may have been first computed behind the hang.

        Such a one held nothing when it was copied, so it is put back only if it has been changed in place.
        """
        before_hang = {each for storages in self._training.census.before_hang() for each in storages}
        new = {each for each, storage in self._storages.items() if StorageWeakRef(storage) not in before_hang}
        never_put_back = new - self._kept
        changed = self._pinned.changed_by_gpu()
        for address in set(changed) - never_put_back:
            self._pinned.put_back(address)
        for block in filter(self._is_in_use, self._copy.contents):
            if block.address in new and self._copy.has_changed(block):
                changed.append(block.address)
            if block.address not in never_put_back:
                self._copy.put_back(block)
        return [self._storages[address] for address in changed if address in new]

    def _is_in_use(self, block: Block) -> bool:
        """FSDP frees its gathered parameters in place, and gathers them again before their next use."""
        storage = self._storages[block.address]
        return (storage.data_ptr(), storage.nbytes()) == (block.address, block.size)


def _is_on_gpu(tensor: torch.Tensor) -> bool:
    return models.storage_of(tensor).device.type == "cuda"


def _storages(tensors: Iterable[torch.Tensor]) -> dict[int, UntypedStorage]:
    return {each.data_ptr(): each for each in map(models.storage_of, tensors) if each.nbytes()}


def _sizes(storages: dict[int, UntypedStorage]) -> dict[int, int]:
    return {address: storage.nbytes() for address, storage in storages.items()}
