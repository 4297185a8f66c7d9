"""Keeps CuPy's arrays through an abort, in any recorded process that has imported CuPy."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from nbflight.protocol.recovery import RankReport
from nbflight.rank.abort.census import Census
from nbflight.rank.abort.reach import Path, Reach, names_of, spans_any, variables_of
from nbflight.rank.abort.rescue import Rescue
from nbflight.rank.cuda.device_copy import Block
from nbflight.rank.cuda.driver import Gpu
from nbflight.rank.cuda.stream_marks import StreamMarks
from nbflight.rank.recorder import warn

if TYPE_CHECKING:
    from nbflight.rank.session import Session


class Arrays:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._marks = StreamMarks(
            session, lambda index: sys.modules["cupy"].cuda.get_current_stream(index).ptr
        )
        self.census = Census(self._marks, self._list)
        self._snapshot: _Snapshot | None = None
        self._was_unsaved = False
        self._report: RankReport | None = None

    @property
    def _gpu(self) -> Gpu | None:
        """None unless CuPy is in use, in a job that goes on after an abort."""
        has_cupy = hasattr(sys.modules.get("cupy"), "ndarray")
        return self._session.gpu if has_cupy and self._session.folder.kind.survives_abort else None

    def _list(self) -> WeakValueDictionary[int, Any]:
        found = _ArrayReach(variables_of(self._session), quick=True).arrays() if self._gpu else []
        owners = (each if each.base is None else each.base for each, _ in found)
        return WeakValueDictionary({id(each): each for each in owners})

    def rescue(self) -> None:
        """With no operation open, no work is stuck, so nothing is copied."""
        if (gpu := self._gpu) is None:
            return
        if self._snapshot is None and not self._was_unsaved and self._session.tracker.busy:
            self._snapshot = _Snapshot(self._session, gpu, self._marks)
            self._was_unsaved = bool(self._snapshot.run())
        self._was_unsaved |= self._session.aborter.missed_hold_at() is not None

    def restore(self, written: list[int]) -> None:
        if (gpu := self._gpu) is None:
            return
        snapshot = None if self._was_unsaved else self._snapshot
        was_needed = snapshot is not None or self._was_unsaved
        self._snapshot = None
        self._was_unsaved = False
        old = {_block(gpu, each) for arrays in self.census.before_hang() for each in arrays.values()}
        doubtful = snapshot.put_back(old) if snapshot else set()
        saved = snapshot.blocks if snapshot else {}
        reach = _ArrayReach(variables_of(self._session))
        blocks = reach.blocks(gpu)
        is_written = spans_any(written)

        def names(is_meant: Callable[[Block], bool]) -> list[str]:
            return names_of(path for block, _, path in blocks if is_meant(block))

        overwritten = names(lambda it: is_written(it.address, it.size))
        computed = names(lambda it: it in doubtful and not is_written(it.address, it.size))
        unsaved = names(lambda it: it not in saved) + reach.unsearched if was_needed else []
        earlier = self._report or RankReport(rank=self._session.rank)  # A cell can be aborted twice.
        report = RankReport(
            rank=self._session.rank,
            written=sorted({*earlier.get("written", []), *overwritten}),
            computed=sorted({*earlier.get("computed", []), *computed}),
            unsaved=sorted({*earlier.get("unsaved", []), *unsaved}),
        )
        if self._session.role.runs_cells:
            self._report = report
        else:
            for sentence in self._session.explain_abort([report]):
                warn(sentence)

    def take_report(self) -> RankReport | None:
        """After the cell that an abort ended."""
        report, self._report = self._report, None
        return report


class _ArrayReach(Reach):
    def arrays(self) -> list[tuple[Any, Path]]:
        return self.instances(sys.modules["cupy"].ndarray)

    def blocks(self, gpu: Gpu) -> list[tuple[Block, Any, Path]]:
        """The memory of each array on that GPU, with the array."""
        own = ((each, path) for each, path in self.arrays() if each.data.device_id == gpu.index)
        return [(_block(gpu, each), each, path) for each, path in own if each.data.mem.size]

    def _holds_state(self) -> bool:
        return bool(self.arrays())


class _Snapshot(Rescue):
    def __init__(self, session: Session, gpu: Gpu, marks: StreamMarks) -> None:
        super().__init__(session)
        self.blocks: dict[Block, Any] = {}  # Each with an array, which keeps it out of CuPy's pool.
        self._gpu = gpu
        self._marks = marks

    def _choose(self) -> None:
        found = {block: each for block, each, _ in _ArrayReach(variables_of(self._session)).blocks(self._gpu)}
        self.blocks = {each: found[each] for each in self._fitting({}, {each: each.size for each in found})}

    def _take(self) -> None:
        self._marks.probe()
        self._copy.take(self.blocks)

    def put_back(self, old: set[Block]) -> set[Block]:
        """Returns the other blocks that have changed. They may have been first computed behind the hang."""
        for block in old.intersection(self.blocks):
            self._copy.put_back(block)
        return set(filter(self._copy.has_changed, self.blocks.keys() - old))


def _block(gpu: Gpu, array: Any) -> Block:
    return Block(gpu, array.data.mem.ptr, array.data.mem.size)
