"""A job that nothing records. Each rank leaves a file once it is where its first argument wants it."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist


def train(rank, fault, device):
    token = "hunter2x9"
    side = dist.new_group()  # On the same group, NCCL would let a barrier answer an all_reduce.
    dist.barrier(side)
    for step in range(10**9):
        loss = torch.ones(len(token), device=device)
        if step == 3:
            Path(f"ready-{rank}").touch()
        if step == 3 and rank == 1 and fault == "sleeps":
            time.sleep(1000)
        if rank == 1 and step == 3 and fault == "barrier":
            dist.barrier(side)
        dist.all_reduce(loss)
        loss[0].item()


def main(rank, world_size, fault, address=None):
    on_gpu = os.environ.get("JOB_BACKEND") == "nccl"
    if on_gpu:  # The ranks share one.
        os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    dist.init_process_group("nccl" if on_gpu else "gloo", address, rank=rank, world_size=world_size)
    train(rank, fault, "cuda" if on_gpu else "cpu")


if __name__ == "__main__":
    if "RANK" in os.environ:
        main(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), sys.argv[1])
    else:
        torch.multiprocessing.spawn(main, (3, sys.argv[1], f"tcp://127.0.0.1:{sys.argv[2]}"), 3)
