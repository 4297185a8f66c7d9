"""Faulty Gloo jobs, dumped by PyTorch's own recorder. Run it with a folder; torch is imported once."""

import multiprocessing
import os
import sys
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

os.environ["TORCH_FR_BUFFER_SIZE"] = "16"

import torch
import torch.distributed as dist

SIZE = 5


def issue(group=None):
    return dist.all_reduce(torch.ones(4), group=group, async_op=True)


def pairs():
    return [dist.new_group(ranks) for ranks in ([0, 1], [2, 3, 4])]


def rank_0_skips(rank):
    for _ in range(20):
        issue().wait()
    return rank and issue()


def two_faults(rank):
    group = pairs()[rank > 1]
    issue(group).wait()
    return rank not in (1, 2) and issue(group)


def skips_the_first_use_of_a_group(rank):
    groups = pairs()
    issue().wait()
    return rank != 4 and issue(groups[1] if rank > 1 else None)


def times_out(rank):
    group = dist.new_group()
    issue(group).wait()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.3), group)
    if rank != 3:
        with suppress(RuntimeError):
            issue(group).wait()


def healthy_with_subgroups(rank):
    group = pairs()[rank > 1]
    for _ in range(30 if rank > 1 else 3):
        issue(group).wait()
    dist.barrier()


def rank_2_skips_a_batch(rank):
    def exchange():
        send = dist.P2POp(dist.isend, torch.ones(4), (rank + 1) % SIZE)
        return dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, torch.ones(4), (rank - 1) % SIZE)])

    for work in exchange():
        work.wait()
    issue().wait()
    return rank != 2 and exchange()


JOBS = (
    rank_0_skips,
    two_faults,
    skips_the_first_use_of_a_group,
    times_out,
    healthy_with_subgroups,
    rank_2_skips_a_batch,
)


def run(job, rank, folder, dumped):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=SIZE)
    _works = job(rank)  # Gloo cancels a send or recv whose Work is dropped.
    (folder / f"rank_{rank}").write_bytes(torch._C._distributed_c10d._dump_fr_trace(True, False, False))
    dumped.wait(120)
    os._exit(0)


if __name__ == "__main__":
    context = multiprocessing.get_context("fork")
    for each in JOBS:
        out, barrier = Path(sys.argv[1], each.__name__), context.Barrier(SIZE)
        out.mkdir()
        ranks = [
            context.Process(target=run, args=(each, rank, out, barrier), daemon=True) for rank in range(SIZE)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
