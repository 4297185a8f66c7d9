"""Reads the rings that a job left behind, with no monitor and no rank."""

from __future__ import annotations

import json
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from nbflight.errors import FlightError
from nbflight.protocol.abort import AbortOrder
from nbflight.protocol.messages import About
from nbflight.protocol.states import RankState
from nbflight.recording.collector.collector import Collector
from nbflight.recording.collector.rank_process import GONE, Health, ring_order
from nbflight.recording.model import Job, Mark, Recording
from nbflight.recording.ring import layout
from nbflight.recording.ring.reader import RingReader, RingUpdate

MAX_WORLD_SIZE = 1 << 17
_MAX_PLACES = 1 << 25  # For operations, over all ranks of the world, with a ring here or not.
_TOGETHER_NS = 1_000_000_000  # Ranks whose heartbeats stop this close together were ended together.
_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


class _Ring(NamedTuple):
    name: str
    about: About
    update: RingUpdate
    abort: AbortOrder | None


def read_rings(folder: Path) -> Recording:
    job = Job(id=folder.name, reason="read from the rings that the job left")
    with suppress(OSError, *_DAMAGE):
        described = json.loads((folder / "job.json").read_bytes())
        job.name = str(described["name"])
        job.stall_after_s = float(described["settings"]["stall_after"])
    rings = []
    for path in sorted(filter(Path.is_file, folder.glob(f"*{layout.SUFFIX}"))):
        try:
            rings.append(_read(path))
        except (OSError, *_DAMAGE) as error:
            job.notes.append(f"{path.name} could not be read: {error}.")
    if not rings:
        raise FlightError(" ".join([f"{folder} holds no ring that can be read.", *job.notes[:1]]))
    try:
        return _collect(job, rings)
    except _DAMAGE as error:
        raise FlightError(f"the rings in {folder} are damaged: {error!r}") from None


def _read(path: Path) -> _Ring:
    with closing(RingReader(path)) as reader:
        update = reader.poll()
        about = update.about
        if about is None or not 0 <= about["rank"] < about["world_size"] <= MAX_WORLD_SIZE:
            raise ValueError("it does not say whose it is")
        return _Ring(path.name, about, update, (reader.read_orders() or {}).get("abort"))


def _collect(job: Job, rings: list[_Ring]) -> Recording:
    rings.sort(key=lambda read: ring_order(read.name, read.about))
    job.attempt, world_size = rings[-1].about["attempt"], rings[-1].about["world_size"]
    rings = [read for read in rings if read.about["attempt"] == job.attempt]
    longest = max(len(read.update.records) for read in rings)
    collector = Collector(job, world_size, max(min(longest + 1, _MAX_PLACES // world_size), 1), launched=True)
    for read in rings:
        collector.add_ring(read.name, read.about)
        collector.add([(read.name, read.update)])
        if read.abort:
            collector.mark(Mark(read.abort["time_ns"], "abort", read.abort["reason"], read.abort["epoch"]))
    issued = collector.recent.tail(1)["issued_ns"].tolist()
    last_ns = max([process.heartbeat_ns for process in collector.by_rank.values()] + issued)
    _name_the_dead(collector, last_ns)
    return collector.recording(last_ns)


def _name_the_dead(collector: Collector, last_ns: int) -> None:
    """Ranks that were ended together keep their states: calling them all dead would hide the hang."""
    processes = list(collector.by_rank.values())
    raised = [process.status["since_ns"] for process in processes if process.own_state is RankState.RAISED]
    # A peer's death makes a rank raise, so one that fell silent before that is not part of a teardown.
    silent_before = max(last_ns - _TOGETHER_NS, min(raised, default=0) - _TOGETHER_NS // 5)
    for process in processes:
        if 0 < process.heartbeat_ns < silent_before and not process.over:
            detail = (
                f"its heartbeat stopped {(last_ns - process.heartbeat_ns) / 1e9:.1f} s before the job's end"
            )
            collector.set_health(process, Health(GONE, last_ns, detail), last_ns)
    if any(not process.over for process in processes):
        collector.job.notes.append("This is the job as it stood at the last heartbeat in its rings.")
