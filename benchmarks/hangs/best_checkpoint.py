"""ranks 3, culprits any. A barrier guards the save, but each rank decides from its own metric."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
best = float("inf")


def validate(epoch):
    return [3.0, 2.0, 2.1 - 0.2 * (rank == 1), 1.0][epoch]


for epoch in range(4):
    dist.all_reduce(torch.ones(8))
    metric = validate(epoch)
    if rank == 0:
        print(epoch, metric)
    if metric < best:  # FAULT
        best = metric
        dist.barrier()
dist.destroy_process_group()
