"""Recording -> findings. Everything here is a pure function of its arguments."""

from __future__ import annotations

from collections import defaultdict

from nbflight.diagnosis.findings import Diagnosis, Finding, Wait
from nbflight.diagnosis.wording import rank_list, sentence
from nbflight.recording.model import NONE, Recording
from nbflight.recording.states import OpState, RankState

__all__ = ["diagnose"]


def diagnose(recording: Recording) -> Diagnosis:
    waits = _waits(recording)
    findings = []
    waiting = {rank for wait in waits for rank in wait.ranks}
    for wait in waits:
        absent = [recording.ranks[rank] for rank in wait.waits_for if rank not in waiting]
        late = recording.job.taken_ns - wait.since_ns >= recording.job.stall_after_s * 1e9
        cell = max(recording.ranks[rank].cell for rank in wait.ranks)
        for rank in absent:
            own = rank.state in (RankState.DEAD, RankState.RAISED, RankState.GIL, RankState.STOPPED)
            over = rank.state in (RankState.IDLE, RankState.RAISED) and rank.cell >= cell > 0
            proven = over or rank.state in (RankState.DEAD, RankState.EXITED)
            if proven or late or not recording.job.taken_ns:
                kind = rank.state.value if own else "missing"
                summary = f"rank {rank.rank} never called {wait.op} #{wait.seq}; {rank_list(wait.ranks)} wait"
                place = wait.group, wait.op, wait.seq
                findings.append(Finding(kind, proven, [rank.rank], wait.ranks, *place, sentence(summary)))
    return Diagnosis("fault" if findings else "healthy", recording.world_size, findings, waits)


def _waits(recording: Recording) -> list[Wait]:
    operations, progress = recording.operations, recording.progress
    issued: dict[tuple[int, int], int] = defaultdict(int)
    for rank, group, seq in progress[progress["receiver"] == NONE][["rank", "group", "issued"]].tolist():
        issued[rank, group] = seq
    waits: dict[tuple[int, int], Wait] = {}
    for row in operations[operations["state"] <= OpState.STARTED]:
        rank, index, seq = int(row["rank"]), int(row["group"]), int(row["seq"])
        group, op = recording.groups[index], recording.signatures[row["signature"]].op
        if group.epoch != recording.epoch or op in ("send", "recv"):
            continue
        if (index, seq) not in waits:
            there = operations["rank"][(operations["group"] == index) & (operations["seq"] == seq)].tolist()
            absent = [peer for peer in group.ranks if peer not in there and issued[peer, index] < seq]
            waits[index, seq] = Wait([], absent, group.name, op, seq, int(row["issued_ns"]))
        waits[index, seq].ranks.append(rank)
        waits[index, seq].evidence.append((rank, int(row["id"])))
    return list(waits.values())
