"""What /proc says about a process. Ranks import this, so it uses the standard library alone."""

from __future__ import annotations

import os
import re
import signal
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

_TICKS = os.sysconf("SC_CLK_TCK")


class Stat(NamedTuple):
    state: str  # "R" is runnable, "S" asleep, "T" suspended, "Z" a zombie.
    cpu_s: float
    started: int  # Ticks after boot. With the pid it names one process, whatever happens to the clock.
    wait_status: int  # Of a zombie.


def stat(pid: int, thread: int = 0) -> Stat | None:
    """None when there is no such process or thread."""
    try:
        text = Path(f"/proc/{pid}/task/{thread}/stat" if thread else f"/proc/{pid}/stat").read_bytes()
        fields = text.rpartition(b")")[2].split()
        cpu_s = (int(fields[11]) + int(fields[12])) / _TICKS
        return Stat(fields[0].decode(), cpu_s, int(fields[19]), int(fields[-1]))
    except (OSError, IndexError):
        return None


def threads(pid: int) -> dict[int, Stat]:
    found = {int(task.name): stat(pid, int(task.name)) for task in Path(f"/proc/{pid}/task").glob("*")}
    return {thread: each for thread, each in found.items() if each}


def sleeps(pid: int, thread: int) -> int:
    """How often a thread has gone to sleep."""
    try:
        status = Path(f"/proc/{pid}/task/{thread}/status").read_bytes()
    except OSError:
        return 0
    match = re.search(rb"\nvoluntary_ctxt_switches:\s*(\d+)", status)
    return int(match[1]) if match else 0


@cache
def namespace() -> str:
    """Process ids can be compared only where this is equal: in one container, since one boot."""
    parts = []
    with suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text()[:8])
        parts.append(f"{Path('/proc/self/ns/pid').stat().st_ino:x}")
    return "".join(parts)


def identity(pid: int) -> tuple[int, int]:
    found = stat(pid)
    return pid, found.started if found else -1


def is_alive(pid: int, started: int) -> bool:
    found = stat(pid)
    return found is not None and found.started == started and found.state not in "ZX"


def describe_end(returncode: int) -> str:
    if returncode >= 0:
        return f"exited with status {returncode}"
    names = {member.value: member.name for member in signal.Signals}
    return f"killed by {names.get(-returncode, f'signal {-returncode}')}"
