"""Hand-made recordings. Times are in seconds, and a scene is looked at after ``NOW`` of them."""

import signal
from collections import Counter

import numpy as np

from nbflight.protocol.states import OpFlag, OpState, RankState
from nbflight.recording.model import (
    NONE,
    OPERATION,
    PROGRESS,
    Frame,
    Group,
    Job,
    Mark,
    Rank,
    Recording,
    Signature,
)

NOW = 100
WORLD = 0


def ns(seconds):
    return 1_750_000_000 * 10**9 + round(seconds * 10**9)


def stack_at(line, *inner, cell=0):
    file = f"<cell {cell}>" if cell else "/home/ada/train.py"
    torch = [Frame(f"/env/site-packages/torch/{path}", 1, function) for path, function in inner]
    return (*torch, Frame(file, line, "step", f"source of line {line}"))


def raising(detail):
    """The fields of a rank that raised."""
    return {"detail": detail, "error_type": detail.partition(":")[0].rpartition(".")[2]}


def killed_by(name):
    return {"detail": f"killed by {name}", "returncode": -signal.Signals[name]}


def tensor(*shape, dtype="float32"):
    """The arguments of an operation that works in place."""
    return {
        "input_shapes": (shape,),
        "output_shapes": (shape,),
        "input_dtypes": (dtype,),
        "output_dtypes": (dtype,),
    }


class Scene:
    def __init__(self, size=4, backend="gloo", cell=0):
        self.backend, self.cell, self.all = backend, cell, list(range(size))
        self.ranks = [Rank(rank, state=RankState.RUNNING, since_ns=ns(0), cell=cell) for rank in self.all]
        self.groups, self.marks, self.rows = [], [], []
        self._signatures, self._stacks, self._counters, self._ids = {}, {}, Counter(), Counter()
        self.group(self.all, "default_pg")

    def group(self, ranks, description="", **fields):
        fields = {"backend": self.backend, "timeout_s": 600.0} | fields
        self.groups.append(Group(str(len(self.groups)), description, tuple(ranks), **fields))
        return len(self.groups) - 1

    def but(self, *ranks):
        return [rank for rank in self.all if rank not in ranks]

    def call(self, ranks, op, state, at, end=0, group=WORLD, stack=None, flags=0, batch=NONE, **arguments):
        signature = Signature(op, **(arguments if "input_shapes" in arguments else tensor(8) | arguments))
        stack = stack_at(10, cell=self.cell) if stack is None else stack
        flags |= OpFlag.TIMED if self.backend == "nccl" else 0
        started = ns(at) if state != OpState.SCHEDULED else 0
        for rank in ranks:
            ends = {"send": (rank, signature.peer), "recv": (signature.peer, rank)}.get(op, (NONE, NONE))
            channel = rank, group, *ends, signature.tag
            seq = self._counters[channel] + 1
            self._counters[channel] += not flags & OpFlag.REJECTED
            tables = [
                table.setdefault(value, len(table))
                for table, value in ((self._signatures, signature), (self._stacks, stack))
            ]
            times = ns(at), started, end and ns(end), 0
            self.rows.append((rank, self._ids[rank], group, seq, *tables, batch, state, flags, *times))
            self._ids[rank] += 1
        return self

    def done(self, ranks, op="all_reduce", at=1, end=0, **more):
        return self.call(ranks, op, OpState.COMPLETED, at, end or at + 0.001, **more)

    def open(self, ranks, op="all_reduce", at=NOW - 10, **more):
        return self.call(ranks, op, OpState.STARTED, at, **more)

    def queued(self, ranks, op="all_reduce", at=NOW - 10, **more):
        return self.call(ranks, op, OpState.SCHEDULED, at, **more)

    def failed(self, ranks, op="all_reduce", at=NOW - 10, end=0, **more):
        return self.call(ranks, op, OpState.FAILED, at, end or at + 0.001, **more)

    def state(self, ranks, state, at=NOW - 10, **fields):
        for rank in ranks:
            vars(self.ranks[rank]).update(state=RankState(state), since_ns=ns(at), **fields)
        return self

    def mark(self, kind, at=1, number=0, rank=NONE, text=""):
        self.marks.append(Mark(ns(at), kind, text, number, rank))
        return self

    def recording(self, now=NOW, keep=None, stall=5.0):
        """``now=None`` is a dump that does not say when it was taken. ``keep`` cuts each rank's window."""
        operations = np.array(sorted(self.rows), OPERATION)
        if keep is not None:
            limits = np.array([self._ids[rank] - keep[rank] for rank in self.all])
            is_recent = operations["id"] >= limits[operations["rank"]]
            operations = operations[is_recent | (operations["state"] <= OpState.STARTED)]
        progress = np.array([(*channel, count, NONE) for channel, count in self._counters.items()], PROGRESS)
        job = Job(
            source="nbflight" if now else "pytorch", taken_ns=ns(now) if now else 0, stall_after_s=stall
        )
        tables = self.groups, list(self._signatures), list(self._stacks)
        return Recording(job, self.ranks, *tables, operations, progress, [], self.marks)

    def diagnose(self, *arguments, **options):
        return self.recording(*arguments, **options).diagnose()

    def verdict(self, *arguments, **options):
        return verdict(self.diagnose(*arguments, **options))

    def finding(self, *arguments, **options):
        (finding,) = self.diagnose(*arguments, **options).findings
        return finding


def verdict(diagnosis):
    return [(finding.kind, finding.culprits) for finding in diagnosis.findings]
