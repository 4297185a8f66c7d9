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


def usage(pids):
    processes = [psutil.Process(pid) for pid in pids]
    return [(each.num_threads(), each.num_fds(), each.memory_info().rss) for each in processes]


@pytest.mark.timeout(900)
@pytest.mark.parametrize("length", ["short", pytest.param("long", marks=pytest.mark.full)])
def test_no_rank_is_left_stuck_and_nothing_grows(ranks, backend, length):
    rounds = 8 if length == "short" else 100 if backend == "gloo" else 30
    chance, monitor, pids = random.Random(rounds), ranks.monitor(), ranks.rank_pids()
    ranks.run(SETUP)
    for round_ in range(rounds):
        cell = ranks.begin("%%ranks\nwork()")
        if chance.random() < 0.8:
            cell.wait_for_text("working")
            time.sleep(chance.random() * 0.1)  # The moment to abort at, not a wait for anything.
        else:
            wait_for(lambda: any(rank["state"] == "running" for rank in monitor.status()["ranks"]))
        assert monitor.abort()["stuck"] == [], f"round {round_}"
        assert cell.wait(60).error_name == "Aborted", f"round {round_}: {cell.text}\n{cell.error}"
        assert "could not" not in cell.error, f"round {round_}: {cell.error}"
        ranks.run(CHECK)
        if round_ == 2:
            early = usage(pids)
    print(f"threads, descriptors and memory after 3 aborts: {early}; after {rounds}: {usage(pids)}")
    for before, after in zip(early, usage(pids), strict=True):
        assert after[0] <= before[0] + 3
        assert after[1] <= before[1] + 6
        assert after[2] <= before[2] + 100 * 2**20
