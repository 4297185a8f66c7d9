"""The tap on ``cupy.cuda.nccl``: issuing operations, alone or in group calls, and recording them."""

from __future__ import annotations

import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from types import ModuleType
from typing import Any

from nbflight.rank import session as sessions
from nbflight.rank.cuda import driver
from nbflight.rank.cupy import calls
from nbflight.rank.cupy.communicator import Communicator
from nbflight.rank.cupy.library import CupyLibrary, Endpoint
from nbflight.rank.definitions import PastCall
from nbflight.rank.nccl import plugin
from nbflight.rank.patch_registry import Patch
from nbflight.rank.patches import Patches
from nbflight.rank.recorder import FAILED, TIMED, Operation, warn_once
from nbflight.rank.session import Opener, Session
from nbflight.recording.model import NONE, SETUP, Group


class _Batch(threading.local):
    """What this thread has issued since its outermost ``groupStart``."""

    def __init__(self) -> None:
        self.depth = 0
        self.operations: dict[tuple[Session, int, int], list[Operation]] = defaultdict(list)
        self.joins: list[tuple[Session, Operation]] = []


class Setup:
    def __init__(self, open_session: Opener) -> None:
        self.nccl: Any = sys.modules["cupy.cuda.nccl"]
        self._open_session = open_session
        self._patches = Patches()
        self._batch = _Batch()
        if self.nccl.available:
            self.real_class = self.nccl.NcclCommunicator
            self._start = self.nccl.groupStart
            end = self.nccl.groupEnd
            self._end = plugin.claiming()(end)  # It makes the communicators of its group call.
            Communicator.setup = self
            with self._patches.all_or_none():
                self._patches.install(
                    {
                        Patch.CUPY_COMMUNICATOR: lambda _: Communicator,
                        Patch.CUPY_GROUP_START: lambda _: self.group_start,
                        Patch.CUPY_GROUP_END: lambda _: self.group_end,
                    }
                )
                self._replace_imported(self.real_class, Communicator)
                self._replace_imported(self._start, self.group_start)
                self._replace_imported(end, self.group_end)

    def _replace_imported(self, original: object, stand_in: object) -> None:
        """Replace ``original`` in each module that has already imported it, under whatever name."""
        for module_name, module in list(sys.modules.items()):
            # Other types of module may import something when they are looked at.
            if type(module) is ModuleType and not module_name.startswith("cupy_backends."):
                for name in [name for name, value in vars(module).copy().items() if value is original]:
                    self._patches.wrap(module, name, lambda _: stand_in)

    def remove(self) -> None:
        self._patches.undo()

    def endpoint(self, name: str, rank: int, size: int, device: int) -> Endpoint | None:
        """The first communicator makes the job. Later ones are groups in it."""
        try:
            in_use = [each for each in sessions.active if each.libraries and each.folder.key != name]
            same_gpu = (each for each in in_use if each.gpu is not None and each.gpu.index == device)
            session = next(same_gpu, in_use[0]) if in_use else self._open_session(name, rank, size)
            if session is None:
                return None
            session.raw_calls.start()
            known = (library for library in session.libraries if isinstance(library, CupyLibrary))
            return Endpoint(next(known, None) or CupyLibrary(session, self.nccl), name, (rank,))
        except Exception as error:
            warn_once(f"[rank {rank}] this communicator is not recorded: {error}")
            return None

    def join(self, endpoint: Endpoint | None, size: int, make: Callable[[], Any]) -> Any:
        """Making a communicator waits for every rank, so it is an operation too."""
        if (
            endpoint is None
            or endpoint.session.folder.key != endpoint.name
            or not endpoint.session.recorder.on
        ):
            with plugin.claiming():
                return make()
        session = endpoint.session
        counted = session.count(Group("NcclCommunicator", "", tuple(range(size)), SETUP))
        operation = session.recorder.issue(counted, ("NcclCommunicator",))
        session.recorder.start(operation, operation.issued_ns)
        try:
            with plugin.claiming():
                real = make()
        except Exception:
            session.recorder.finish(operation, FAILED)
            raise
        if self._batch.depth:
            self._batch.joins.append((session, operation))
        else:
            session.recorder.finish(operation)
        return real

    def perform(self, endpoint: Endpoint, op: str, named: dict[str, Any], issue: Callable[[Any], Any]) -> Any:
        session = endpoint.session
        batch = self._batch
        session.aborter.admit()
        self.group_start()
        try:
            operation = self._note(endpoint, op, named) if session.recorder.on else None
            try:
                with plugin.claiming():
                    return issue(endpoint.real)
            except Exception:
                if operation is not None:
                    batch.operations[session, endpoint.device, named["stream"]].remove(operation)
                    session.recorder.reject(operation)
                raise
        finally:
            self.group_end()

    def _note(self, endpoint: Endpoint, op: str, named: dict[str, Any]) -> Operation | None:
        session = endpoint.session
        batch = self._batch
        try:
            counted = endpoint.counted()
            if counted is None or "stream" not in named:
                return None
            signature, channel, written = calls.read(op, named, counted.group.ranks, session.rank)
            session.raw_calls.record()
            if driver.gpu(endpoint.device).is_capturing(named["stream"]):
                stack = session.recorder.definitions.current_stack()
                session.graphs.note(PastCall(counted, signature, channel, written, stack, batch.operations))
                return None
            session.arrays.census.note_event()
            earlier = (
                each.id for (owner, *_), some in batch.operations.items() if owner is session for each in some
            )
            first = NONE if batch.depth == 1 else next(earlier, session.recorder.ring.head)
            operation = session.recorder.issue(
                counted, signature, channel, TIMED * session.tracker.timed, first, written
            )
            batch.operations[session, endpoint.device, named["stream"]].append(operation)
        except Exception as error:
            session.recorder.switch_off(error)
            return None
        return operation

    def group_start(self) -> None:
        if not self._batch.depth:
            self._rebuild()
        self._start()
        self._batch.depth += 1

    def group_end(self) -> None:
        """End a group call. Ending the outermost one launches its operations on the GPU."""
        batch = self._batch
        batch.depth = max(batch.depth - 1, 0)
        if batch.depth:
            self._end()
            return
        issued = [item for item in batch.operations.items() if item[1]]
        joins = batch.joins
        batch.operations = defaultdict(list)
        batch.joins = []
        launches = [
            (session, session.guarded(session.tracker.begin, first, driver.gpu(device), stream, rest))
            for (session, device, stream), (first, *rest) in issued
        ]
        try:
            self._end()
        except Exception:
            for session, operation in joins + [(key[0], each) for key, some in issued for each in some]:
                session.recorder.finish(operation, FAILED)
            raise
        for session, launch in launches:
            if launch is not None:
                session.guarded(session.tracker.end_on, launch, launch.stream)
        for session, operation in joins:
            session.recorder.finish(operation)

    def _rebuild(self) -> None:
        """Rebuild all aborted communicators together, since one thread may drive several ranks of each."""
        libraries = (library for session in sessions.active for library in session.libraries)
        endpoints = [
            each for library in libraries if isinstance(library, CupyLibrary) for each in library.endpoints
        ]
        aborted = [
            endpoint
            for endpoint in endpoints
            if endpoint.aborted and endpoint.session.aborter.refusing is None
        ]
        for endpoint in aborted:
            endpoint.offer_new_id(self.nccl)
        for name in dict.fromkeys(endpoint.name for endpoint in aborted):
            ends = [(endpoint, endpoint.await_new_id()) for endpoint in aborted if endpoint.name == name]
            self._start()
            try:
                for endpoint, new_id in ends:
                    with sys.modules["cupy"].cuda.Device(endpoint.device):
                        endpoint.real = self.real_class(
                            endpoint.size, new_id, endpoint.index, *endpoint.config
                        )
                        endpoint.aborted = False
            finally:
                self._end()
