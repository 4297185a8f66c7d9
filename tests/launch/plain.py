"""A job that knows nothing of nbflight, for any launcher. With `hang`, rank 1 leaves out a step."""

import os
import sys
import time

import torch
import torch.distributed as dist


def first_set(*names):
    return int(next(os.environ[name] for name in names if name in os.environ))


def main(rank, world_size, hangs, address=None):
    on_gpu = os.environ.get("JOB_BACKEND") == "nccl"
    if on_gpu:  # The ranks share one.
        os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    dist.init_process_group("nccl" if on_gpu else "gloo", address, rank=rank, world_size=world_size)
    for step in range(3):
        loss = torch.ones(4, device="cuda" if on_gpu else "cpu")
        if hangs and rank == 1 and step == 2:
            continue
        dist.all_reduce(loss)
        print(f"rank {rank} step {step}: {loss[0].item()}", flush=True)
    time.sleep(1000 * hangs)
    dist.destroy_process_group()


if __name__ == "__main__":
    if "spawn" in sys.argv:
        torch.multiprocessing.spawn(main, (2, "hang" in sys.argv, f"tcp://127.0.0.1:{sys.argv[1]}"), 2)
    else:
        rank = first_set("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")
        main(rank, first_set("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_NTASKS"), "hang" in sys.argv)
