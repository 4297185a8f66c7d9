"""ranks 4, culprits 2. One rank runs out of memory and skips a step, with row and column groups."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
rows = [dist.new_group(pair) for pair in ([0, 1], [2, 3])]
columns = [dist.new_group(pair) for pair in ([0, 2], [1, 3])]


def allocate(step):
    return torch.ones(4).view(3 if (rank, step) == (2, 3) else 4)


for step in range(6):
    try:
        activations = allocate(step)
        dist.all_reduce(activations, group=rows[rank // 2])
        dist.all_reduce(activations, group=columns[rank % 2])
    except RuntimeError:  # FAULT
        print("skipping a batch")
dist.barrier()
