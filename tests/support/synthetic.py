"""Recordings of a made-up training job, for tests and benchmarks that need size but no real ranks."""

from typing import NamedTuple

import numpy as np

from nbflight.protocol.states import OpFlag, OpState, RankState
from nbflight.recording.model import (
    NONE,
    OPERATION,
    PROGRESS,
    Change,
    Frame,
    Group,
    Job,
    Mark,
    Rank,
    Recording,
    Signature,
)

START_NS = 1_750_000_000 * 10**9
MS = 10**6
HUNG_NS = 12_000 * MS
CELLS = (2, 3)


class Call(NamedTuple):
    op: str
    subgroup: bool
    elements: int
    line: int
    source: str
    compute_ms: float  # Between the call before and this one.
    overlaps: bool = False  # The rank goes on without waiting for it.


STEP = (
    Call("broadcast", False, 2**12, 4, "dist.broadcast(buffers, src=0)", 6),
    Call("all_gather_into_tensor", True, 2**20, 6, "dist.all_gather_into_tensor(full, x, group=tp)", 2),
    Call("all_reduce", True, 2**18, 8, "dist.all_reduce(hidden, group=tp)", 4),
    Call("reduce_scatter_tensor", True, 2**20, 11, "dist.reduce_scatter_tensor(x, full, group=tp)", 3),
    Call("all_reduce", False, 2**24, 13, "loss.backward()", 5, overlaps=True),
    Call("all_reduce", False, 2**22, 13, "loss.backward()", 2, overlaps=True),
    Call("all_reduce", False, 2**16, 13, "loss.backward()", 1),
    Call("all_reduce", False, 1, 16, "dist.all_reduce(total_loss)", 3),
)
METRIC, HIDDEN = 7, 2  # The calls that the faults are made of.


def culprit_of(ranks):
    """The rank that ``fault`` is put on."""
    return ranks // 2


def synthetic_recording(ranks, operations, fault=None, seed=0, straggler=None):
    """``operations`` for each rank. ``fault`` is "missing", "mismatch" or "deadlock"; see ``culprit_of``.

    With a fault the last operations have been open for 12 s. ``straggler`` is a rank that is always late.
    """
    width = min(ranks, 2 if ranks < 32 else 8)
    members = [tuple(range(first, min(first + width, ranks))) for first in range(0, ranks, width)]
    tail = {None: [], "missing": [METRIC], "mismatch": [METRIC], "deadlock": [METRIC, HIDDEN]}[fault]
    calls = np.array([*(index % len(STEP) for index in range(operations - len(tail))), *tail], int)
    table = _table(ranks, calls, width)
    _simulate(table, calls, width, np.random.default_rng(seed), straggler)
    signatures = [_signature(call, width) for call in STEP]
    cells = _cell_starts(table, len(tail))
    table["stack"] += len(STEP) * (table["issued_ns"] >= cells[1])
    taken_ns = int(table["ended_ns"].max(initial=START_NS)) + (HUNG_NS if fault else 20 * MS)
    rows = _break(table, fault, signatures) if fault else table.ravel()
    recording = Recording(
        Job("synthetic", "train.ipynb", taken_ns=taken_ns),
        [_rank(rank, cells[1], taken_ns) for rank in range(ranks)],
        [Group("0", "default_pg", tuple(range(ranks)), "nccl", 600.0)]
        + [Group(str(index + 1), "tp", group, "nccl", 600.0) for index, group in enumerate(members)],
        signatures,
        [_stack(call, cell) for cell in CELLS for call in STEP],
        rows,
        _progress(rows, len(members) + 1),
        [
            Change(time_ns, rank, RankState.RUNNING, cell=cell)
            for time_ns, cell in zip(cells, CELLS, strict=True)
            for rank in range(ranks)
        ],
        [Mark(time_ns, "cell", f"cell-{cell}", cell) for time_ns, cell in zip(cells, CELLS, strict=True)],
    )
    if fault == "missing":
        loading = Frame("<cell 3>", 3, "train_step", "batch = next(loader)")
        recording.ranks[culprit_of(ranks)].stack = (loading, _stack(STEP[0], 3)[-1])
    return recording


def _table(ranks, calls, width):
    """Ranks by operations, with everything but the times."""
    table = np.zeros((ranks, len(calls)), OPERATION)
    subgroup = np.array([call.subgroup for call in STEP])[calls]
    table["rank"] = np.arange(ranks)[:, None]
    table["id"] = np.arange(len(calls))
    table["group"] = np.where(subgroup, table["rank"] // width + 1, 0)
    table["seq"] = np.where(subgroup, subgroup.cumsum(), (~subgroup).cumsum())
    table["signature"] = table["stack"] = calls
    table["batch"] = NONE
    table["state"] = OpState.COMPLETED
    table["flags"] = OpFlag.TIMED
    return table


def _simulate(table, calls, width, random, straggler):
    """An operation ends one transfer after the last of its ranks has arrived."""
    ranks = len(table)
    clock = np.full(ranks, START_NS + MS)
    world_free = 0
    for index, call in enumerate(STEP[each] for each in calls):
        # Now and then any rank is late, but none is late as a rule.
        delay = random.gamma(40, 1 / 40, ranks) + (random.random(ranks) < 0.04 / ranks) * 3
        if straggler is not None and call is STEP[0]:
            delay[straggler] += 20
        clock = clock + (delay * call.compute_ms * MS).astype(int)
        size = width if call.subgroup else ranks
        last = np.maximum.reduceat(clock, np.arange(0, ranks, size)).repeat(size)[:ranks]
        transfer = int((150_000 + call.elements * 4 / 8) * random.uniform(0.9, 1.2))
        ended = np.maximum(last, 0 if call.subgroup else world_free) + transfer
        column = table[:, index]
        column["issued_ns"] = clock
        column["started_ns"] = clock + 20_000
        column["ended_ns"] = ended
        world_free = world_free if call.subgroup else ended[0]
        clock = clock if call.overlaps else ended
    table["gpu_ns"] = table["ended_ns"] - table["started_ns"]


def _cell_starts(table, open_count):
    """The second cell begins between two steps, a third of the way through."""
    steps = (table.shape[1] - open_count) // (3 * len(STEP))
    return START_NS, int(table["ended_ns"][:, : steps * len(STEP)].max(initial=START_NS)) + 1


def _break(table, fault, signatures):
    culprit = culprit_of(len(table))
    hung = table[:, -2:] if fault == "deadlock" else table[:, -1:]
    hung["ended_ns"] = hung["gpu_ns"] = 0
    hung["state"] = OpState.STARTED
    if fault == "missing":
        return np.delete(table.ravel(), (culprit + 1) * table.shape[1] - 1)
    if fault == "mismatch":
        hung["signature"][culprit] = len(signatures)
        signatures.append(_signature(STEP[METRIC]._replace(elements=2), 1))
    else:
        for column in ("group", "seq", "signature", "stack"):
            hung[column][culprit] = hung[column][culprit, ::-1].copy()
        hung["state"][:, 1] = OpState.SCHEDULED
        hung["started_ns"][:, 1] = 0
    return table.ravel()


def _signature(call, width):
    whole = ((call.elements,),)
    part = ((call.elements // width,),)
    inputs = part if call.op.startswith("all_gather") else whole
    outputs = part if call.op.startswith("reduce_scatter") else whole
    reduce_op = "sum" if "reduce" in call.op else ""
    root = 0 if call.op == "broadcast" else NONE
    return Signature(call.op, inputs, outputs, ("float32",), ("float32",), reduce_op, root)


def _stack(call, cell):
    library = "/usr/lib/python3/site-packages/torch/distributed/distributed_c10d.py"
    return (
        Frame(library, 2935, call.op, f"work = group.{call.op}(tensors, opts)"),
        Frame(f"<cell {cell}>", call.line, "train_step", call.source),
        Frame(f"<cell {cell}>", 20, "<module>", "train_step(model, loader)"),
    )


def _rank(rank, since_ns, taken_ns):
    return Rank(
        rank,
        host=f"node-{rank // 8:03}",
        pid=4000 + rank,
        library="torch 2.11.0, NCCL 2.28.9",
        device=f"cuda:{rank % 8}",
        state=RankState.RUNNING,
        since_ns=since_ns,
        cell=CELLS[1],
        stack=_stack(STEP[METRIC], CELLS[1]),
        heartbeat_ns=taken_ns - (20 + rank * 7 % 80) * MS,
        gpu_memory=(31 + rank % 3) * 2**30,
        gpu_memory_total=80 * 2**30,
        gpu_use=90 + rank % 10,
    )


def _progress(rows, group_count):
    keys, row = np.unique(rows["rank"].astype(int) * group_count + rows["group"], return_inverse=True)
    progress = np.zeros(len(keys), PROGRESS)
    progress["rank"], progress["group"] = np.divmod(keys, group_count)
    progress["sender"] = progress["receiver"] = NONE
    np.maximum.at(progress["issued"], row, rows["seq"])
    np.maximum.at(progress["completed"], row, rows["seq"] * (rows["state"] == OpState.COMPLETED))
    return progress
