"""Reads a process's main thread with py-spy, without pausing it."""

from __future__ import annotations

import json
import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypedDict

from nbflight.errors import FlightError
from nbflight.job import processes
from nbflight.job.py_spy import find_py_spy
from nbflight.masking.source import masked_line
from nbflight.masking.words import MAX_DIGITS, is_harmless_string
from nbflight.recording.model import Frame, Scope, Stack
from nbflight.recording.user_code import is_user_frame
from nbflight.scan.discovery import Process

SAMPLES = 3
SPAN_S = 2.0
_TRIES = 3  # A process that runs can change while it is read.
_PATIENCE_S = 20.0
_MAX_VALUES = 60
_MAX_TEXT = 300
_PLAIN = re.compile(rf"True|False|None|-?\d{{1,5}}|-?\d{{1,{MAX_DIGITS}}}\.\d+(e[+-]?\d+)?|-?inf|NaN")
_KINDS = {"[": "list", "(": "tuple", "{": "dict", '"': "str"}
_REFUSED = re.compile(r"Permission Denied|Operation not permitted", re.IGNORECASE)
_SCOPE_FILE = Path("/proc/sys/kernel/yama/ptrace_scope")


class RefusedError(FlightError):
    """This user may not trace the process."""


class _Local(TypedDict):
    name: str
    repr: str | None


class _Frame(TypedDict):
    name: str
    filename: str
    line: int
    locals: list[_Local] | None


class _Thread(TypedDict):
    os_thread_id: int | None
    thread_name: str | None
    owns_gil: bool
    frames: list[_Frame]


class Sample(NamedTuple):
    stack: Stack
    scopes: tuple[Scope, ...]
    raw_values: tuple[str | None, ...]  # Only to see whether they change. They may hold credentials.
    rank: int | None  # What the program's variables say.
    owns_gil: bool
    state: str
    sleeps: int


def watch(process: Process) -> list[Sample]:
    """Raises FlightError if the process cannot be read."""
    samples = [_sample(process)]
    began = time.monotonic()
    for number in range(1, SAMPLES):
        time.sleep(max(began + SPAN_S * number / (SAMPLES - 1) - time.monotonic(), 0))
        samples.append(_sample(process))
    return samples


def _sample(process: Process) -> Sample:
    thread = main_thread(process.pid)
    frames = [(_frame(process, it), it["locals"] or []) for it in thread["frames"]]
    own = [(frame, values) for frame, values in frames if is_user_frame(frame)]
    stat = processes.stat(process.pid, process.pid)
    return Sample(
        stack=tuple(frame for frame, _ in frames),
        scopes=tuple(Scope(frame, _summaries(process, values)) for frame, values in own),
        raw_values=tuple(value["repr"] for _, values in own for value in values),
        rank=_stated_rank(frames[::-1]),
        owns_gil=thread["owns_gil"],
        state=stat.state if stat else "",
        sleeps=processes.sleeps(process.pid, process.pid),
    )


def main_thread(pid: int) -> _Thread:
    if not (program := find_py_spy()):
        raise FlightError("the scan needs py-spy: pip install py-spy")
    command = [program, "dump", "--json", "--locals", "--nonblocking", "--full-filenames", "--pid", str(pid)]
    for _ in range(_TRIES):
        try:
            done = subprocess.run(command, capture_output=True, timeout=_PATIENCE_S, check=False)
        except subprocess.TimeoutExpired:
            raise FlightError(f"py-spy did not finish reading process {pid}") from None
        with suppress(ValueError, LookupError):
            threads: list[_Thread] = json.loads(done.stdout)
            main = [it for it in threads if it["os_thread_id"] == pid or it["thread_name"] == "MainThread"]
            return (main or threads)[0]
    complaint = done.stderr.decode(errors="replace").strip().partition("\n")[0]
    if _REFUSED.search(complaint):
        raise RefusedError(f"this system does not let the scan read process {pid}. {how_to_allow()}")
    raise FlightError(f"py-spy cannot read process {pid}: {complaint}")


def how_to_allow() -> str:
    scope = _SCOPE_FILE.read_text().strip() if _SCOPE_FILE.exists() else "0"
    as_root = 'Run `sudo env "PATH=$PATH" nbflight scan PID...` with the ranks\' process ids.'
    in_container = (
        "In Docker, scan from `docker exec --privileged`, or start with `--cap-add SYS_PTRACE`. "
        "In Kubernetes, add SYS_PTRACE to the capabilities in the pod's securityContext."
    )
    if scope == "3":
        return "kernel.yama.ptrace_scope is 3, which forbids it. Start the job again with `nbflight exec`."
    by_setting = "Or have root run `sysctl kernel.yama.ptrace_scope=0`. " * (scope != "0")
    return f"{as_root} {by_setting}{in_container}"


def _frame(process: Process, frame: _Frame) -> Frame:
    file = (
        frame["filename"] if frame["filename"].startswith("<") else str(process.directory / frame["filename"])
    )
    return Frame(file, frame["line"], frame["name"], masked_line(file, frame["line"])[:_MAX_TEXT])


def _summaries(process: Process, values: list[_Local]) -> dict[str, str]:
    named = [it for it in values if not it["name"].startswith("_")][:_MAX_VALUES]
    return {value["name"]: text for value in named if (text := summarise(value["repr"] or "", process))}


def summarise(text: str, process: Process) -> str:
    """By the rule for a recorded rank's variables: numbers, but no strings and no contents."""
    is_count = text.isdecimal() and len(text) <= MAX_DIGITS and text not in process.given
    if _PLAIN.fullmatch(text) or is_count:
        return text
    if text.startswith('"') and is_harmless_string(text[1:-1]):
        return repr(text[1:-1])
    if instance := re.fullmatch(r"<([\w.]+) at 0x\w+>", text):
        is_code = instance[1] in ("type", "module") or instance[1].endswith(("function", "method"))
        return "" if is_code else instance[1]
    return "int" if text.lstrip("-").isdecimal() else _KINDS.get(text[:1], "")


def _stated_rank(outermost_first: list[tuple[Frame, list[_Local]]]) -> int | None:
    """mp.spawn sets no variable in the environment, but passes each process its number."""
    for frame, values in outermost_first:
        is_spawn = frame.function == "_wrap" and frame.file.endswith("multiprocessing/spawn.py")
        for value in values:
            if value["name"] == ("i" if is_spawn else "rank") and (value["repr"] or "").isdecimal():
                return int(value["repr"] or 0)
    return None
