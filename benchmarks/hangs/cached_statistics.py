"""ranks 4, culprits 3. One rank finds a cache, and returns before the reduction."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
cache = {"mean": 0.5} if rank == 3 else {}


def dataset_mean(values):
    if "mean" in cache:  # FAULT
        return cache["mean"]  # FAULT
    total = values.sum()
    dist.all_reduce(total)
    cache["mean"] = total.item() / (len(values) * dist.get_world_size())
    return cache["mean"]


dist.barrier()
mean = dataset_mean(torch.rand(10))
dist.broadcast(torch.full((3,), mean), 0)
dist.destroy_process_group()
