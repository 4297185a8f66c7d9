"""ranks 2, culprits 1. Each rank stops by its own validation loss."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
model = fully_shard(torch.nn.Linear(8, 8), mesh=init_device_mesh("cpu", (2,)))
losses = [[5, 4, 3, 2, 1, 0], [5, 4, 4, 4, 4, 4]][dist.get_rank()]
best = 9
patience = 2
for loss in losses:
    model(torch.ones(8)).sum().backward()
    if loss < best:
        best = loss
    else:
        patience -= 1
    if patience == 0:  # FAULT
        break
dist.barrier()
