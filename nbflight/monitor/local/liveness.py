"""Tells from outside whether a rank's process is gone, suspended, starved, or stuck holding the GIL."""

from __future__ import annotations

import linecache
import os
import re
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from nbflight.job import processes
from nbflight.job.settings import Settings
from nbflight.masking.source import masked_line
from nbflight.protocol.messages import About, RankStatus, StackRows
from nbflight.recording.collector.rank_process import GONE, Health

# Reading frames while Python threads run can crash the rank, so the GIL must have been held this long.
DRAIN_AFTER_S = 1.0
_QUIET_S = 0.01
_MAX_REPORT_BYTES = 1 << 20
_THREAD = re.compile(r"^(?:Current t|T)hread 0x([0-9a-f]+).*\n((?:  .*\n)*)", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


@dataclass
class _Silence:
    """A run of polls that all saw the same heartbeat, in a process that was not suspended."""

    heartbeat_ns: int
    polled_ns: int
    threads: dict[int, int]  # Python's ids and native ones.
    watched_s: float = 0.0
    ran_s: float = 0.0  # The CPU time of the program's threads.
    slept_s: float = 0.0  # Since a thread of the process was last seen waiting for a CPU.
    is_held: bool = False
    heartbeat_slept: bool = False
    first_cpu: dict[int, float] = field(default_factory=dict)
    cpu: dict[int, float] = field(default_factory=dict)
    first_process_cpu_s: float = 0.0
    process_cpu_s: float = 0.0
    first_switches: Counter[int] = field(default_factory=Counter)
    report: bytes = b""
    stack: StackRows = field(default_factory=list)


class Liveness:
    def __init__(
        self,
        read_about: Callable[[], About],
        read_status: Callable[[], RankStatus],
        read_heartbeat: Callable[[], int],
        gil_pipe: Path,
        settings: Settings,
    ) -> None:
        self._read_about = read_about
        self._read_status = read_status
        self._read_heartbeat = read_heartbeat
        self._gil_pipe = gil_pipe
        self._settings = settings
        self.pid = read_about()["pid"]
        self._started = processes.identity(self.pid)[1] if _same_process(read_about()) else -1
        self._silence: _Silence | None = None
        self._health = Health()

    @property
    def gone(self) -> bool:
        return self._health.condition == GONE

    def signal(self, number: int, with_group: bool) -> None:
        """``with_group``: also the process group that it leads, which holds its loaders' workers."""
        if processes.is_alive(self.pid, self._started):
            with suppress(OSError):
                leads = with_group and os.getpgid(self.pid) == self.pid
                (os.killpg if leads else os.kill)(self.pid, number)

    def check(self, heartbeat_ns: int, now_ns: int, suspect: bool, traced: bool) -> Health:
        """A fresh heartbeat answers without a look at /proc, unless the process is ``suspect``.

        ``traced``: our own py-spy may have suspended it.
        """
        if self.gone:
            return self._health
        stale = (
            now_ns - heartbeat_ns > min(2 * self._settings.watchdog_interval, self._settings.gil_after) * 1e9
        )
        if stale or suspect:
            self._health = self._look(heartbeat_ns, now_ns, traced)
        elif self._silence or self._health.condition:
            self._silence = None
            self._health = Health()
        return self._health

    def _look(self, heartbeat_ns: int, now_ns: int, traced: bool) -> Health:
        found = processes.stat(self.pid)
        if found is None or found.started != self._started:
            return Health(GONE, now_ns, "its process has gone")
        if found.state in "ZX":
            returncode = os.waitstatus_to_exitcode(found.wait_status)
            return Health(GONE, now_ns, processes.describe_end(returncode), returncode)
        if traced or found.state in "Tt":
            return self._suspended(heartbeat_ns or now_ns, traced)
        if not self._holds_gil(heartbeat_ns, now_ns):
            return Health()
        assert self._silence
        self._silence.process_cpu_s = found.cpu_s
        self._silence.first_process_cpu_s = self._silence.first_process_cpu_s or found.cpu_s
        since_ns = self._health.since_ns if self._health.condition == "gil" else heartbeat_ns
        return Health("gil", since_ns, stack=self._holder_stack(self._silence))

    def _suspended(self, since_ns: int, traced: bool) -> Health:
        if self._silence:
            self._silence.watched_s = 0  # Its threads will all wake together, so the count starts again.
        if traced:
            return self._health
        if self._silence and not self._silence.stack:
            self._silence = None
        return self._health if self._health.condition == "stopped" else Health("stopped", since_ns)

    def _holds_gil(self, heartbeat_ns: int, now_ns: int) -> bool:
        thread = self._read_about()["heartbeat_thread"]
        heartbeat_thread = processes.stat(self.pid, thread) if thread and heartbeat_ns else None
        if heartbeat_thread is None:  # The interpreter is shutting down, or the recorder is off.
            return False
        if self._silence is None or self._silence.heartbeat_ns != heartbeat_ns:
            threads = {
                int(ident): native for ident, native in self._read_status()["threads"].items() if native
            }
            self._silence = _Silence(heartbeat_ns, now_ns, threads or {0: self.pid})
            self._silence.first_switches.update(self._switches(self._silence))
        silence = self._silence
        # Time in which the monitor itself did not run, as when the whole machine paused, proves nothing.
        elapsed_s = min((now_ns - silence.polled_ns) / 1e9, 2 * self._settings.poll_interval)
        silence.polled_ns = now_ns
        silence.watched_s += elapsed_s
        self._count_time(silence, elapsed_s)
        # An overdue heartbeat thread sleeps only to wait for the GIL. A starved one stays runnable.
        silence.heartbeat_slept |= heartbeat_thread.state != "R" or self._woke_often(silence, thread)
        limit = self._settings.gil_after
        is_long = silence.ran_s >= limit / 4 or silence.slept_s >= limit / 2
        silence.is_held |= silence.heartbeat_slept and is_long and now_ns - heartbeat_ns > limit * 1e9
        return silence.is_held

    def _count_time(self, silence: _Silence, elapsed_s: float) -> None:
        """The GIL's holder may sleep because it waits for a starved thread, even one that is not Python's."""
        stats = processes.threads(self.pid)
        gained = {native: it.cpu_s - silence.cpu.get(native, it.cpu_s) for native, it in stats.items()}
        is_starved = any(it.state == "R" and not gained[native] for native, it in stats.items())
        silence.ran_s += sum(gained.get(native, 0) for native in silence.threads.values())
        is_asleep = all(stats[native].state != "R" for native in silence.threads.values() if native in stats)
        silence.slept_s = silence.slept_s + elapsed_s if is_asleep and not is_starved else 0
        silence.cpu = {native: it.cpu_s for native, it in stats.items()}
        silence.first_cpu = silence.first_cpu or silence.cpu

    def _switches(self, silence: _Silence) -> dict[int, int]:
        threads = [*silence.threads.values(), self._read_about()["heartbeat_thread"]]
        return {native: processes.sleeps(self.pid, native) for native in threads}

    def _woke_often(self, silence: _Silence, native: int) -> bool:
        """A thread that waits for the GIL wakes every 5 ms to ask for it."""
        return processes.sleeps(self.pid, native) - silence.first_switches[native] > 5

    def _holder_stack(self, silence: _Silence) -> StackRows:
        if silence.watched_s < DRAIN_AFTER_S or len(silence.report) > _MAX_REPORT_BYTES:
            return silence.stack
        # A report that comes with a new heartbeat shows where the rank has gone since.
        if (drained := _drain(self._gil_pipe)) and self._read_heartbeat() == silence.heartbeat_ns:
            silence.report += drained
            stacks = {ident: frames for ident, frames in _parse(silence.report).items() if _may_hold(frames)}
            holder = max(stacks, key=lambda ident: self._suspicion(silence, ident), default=None)
            silence.stack = [] if holder is None else self._with_sources(stacks[holder])
        return silence.stack

    def _suspicion(self, silence: _Silence, ident: int) -> tuple[float, bool, bool]:
        """A thread that computes, else one that does not keep asking for the GIL, else the main thread."""
        known = silence.cpu.keys() & silence.threads.values()
        ran_s = {native: silence.cpu[native] - silence.first_cpu.get(native, 0) for native in known}
        native = silence.threads.get(ident)
        if native is None:  # It is too young for the rank to have told of it.
            own_s = silence.process_cpu_s - silence.first_process_cpu_s - sum(ran_s.values())
        else:
            own_s = ran_s.get(native, 0)
        is_main = ident == next(iter(silence.threads))
        return (
            own_s * (own_s > 0.1 * silence.watched_s),
            not (native and self._woke_often(silence, native)),
            is_main,
        )

    def _with_sources(self, frames: list[tuple[str, int, str]]) -> StackRows:
        linecache.clearcache()  # The user may have edited a file since the last stall.
        directory = Path(f"/proc/{self.pid}/cwd")
        return [
            (file, line, function, masked_line(str(directory / file), line))
            for file, line, function in frames
        ]


def _may_hold(frames: list[tuple[str, int, str]]) -> bool:
    """Threads that are parked in the standard library's waits, as idle ones are, have given up the GIL."""
    return bool(frames) and not frames[0][0].endswith(("/threading.py", "/selectors.py"))


def _same_process(about: About) -> bool:
    try:
        return bool(abs(psutil.Process(about["pid"]).create_time() - about["started"]) < 2)
    except psutil.Error:
        return False


def _drain(pipe: Path) -> bytes:
    """Reads until the pipe is quiet, so that faulthandler is never left blocked amid the frames."""
    report = b""
    with suppress(OSError), os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as file:
        chunk = file.read()
        while chunk and len(report) < _MAX_REPORT_BYTES:
            report += chunk
            time.sleep(_QUIET_S)
            chunk = file.read()
    return report.replace(b"\0", b"")


def _parse(report: bytes) -> dict[int, list[tuple[str, int, str]]]:
    """The stacks in faulthandler's latest report, by Python's thread id."""
    text = report.rpartition(b"Timeout (")[2].decode("unicode_escape", "replace")
    return {
        int(ident, 16): [(file, int(line), function) for file, line, function in _FRAME.findall(frames)]
        for ident, frames in _THREAD.findall(text)
    }
