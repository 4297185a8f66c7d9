"""ranks 3, culprits any. Only rank 0 knows the step to resume from."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
start = 0
if rank == 0:  # FAULT
    start = 4
for _step in range(start, 10):  # FAULT
    dist.all_reduce(torch.ones(4))
dist.barrier()
dist.destroy_process_group()
