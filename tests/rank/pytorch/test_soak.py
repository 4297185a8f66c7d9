"""Aborts at random moments of a healthy job."""

import random
import time

import psutil
import pytest

from tests.support.waiting import wait_for

SETUP = """
%%ranks
import itertools
pair = dist.new_group([0, 2])
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(300, 300).to(device))
optimizer = torch.optim.Adam(model.parameters())
def work():
    big, small = torch.ones(500_000, device=device), torch.ones(8, device=device)
    for step in itertools.count():
        model(torch.rand(4, 300, device=device)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.broadcast(big, step % 3)
        if rank != 1:
            dist.all_reduce(small, dist.ReduceOp.MAX, pair)
        if rank != 2:
            dist.send(small, 1) if rank == 0 else dist.recv(small, 0)
        if not step:
            print("working", flush=True)
"""
CHECK = "%%ranks\nx = torch.ones(1, device=device)\ndist.all_reduce(x)\nassert x.item() == 3"


def usage(pid):
    process = psutil.Process(pid)
    listeners = sum(each.status == psutil.CONN_LISTEN for each in process.net_connections("tcp"))
    return {
        "threads": process.num_threads(),
        "listeners": listeners,
        "other descriptors": process.num_fds() - listeners,
        "megabytes": process.memory_info().rss >> 20,
    }


@pytest.mark.timeout(900)
@pytest.mark.parametrize("length", ["short", pytest.param("long", marks=pytest.mark.full)])
def test_no_rank_is_left_stuck_and_nothing_grows(ranks, backend, length):
    rounds = 8 if length == "short" else 100 if backend == "gloo" else 30
    chance, monitor, pids = random.Random(rounds), ranks.monitor(), ranks.rank_pids()
    ranks.run(SETUP)
    while_connecting = 0
    for round_ in range(rounds):
        cell = ranks.begin("%%ranks\nwork()")
        if chance.random() < 0.8:
            cell.wait_for_text("working")
            time.sleep(chance.random() * 0.1)  # The moment to abort at, not a wait for anything.
        else:
            while_connecting += 1
            wait_for(lambda: any(rank["state"] == "running" for rank in monitor.status()["ranks"]))
        assert monitor.abort()["stuck"] == [], f"round {round_}"
        assert cell.wait(60).error_name == "Aborted", f"round {round_}: {cell.text}\n{cell.error}"
        assert "could not" not in cell.error, f"round {round_}: {cell.error}"
        ranks.run(CHECK)
        if round_ == 2:
            early = list(map(usage, pids))
    late = list(map(usage, pids))
    print(f"after 3 aborts: {early}; after {rounds}: {late}")
    # The last abort's groups may not have been let go yet, and each has a thread, a listener and connections.
    allowed = {"threads": 3, "listeners": 2, "other descriptors": 6, "megabytes": 100}
    if backend == "nccl":  # Its socket transport closes a channel's listener only once the peer connects.
        allowed["listeners"] += 2 * while_connecting
    for before, after in zip(early, late, strict=True):
        assert [name for name, more in allowed.items() if after[name] > before[name] + more] == []
