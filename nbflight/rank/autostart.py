"""Begins to record a process when it makes its first group. Imports neither torch nor CuPy itself."""

from __future__ import annotations

import os
import re
import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbflight.errors import ASK_DOCTOR
from nbflight.job import registry
from nbflight.job.folder import JobFolder
from nbflight.job.kinds import KERNEL, SCRIPT
from nbflight.job.settings import Settings
from nbflight.rank import stacks
from nbflight.rank.import_hooks import AfterImport

if TYPE_CHECKING:
    from nbflight.rank.session import Session

OLDEST_TORCH = (2, 11)
# The import of each of these modules sets up recording, with the ``Setup`` of the module beside it.
_LIBRARIES = {"torch": "nbflight.rank.pytorch.setup", "cupy.cuda.nccl": "nbflight.rank.cupy.setup"}

_hooks: list[AfterImport] = []
_setups: dict[str, Any] = {}
_kernel_pid = 0
_cell: tuple[int, str, str] | None = None  # The kernel's running cell: number, file name and source.


def record() -> None:
    """Record this process's collectives, whatever launched it.

    Call it on every rank, before ``init_process_group`` or at the same point after it.
    ``nbflight status`` then shows the job, and a fault leaves a dump.
    """
    Settings.from_environment()  # Raises now if a setting is invalid.
    if "RANK" in os.environ and (path := os.environ.pop("NBFLIGHT_JOB", "")):
        # The variable goes, so that this rank's own subprocesses do not take themselves for it.
        _open_launched(path)
    watch_libraries()
    if "torch" in _setups:
        _setups["torch"].adopt_world()


def _open_launched(path: str) -> None:
    sessions = import_module("nbflight.rank.session")
    try:
        folder = JobFolder(path)
        role = SCRIPT.handling_errors(folder.replaces_timeouts)
        sessions.Session(folder, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), role)
    except Exception as error:
        _warn(f"[rank {os.environ['RANK']}] this rank is not recorded: {error}")


def arm() -> None:
    """Record the groups that this notebook kernel, or a fork of it, makes from now on."""
    global _kernel_pid  # noqa: PLW0603 - there is one kernel in a process.
    _kernel_pid = os.getpid()
    watch_libraries()


def disarm() -> None:
    global _kernel_pid  # noqa: PLW0603
    _kernel_pid = 0
    while _hooks:
        _hooks.pop().cancel()
    for session in _sessions():
        if session.libraries:
            session.recorder.mark("off", "nbflight was unloaded")
        session.close()
    while _setups:
        _setups.popitem()[1].remove()


def begin_cell(number: int, name: str, source: str = "") -> None:
    global _cell  # noqa: PLW0603
    _cell = (number, name, source)
    stacks.name_cell(name, number)
    for session in _sessions():
        session.begin_cell(*_cell)


def end_cell(error: BaseException | None) -> list[str]:
    """Returns the lines of the abort's report, if the cell's job was aborted."""
    global _cell  # noqa: PLW0603
    _cell = None
    lines: list[str] = []
    for session in _sessions():
        session.end_cell(error)
        reports = [*(library.recover() for library in session.libraries), session.arrays.take_report()]
        for report in filter(None, reports):
            lines += session.explain_abort([report])
        if not session.libraries:  # Its groups are destroyed, so its job is over.
            session.close()
    return list(dict.fromkeys(lines))


def _sessions() -> list[Session]:
    return list(getattr(sys.modules.get("nbflight.rank.session"), "active", []))


def _warn(message: str) -> None:
    import_module("nbflight.rank.recorder").warn(message)


def watch_libraries() -> None:
    """Record the groups that are made from now on."""
    if not _hooks:
        _hooks.extend(AfterImport(name, lambda name=name: _set_up(name)) for name in _LIBRARIES)  # type: ignore[misc]


def _set_up(name: str) -> None:
    from nbflight.recording.model import UNRECORDED  # It brings numpy, which the library has loaded by now.

    library = sys.modules[name.partition(".")[0]]
    try:
        if name == "torch" and tuple(map(int, re.findall(r"\d+", library.__version__)[:2])) < OLDEST_TORCH:
            raise ImportError(f"it needs {'.'.join(map(str, OLDEST_TORCH))} or later")
        _setups[name] = import_module(_LIBRARIES[name]).Setup(_open_session)
    except Exception as error:
        release = f"{library.__name__} {library.__version__}"
        _warn(f"{release} is not supported, so it is not recorded: {error}. {ASK_DOCTOR}.")
        for session in _sessions():
            session.limits.add(name, UNRECORDED, f"{release} (it is not supported)")


def _open_session(address: str, rank: int, world_size: int) -> Session | None:
    """The session of the job at ``address``, or None if this process still has groups in another job."""
    for session in _sessions():
        folder = session.folder
        if (session.rank, session.world_size) == (rank, world_size):
            if not folder.kind.ranks_join or folder.key == address or session.libraries:
                return session
        elif folder.key == address and session.libraries:
            continue  # This process drives several of the job's GPUs.
        if session.libraries or session.role.follows_notebook:
            return None
        if folder.kind.spans_attempts:  # Its peers would take a closed session for an exit.
            if world_size == 1:
                return None
            session.recorder.mark("off", "it joined a world with other ranks")
        session.close()
    name = "kernel" if _kernel_pid else Path(sys.argv[0]).name
    folder = registry.join_job(address, name, Settings.from_environment(), origin_pid=_kernel_pid)
    had_groups = "torch" in _setups and sys.modules["torch"].distributed.is_initialized()
    can_abort = folder.replaces_timeouts and not had_groups
    role = KERNEL if _kernel_pid == os.getpid() else SCRIPT.handling_errors(can_abort)
    sessions = import_module("nbflight.rank.session")
    opened: Session = sessions.Session(folder, rank, world_size, role, pipe_is_taken=had_groups)
    if _cell is not None:
        opened.begin_cell(*_cell)
    return opened
