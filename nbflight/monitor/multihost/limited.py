"""The limited link, for a host that does not have the hub's key.

Anyone who can reach PyTorch's store could be at either end. So it carries operations to the hub and nothing
back, and the host's monitor goes on watching its own ranks.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from nbflight.formats.redaction import redact_stack, shareable_detail
from nbflight.job import link
from nbflight.job.link import Link
from nbflight.monitor.journal import Journal
from nbflight.monitor.local.host import Batch, Host, LocalRank
from nbflight.monitor.multihost.uplink import Uplink
from nbflight.monitor.multihost.wire import BatchReply
from nbflight.protocol.codec import from_json, to_json
from nbflight.protocol.messages import (
    About,
    ChangeEntry,
    LogEntry,
    MarkEntry,
    ProgressRow,
    RankStatus,
    StackRows,
    blank_about,
    blank_status,
)
from nbflight.protocol.states import OpState, RankState
from nbflight.recording.collector.rank_process import GONE, Health
from nbflight.recording.model import LIMIT_ENDED, UNABORTABLE, UNRECORDED, Frame, Group, Signature
from nbflight.recording.ring import layout
from nbflight.recording.ring.reader import RingReader, RingUpdate

_MARKS = ("off", "graph", UNRECORDED, UNABORTABLE, LIMIT_ENDED)
_MAX_NAME = 100
_CONDITIONS = ("gil", "stopped", GONE)


class LimitedRelay(Uplink):
    """It has readers of its own, since the host's are in use by the host's monitor."""

    def __init__(self, wanted: Link, host: Host, journal: Journal, changed: threading.Condition) -> None:
        self._readers: dict[LocalRank, RingReader] = {}
        self._sent: dict[str, Health] = {}
        super().__init__(wanted, host, journal, changed)
        journal.say(
            "Warning: this host does not have the key of rank 0's host. The whole job is diagnosed there, "
            f"and commands here act on this host's ranks only. {link.how_to_link_fully(wanted)}"
        )

    def _read(self) -> Batch:
        present = set(self._host.ranks.values())
        batch = Batch()
        for rank in present - self._readers.keys():
            with suppress(OSError):  # Its folder has been deleted, and is about to be put back.
                self._readers[rank] = RingReader(rank.reader.path)
        for rank in sorted(self._readers, key=lambda rank: rank.order):
            batch.updates.append((rank.key, self._readers[rank].poll()))
            if rank.health != self._sent.get(rank.key):
                batch.health[rank.key] = self._sent[rank.key] = rank.health
        self._close(self._readers.keys() - present)
        return only_operations(batch)

    def _rewind(self) -> None:
        self._close(list(self._readers))

    def _close(self, ranks: Iterable[LocalRank]) -> None:
        for rank in ranks:
            self._readers.pop(rank).close()
            self._sent.pop(rank.key, None)

    def _obey(self, reply: BatchReply) -> None:
        """Nothing is taken from a hub that may be anyone."""


def only_operations(batch: Batch, prefix: str = "") -> Batch:
    """Operations, their lines, and the states of ranks: no source, variable, message or request.

    The sender applies it to keep those in. The hub applies it to keep them out, and to check the types.
    """
    return Batch(
        updates=[(prefix + key, _update(update)) for key, update in batch.updates],
        health={prefix + key: _health(health) for key, health in batch.health.items()},
    )


def check_ranges(batch: Batch, world_size: int) -> None:
    """Raises ValueError for numbers with which the job's dumps could not be read."""
    for _, update in batch.updates:
        groups = [entry["fields"] for _, entry in update.entries if entry["type"] == "group"]
        members = [rank for fields in groups for rank in from_json(fields, Group).ranks]
        counters = [issued for *_, issued in update.status["progress"]] if update.status else []
        counters += update.records[:, layout.SEQ].tolist()
        states = (update.records[:, layout.STATE] & 0xFF).tolist()
        for values, limit in ((members, world_size), (counters, 2**62), (states, len(OpState))):
            if values and not 0 <= min(values) <= max(values) < limit:
                raise ValueError("a number is out of range")


def _update(update: RingUpdate) -> RingUpdate:
    entries = [(from_json(position, int), _entry(entry)) for position, entry in update.entries]
    return replace(
        update,
        about=_about(update.about) if update.about else None,
        status=_status(update.status) if update.status else None,
        entries=[(position, entry) for position, entry in entries if entry],
        lost=from_json(update.lost, int),
        snapshot=None,
        answer=None,
        values=None,
    )


def _about(about: About) -> About:
    kept = blank_about(about["rank"], about["world_size"]) | {
        "host": about["host"],
        "pid": about["pid"],
        "library": about["library"],
        "device": about["device"],
    }
    return from_json(kept, About)


def _status(status: RankStatus) -> RankStatus:
    state = RankState(status["state"])
    error_type = _error_type(status["error_type"])
    return blank_status() | {
        "state": state,
        "since_ns": from_json(status["since_ns"], int),
        "detail": shareable_detail(state, status["detail"], error_type, None),
        "error_type": error_type,
        "cell": from_json(status["cell"], int),
        "stack": _stack(status["stack"]),
        "moving_since_ns": from_json(status["moving_since_ns"], int),
        "moved_ns": from_json(status["moved_ns"], int),
        "progress": from_json(status["progress"], list[ProgressRow]),
        "gpu_memory": from_json(status["gpu_memory"], int),
    }


def _error_type(name: str) -> str:
    return name[:_MAX_NAME] if name.isidentifier() else ""


def _stack(frames: StackRows) -> StackRows:
    located = (Frame(str(file), from_json(line, int), str(function)) for file, line, function, _ in frames)
    return [(frame.file, frame.line, frame.function, "") for frame in redact_stack(tuple(located))]


def _entry(entry: LogEntry) -> LogEntry | None:
    if entry["type"] == "group":
        return {"type": "group", "fields": to_json(from_json(entry["fields"], Group), Group)}
    if entry["type"] == "signature":
        return {"type": "signature", "fields": to_json(from_json(entry["fields"], Signature), Signature)}
    if entry["type"] == "stack":
        return {"type": "stack", "frames": _stack(entry["frames"])}
    if entry["type"] == "change":
        change = from_json(entry, ChangeEntry)
        error_type = _error_type(change["error_type"])
        return ChangeEntry(
            type="change",
            time_ns=change["time_ns"],
            state=change["state"],
            detail=shareable_detail(change["state"], change["detail"], error_type, None),
            error_type=error_type,
            cell=change["cell"],
            stack=_stack(change["stack"]),
        )
    if entry["type"] == "mark" and entry["kind"] in _MARKS:
        mark = from_json(entry, MarkEntry)
        return MarkEntry(
            type="mark", time_ns=mark["time_ns"], kind=mark["kind"], text="", number=mark["number"]
        )
    return None


def _health(health: Health) -> Health:
    since_ns, gpu_use, total = from_json(
        [health.since_ns, health.gpu_use, health.gpu_memory_total], list[int]
    )
    returncode = None if health.returncode is None else from_json(health.returncode, int)
    return Health(
        condition=health.condition if health.condition in _CONDITIONS else "",
        since_ns=since_ns,
        detail=shareable_detail(RankState.DEAD, health.detail, "", returncode),
        returncode=returncode,
        stack=_stack(health.stack),
        gpu_use=gpu_use,
        gpu_memory_total=total,
    )
