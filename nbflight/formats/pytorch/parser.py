"""One PyTorch dump, of any version, to flat columns. It runs as a script, in a process of its own.

A pickle needs no globals to do harm: ten bytes can ask for gigabytes, and a hundred for a hash that
never ends. No check of the bytes is as fast as unpickling, so this process limits its own memory and
time instead, and may die. It imports only the standard library, to start quickly.
"""

from __future__ import annotations

import gc
import io
import json
import marshal
import os
import pickle
import resource
import signal
import struct
import sys
from array import array
from itertools import chain, repeat
from operator import itemgetter

TYPE_CHECKING = False  # Importing typing would double the start-up time.
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any, NoReturn

MAX_NESTING = 32
MAX_TEXT = 2000
HEADER_BYTES = 8
SCHEDULED, STARTED, COMPLETED, RETIRED = range(4)
_STATES = {"scheduled": SCHEDULED, "started": STARTED, "completed": COMPLETED}
_SITE = {
    "frames": None,
    "thread_name": None,
    "pg_id": 0,
    "process_group": None,
    "profiling_name": "unknown",
    "input_sizes": (),
    "output_sizes": (),
    "input_dtypes": (),
    "output_dtypes": (),
    "timeout_ms": 0,
}
_TOO_DEEP = f"is nested deeper than the limit of {MAX_NESTING} levels"
TOO_MUCH = "expands to far more than its size, which is over the limit"


class RefusedError(Exception):
    pass


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise RefusedError(
            f"refers to the global {module[:60]}.{name[:60]}, which no dump does; nothing was run"
        )


def _unpickle(data: bytes) -> Any:
    """Without a stream that it can peek into, the unpickler makes a call for every opcode."""
    return _PlainUnpickler(io.BufferedReader(io.BytesIO(data), 1 << 17)).load()


class _Parser:
    def __init__(self, size: int) -> None:
        self._size = size
        self._budget = 4 * size + 100_000  # Values that may be looked at: references are not copies.
        self._kind_numbers: dict[bytes, int] = {}
        self._stack_numbers: dict[Any, int] = {(): -1}
        self._known_stacks: dict[Any, int] = {}
        self._site_numbers: dict[tuple[int, int], int] = {}

    def check(self, value: Any) -> None:
        level = [value]
        for _ in range(MAX_NESTING):
            nested = [item for item in level if isinstance(item, dict | list | tuple | set | frozenset)]
            if not nested:
                return
            self._spend(sum(map(len, nested)))
            level = list(chain.from_iterable(it.values() if isinstance(it, dict) else it for it in nested))
        raise RefusedError(_TOO_DEEP)

    def _spend(self, values: int) -> None:
        self._budget -= values
        if self._budget < 0:
            raise RefusedError(TOO_MUCH)

    def parse(self, document: Any) -> dict[str, Any] | None:
        if isinstance(document, list) and (not document or _is_entry(document[0])):
            document = {"entries": document}
        if not isinstance(document, dict) or not {"entries", "pg_config", "pg_status"} & document.keys():
            self.check(document)
            return None
        entries = document.pop("entries", None) or []
        self.check(document)
        if len(entries) > self._size // 16:
            raise RefusedError(TOO_MUCH)
        try:
            self.check([entries[0], entries[-1]] if entries else [])
            if entries and not _is_entry(entries[0]):
                return None
            return self._flatten(entries) | _about(document)
        except (TypeError, ValueError, AttributeError, KeyError, struct.error):
            self.check(entries)  # Too deep or too wide is told apart from merely damaged.
            raise

    def _flatten(self, entries: list[dict[str, Any]]) -> dict[str, Any]:
        first = entries[0] if entries else {}
        issued, issued_unit = (
            ("time_created_us", 1000) if "time_created_us" in first else ("time_created_ns", 1)
        )
        numbers = {
            "id": "record_id",
            "seq": "seq_id" if "seq_id" in first else "collective_seq_id",
            "p2p_seq": "p2p_seq_id",
            "op_id": "op_id",
            "issued_ns": issued,
            "started_ns": "time_discovered_started_ns",
            "ended_ns": "time_discovered_completed_ns",
        }
        # Entries lie all over memory, so each is visited once, for all these fields together.
        fields = _rows(entries, dict.fromkeys([*numbers.values(), "state", "retired"], 0))
        *values, states, retired = zip(*fields, strict=True) if entries else [()] * (len(numbers) + 2)
        columns = dict(zip(numbers, map(_integers, values), strict=True))
        if "record_id" not in first:
            columns["id"] = _integers(range(len(entries)))
        site_of = self._sites(entries)
        return {
            "columns": columns
            | {
                "site": _integers(site_of),
                "state": _integers(list(map(_STATES.get, states, repeat(SCHEDULED)))),
                "retired": _integers(retired),
            },
            "durations_ms": array("d", [entry.get("duration_ms") or 0 for entry in entries]).tobytes(),
            "issued_unit": issued_unit,
            "sites": list(self._site_numbers),
            "kinds": [_kind(*marshal.loads(key)) for key in self._kind_numbers],
            "stacks": [tuple(map(_frame, stack)) for stack in self._stack_numbers][1:],
        }

    def _sites(self, entries: list[dict[str, Any]]) -> list[int]:
        """Numbers each entry's call site. It first tries the site that followed in the last iteration."""
        following: dict[int, tuple[Any, int]] = {}
        site_of = []
        site = -1
        # Rows are quickest to pick when every entry has the fields, and versions differ in which they have.
        seen = {"profiling_name", "pg_id"}.union(*entries)
        present = {name: default for name, default in _SITE.items() if name in seen}
        for fields in _rows(entries, present):
            guess = following.get(site)
            if guess is None or guess[0] != fields:
                whole = _SITE | dict(zip(present, fields, strict=True))
                guess = following[site] = fields, self._site(*whole.values())
            site = guess[1]
            site_of.append(site)
        return site_of

    def _site(self, frames: Any, thread: Any, *kind: Any) -> int:
        key = marshal.dumps(kind, 2)  # The fastest way to hash lists. Version 2 writes equal values alike.
        self._spend(len(key) // 8)
        identity = tuple(map(id, frames)) if frames else thread  # A pickle holds each frame once.
        if identity not in self._known_stacks:
            stack = self._stack(frames or thread)
            self._known_stacks[identity] = self._stack_numbers.setdefault(stack, len(self._stack_numbers) - 1)
        site = self._kind_numbers.setdefault(key, len(self._kind_numbers)), self._known_stacks[identity]
        return self._site_numbers.setdefault(site, len(self._site_numbers))

    def _stack(self, frames: Any) -> tuple[Any, ...]:
        if not isinstance(frames, list | tuple):
            # A CUDA backward pass has no Python frames, but its thread's name identifies it.
            return (("<unknown>", 0, "autograd thread"),) if str(frames).startswith("pt_autograd") else ()
        self._spend(len(frames))
        return tuple(
            [(frame.get("filename", ""), frame.get("line"), frame.get("name", "")) for frame in frames]
        )


def _is_entry(value: Any) -> bool:
    return isinstance(value, dict) and "profiling_name" in value


def _rows(entries: list[dict[str, Any]], defaults: dict[str, Any]) -> list[tuple[Any, ...]]:
    pick = itemgetter(*defaults)
    try:
        return list(map(pick, entries))
    except KeyError:
        return [pick(defaults | entry) for entry in entries]


def _integers(values: Sequence[Any]) -> bytes:
    layout = f"{len(values)}q"
    try:
        return struct.pack(layout, *values)
    except struct.error:  # An unknown time is None, and tools such as jq turn long integers into floats.
        return struct.pack(layout, *[int(value or 0) for value in values])


def _text(value: Any) -> str:
    if not isinstance(value, str | int):
        raise TypeError(f"expected text, found {type(value).__name__}")
    return str(value)[:MAX_TEXT]


def _frame(frame: tuple[Any, ...]) -> tuple[str, int, str]:
    return _text(frame[0]), array("i", [int(frame[1] or 0)])[0], _text(frame[2])


def _kind(pg_id: Any, group: Any, name: Any, *arguments: Any) -> tuple[Any, ...]:
    *sizes, input_dtypes, output_dtypes, timeout_ms = arguments
    return (
        int(pg_id),
        (_text(group[0]), _text(group[1])) if isinstance(group, list | tuple) else None,
        _text(name),
        *(tuple([tuple(array("q", map(int, shape))) for shape in shapes or ()]) for shapes in sizes),
        *(tuple(map(_text, dtypes or ())) for dtypes in (input_dtypes, output_dtypes)),
        int(timeout_ms or 0) / 1000,
    )


def _about(document: dict[str, Any]) -> dict[str, Any]:
    config = {}
    for name, group in (document.get("pg_config") or {}).items():
        description, ranks = (
            (group.get("desc") or "", group.get("ranks")) if isinstance(group, dict) else ("", group)
        )
        ranks = json.loads(ranks or "[]") if isinstance(ranks, str) else ranks or []
        config[_text(name)] = _text(description), array("i", ranks).tobytes()
    status = {
        int(pg_id): tuple(
            array("q", [int(counts.get(f"last_{end}_collective", -1)) for end in ("enqueued", "completed")])
        )
        for pg_id, counts in (document.get("pg_status") or {}).items()
    }
    library = document.get("comm_lib_version") or document.get("nccl_version") or ""
    return {
        "is_surely_one": "pg_config" in document,
        "config": config,
        "status": status,
        "library": _text(library),
    }


def _answer(data: bytes) -> tuple[str, Any]:
    """``dump`` and its columns, ``other`` for some other document, or ``refused`` or ``damaged`` and why."""
    is_json = data[:4096].lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")[:1] in (b"{", b"[")
    try:
        document = json.loads(data) if is_json else _unpickle(data)
        dump = _Parser(len(data)).parse(document)
    except RefusedError as error:
        return "refused", str(error)
    except RecursionError:
        return "refused", _TOO_DEEP
    except MemoryError:
        return "refused", TOO_MUCH
    except Exception as error:  # Unpickling bad bytes can raise nearly anything.
        return "damaged", str(error)[:100] or type(error).__name__
    return ("dump", dump) if dump else ("other", "")


def _limit(size: int) -> None:
    """Limits CPU time and, on Linux, memory, to about ten times what a real dump of this size needs."""
    signal.setitimer(signal.ITIMER_PROF, 1.5 + size * 5e-7)
    if sys.platform == "linux":
        with open("/proc/self/statm") as statm:  # noqa: PTH123 (pathlib is slow to import)
            wanted = int(statm.read().split()[0]) * os.sysconf("SC_PAGESIZE") + (128 << 20) + 60 * size
        ceiling = resource.getrlimit(resource.RLIMIT_AS)[1]
        resource.setrlimit(resource.RLIMIT_AS, (wanted if ceiling < 0 else min(wanted, ceiling), ceiling))


def _serve() -> None:
    gc.disable()  # It would take longer than the unpickling.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    while header := sys.stdin.buffer.read(HEADER_BYTES):
        size = int.from_bytes(header, "little")
        _limit(size)
        answer = marshal.dumps(_answer(sys.stdin.buffer.read(size)))
        sys.stdout.buffer.write(len(answer).to_bytes(HEADER_BYTES, "little") + answer)
        sys.stdout.buffer.flush()
        if gc.get_count()[0] > 1_000_000:
            gc.collect()


if __name__ == "__main__":
    _serve()
