"""Makes a recording of ranks that were only sampled, and joins those of several hosts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from nbflight.protocol.states import OpState
from nbflight.recording.model import NONE, OPERATION, Group, Job, Rank, Recording, Signature


def assemble(job: Job, ranks: list[Rank], waits: Mapping[int, str]) -> Recording:
    """``waits`` names the operation of each rank that is blocked, where its stack is and since its time."""
    signatures = {op: index for index, op in enumerate(dict.fromkeys(waits.values()))}
    stacks = {stack: index for index, stack in enumerate(dict.fromkeys(ranks[rank].stack for rank in waits))}
    rows = [
        (
            rank,
            0,
            0,
            0,
            signatures[op],
            stacks[ranks[rank].stack],
            NONE,
            OpState.STARTED,
            0,
            *[ranks[rank].since_ns] * 2,
            0,
            0,
        )
        for rank, op in sorted(waits.items())
    ]
    world = Group("0", "default_pg", tuple(range(len(ranks))))
    operations = np.array(rows, OPERATION)
    return Recording(job, ranks, [world], list(map(Signature, signatures)), list(stacks), operations)


def merge(one: Recording, other: Recording) -> Recording:
    """Of a rank that was scanned twice, the later scan counts."""
    earlier, later = sorted((one, other), key=lambda recording: recording.job.taken_ns)
    if earlier.world_size != later.world_size:
        return later
    ranks = list(later.ranks)
    waits = _waits(later)
    shift_ns = later.job.taken_ns - earlier.job.taken_ns
    earlier_waits = _waits(earlier)
    for rank in earlier.ranks:
        if rank.recorded and not ranks[rank.rank].recorded:
            moved_ns = rank.moved_ns and rank.moved_ns + shift_ns
            ranks[rank.rank] = replace(rank, since_ns=rank.since_ns + shift_ns, moved_ns=moved_ns)
            waits |= {rank.rank: earlier_waits[rank.rank]} if rank.rank in earlier_waits else {}
    notes = list(dict.fromkeys(earlier.job.notes + later.job.notes))
    merged = assemble(replace(later.job, notes=notes), ranks, waits)
    merged.outlines = earlier.outlines | later.outlines
    return merged


def _waits(recording: Recording) -> dict[int, str]:
    rows = recording.operations[["rank", "signature"]].tolist()
    return {rank: recording.signatures[signature].op for rank, signature in rows}
