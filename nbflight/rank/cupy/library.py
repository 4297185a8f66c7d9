"""A rank's CuPy communicators, as a library of its session."""

from __future__ import annotations

import json
import sys
import time
from typing import Any

from nbflight.errors import Aborted, FlightError
from nbflight.rank.abort.aborter import in_parallel
from nbflight.rank.cuda import driver
from nbflight.rank.definitions import Counted
from nbflight.rank.library import Library
from nbflight.rank.session import Session
from nbflight.recording.model import Group


class Endpoint:
    """This rank's end of one communicator.

    NCCL numbers the ranks of each communicator afresh. To learn which ranks of the job they are, each
    leaves a note in the job's folder before it joins.
    """

    def __init__(self, library: CupyLibrary, name: str, order: tuple[int, ...]) -> None:
        self.library = library
        self.session = library.session
        self.name = name
        self.real: Any = None
        self.config: tuple[Any, ...] = ()  # Its NcclConfig, if it has one. CuPy 13 takes no such argument.
        self.aborted = False
        self.device = self.index = self.size = 0
        self._counted: Counted | None = None
        self._ranks: tuple[int, ...] | None = None
        self._leave_note("endpoint", [*order, self.session.rank])

    def hold(self, real: Any, config: tuple[Any, ...]) -> None:
        self.real = real
        self.config = config
        self.library.endpoints.append(self)

    def _leave_note(self, topic: str, content: Any) -> None:
        self.session.folder.write(f"cupy-{self.name}-{topic}-{self.session.rank}.json", {"content": content})

    def _notes(self, topic: str) -> list[Any]:
        paths = self.session.folder.path.glob(f"cupy-{self.name}-{topic}-*.json")
        return sorted(json.loads(path.read_bytes())["content"] for path in paths)

    def counted(self) -> Counted | None:
        """The recorded group. None for a subgroup that spans hosts, since its ranks are not known."""
        session = self.session
        if self._ranks is None:
            self.device = self.real.device_id()
            self.index = self.real.rank_id()
            self.size = self.real.size()
            noted = tuple(note[-1] for note in self._notes("endpoint"))
            is_world = (self.index, self.size) == (session.rank, session.world_size)
            self._ranks = noted if len(noted) == self.size else tuple(range(self.size)) if is_world else ()
            session.use_gpu(driver.gpu(self.device))
        if self._counted is None and self._ranks:
            self._counted = session.count(Group(self.name, "", self._ranks, "cupy"))
        return self._counted

    def abort(self) -> None:
        self.counted()  # The communicator cannot be asked afterwards.
        self.aborted = True
        self.stop_counting()
        self.real.abort()

    def stop_counting(self) -> None:
        if self._counted is not None:
            self.session.stop_counting(self._counted)
        self._counted = None

    def offer_new_id(self, nccl: Any) -> None:
        if len(self._notes("endpoint")) != self.size:
            raise FlightError("This communicator was aborted, and has ranks on other hosts: make a new one.")
        made = nccl.get_unique_id() if self.index == 0 else b""
        self._leave_note(f"epoch{self.session.epoch}", [self.index, list(made), isinstance(made, bytes)])

    def await_new_id(self) -> Any:
        """Wait for all ranks, and return the new id. Unlike NCCL's own wait, this one can be aborted."""
        while len(notes := self._notes(f"epoch{self.session.epoch}")) < self.size:
            if (abort := self.session.aborter.refusing) is not None and abort.was_cut.is_set():
                raise Aborted(abort.reason)
            time.sleep(0.01)
        _, made, as_bytes = notes[0]
        return bytes(made) if as_bytes else tuple(made)  # It is a tuple up to CuPy 13.


class CupyLibrary(Library):
    def __init__(self, session: Session, nccl: Any) -> None:
        self.session = session
        self.endpoints: list[Endpoint] = []
        if not session.libraries:
            version = nccl.get_version()
            release = f"{version // 10000}.{version // 100 % 100}.{version % 100}"
            session.describe(library=f"CuPy {sys.modules['cupy'].__version__}, NCCL {release}")
        session.libraries = [*session.libraries, self]

    def release(self, endpoint: Endpoint) -> None:
        endpoint.stop_counting()
        self.endpoints = [other for other in self.endpoints if other is not endpoint]
        if not self.endpoints:
            self.session.poll()
            self.session.libraries = [library for library in self.session.libraries if library is not self]

    def check(self) -> None:
        if self.session.tracker.busy and self.session.aborter.refusing is None:
            for endpoint in self.endpoints:
                try:
                    if not endpoint.aborted:
                        endpoint.real.check_async_error()
                except RuntimeError as error:
                    self.session.report_error(f"Asynchronous NCCL error in group {endpoint.name}: {error}")

    def note_memory(self) -> None:
        if len(self.session.libraries) == 1 and self.session.gpu is not None:
            cupy = sys.modules["cupy"]
            with cupy.cuda.Device(self.session.gpu.index):
                self.session.gpu_memory = cupy.get_default_memory_pool().total_bytes()

    def cut(self) -> None:
        in_parallel(endpoint.abort for endpoint in self.endpoints if not endpoint.aborted)
