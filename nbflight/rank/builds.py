"""Compiles nbflight's C++ parts on the user's machine, and keeps the results in the user's cache.

A build appears in the cache only when it is complete, and no rank ever waits for one. The lock is the
kernel's, so it ends with its process. Run as a program, this module is a build in the background.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import psutil

from nbflight.errors import FlightError
from nbflight.rank.abort import host_memory

_NEEDED_BYTES = 4 << 30  # The compiler takes 1.5 GB, which must not be missing in the job.
_PATIENCE_S = 5.0
_PASSING_TROUBLE = re.compile("Killed|Terminated|No space left")  # The next job tries again after these.
_COMPILERS = ("c++", "g++", "clang++")


def compiler() -> list[str] | None:
    commands = [shlex.split(os.environ["CXX"])] if os.environ.get("CXX") else [[it] for it in _COMPILERS]
    return next((command for command in commands if shutil.which(command[0])), None)


class Build:
    """``identity`` names what the result depends on, besides the flags, the source and its headers."""

    def __init__(self, name: str, source: Path, flags: list[str], identity: str = "") -> None:
        self._arguments = name, str(source), flags, identity
        self._name = name
        self._source = source
        self._flags = flags
        self._background: subprocess.Popen[bytes] | None = None

    @cached_property
    def path(self) -> Path:
        system = platform.machine(), os.confstr("CS_GNU_LIBC_VERSION")
        files = self._source, *sorted(self._source.parent.glob("*.h"))
        inputs = b"".join(file.read_bytes() for file in files) + repr((self._arguments[2:], system)).encode()
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        return cache / "nbflight" / hashlib.sha256(inputs).hexdigest()[:16] / f"{self._name}.so"

    @property
    def _log(self) -> Path:
        """The compiler's output, if it has failed."""
        return self.path.with_name("failed.log")

    def why_missing(self) -> str:
        """Returns "" if it is ready. Otherwise this starts to build it, where that can succeed."""
        try:
            if self.path.exists():
                return ""
            if compiler() is None:
                return "there is no C++ compiler"
            if self._log.exists():
                return "its build has failed, and `nbflight build` says why"
            if host_memory.free_bytes() < _NEEDED_BYTES:
                return "too little memory is free to build it now. Run `nbflight build`"
            self._make_folder()
            if self._background is None:
                command = [sys.executable, "-m", __name__, json.dumps(self._arguments), str(os.getpid())]
                nowhere = subprocess.DEVNULL
                # In a session of its own, so that it can clean up after a signal to the job's.
                self._background = subprocess.Popen(
                    command, stdin=nowhere, stdout=nowhere, stderr=nowhere, start_new_session=True
                )
        except (OSError, RuntimeError) as error:  # RuntimeError: there is no home folder.
            return f"the cache cannot be used ({getattr(error, 'strerror', error)}). Set XDG_CACHE_HOME"
        return "it was not built yet. It is being built for the next job"

    def stop(self) -> None:
        """End the build in the background, if there is one."""
        if (process := self._background) is not None:
            self._background = None
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_PATIENCE_S)

    def run(self, for_process: int | None = None) -> None:
        """Build it now. ``for_process`` is the rank that started this process. Its end ends the build."""
        self._make_folder()
        with self.path.with_name("lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | (fcntl.LOCK_NB if for_process else 0))
            if not self.path.exists():
                scratch = self.path.with_name("building")
                scratch.mkdir(exist_ok=True)
                try:
                    self._compile(scratch, for_process)
                finally:
                    shutil.rmtree(scratch, ignore_errors=True)

    def _make_folder(self) -> None:
        self.path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.parent.mkdir(mode=0o700, exist_ok=True)

    def _compile(self, scratch: Path, for_process: int | None) -> None:
        if (command := compiler()) is None:
            raise FlightError("there is no C++ compiler. Install g++, or name one in CXX")
        # Two hosts may build at once, since a shared folder's locks may hold only within each.
        made = scratch / f"{platform.node()}.so"
        log = made.with_suffix(".log")
        command += ["-O2", "-std=c++20", "-shared", "-fPIC", str(self._source), "-o", str(made), *self._flags]
        with log.open("wb") as file:
            process = psutil.Popen(
                command, stdout=file, stderr=file, env=os.environ | {"TMPDIR": str(scratch)}
            )
        try:
            while process.poll() is None:
                if for_process not in (None, os.getppid()):
                    return
                with suppress(psutil.TimeoutExpired):
                    process.wait(0.1)
        finally:
            with suppress(psutil.Error):
                for each in [*process.children(recursive=True), process]:
                    each.kill()
        if process.returncode == 0:
            made.replace(self.path)
            self._log.unlink(missing_ok=True)
            return
        output = log.read_text(errors="replace")
        errors = [line for line in output.splitlines() if "error" in line]
        if not for_process or (process.returncode > 0 and not _PASSING_TROUBLE.search(output)):
            log.replace(self._log)
        raise FlightError(
            f"the compiler has failed: {next(iter(errors), 'it gave no reason')}. See {self._log}"
        )


def _exit_once(number: int, _frame: object) -> None:
    signal.signal(number, signal.SIG_IGN)  # A second one must not cut the clean-up short.
    sys.exit(1)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, _exit_once)
    os.nice(19)
    name, source, *rest = json.loads(sys.argv[1])
    Build(name, Path(source), *rest).run(int(sys.argv[2]))
