"""The desync report: for each group, the last operation that each rank entered and finished."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from nbflight.protocol.states import OpState
from nbflight.recording.labels import group_label, operation_label
from nbflight.recording.model import NONE, SETUP, Recording, Table
from nbflight.text.escaping import printable
from nbflight.text.phrases import rank_list


def desync_report(recording: Recording) -> str:
    operations = recording.operations
    entered = _last(recording, operations, "issued")
    finished = _last(recording, operations[operations["state"] == OpState.COMPLETED], "completed")
    lines = []
    for index, group in enumerate(recording.groups):
        if not entered[index] or group.backend == SETUP:
            continue
        alike = defaultdict(list)
        for rank in sorted({*group.ranks, *entered[index]}):
            last = entered[index].get(rank, "nothing"), finished[index].get(rank, "nothing")
            known = recording.ranks[rank].recorded
            alike["entered {}, finished {}".format(*last) if known else "no record"].append(rank)
        aborted = ", aborted" if group.epoch < recording.epoch else ""
        lines.append(f"{group_label(group)} ({group.backend or 'unknown backend'}{aborted})")
        lines += [f"  {rank_list(ranks)}: {text}" for text, ranks in alike.items()]
    return "\n".join(map(printable, lines)) or "No rank has entered an operation."


def _last(recording: Recording, operations: Table, counter: str) -> dict[int, dict[int, str]]:
    """By group and rank. Counters stand in where the ring no longer holds an operation of the group."""
    last: dict[int, dict[int, str]] = defaultdict(dict)
    progress = recording.progress
    counted = progress[(progress["receiver"] == NONE) & (progress[counter] > 0)]
    for group, rank, seq in counted[["group", "rank", counter]].tolist():
        last[group][rank] = f"#{seq}"
    keys = operations["group"].astype(np.int64) * recording.world_size + operations["rank"]
    rows = len(keys) - 1 - np.unique(keys[::-1], return_index=True)[1]
    for group, rank, seq, index in operations[rows][["group", "rank", "seq", "signature"]].tolist():
        last[group][rank] = operation_label(recording.signatures[index], seq)
    return last
