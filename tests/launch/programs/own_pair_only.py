"""ranks 4, culprits any, nccl. Each rank makes only the group that it is in."""

import os

import torch
import torch.distributed as dist

from nbflight.rank.environment import sharing_environment

rank = int(os.environ["RANK"])
os.environ.update(sharing_environment(rank))
dist.init_process_group("nccl")
group = dist.new_group([0, 3] if rank in (0, 3) else [1, 2])  # FAULT
total = torch.ones(1, device="cuda:0")
dist.all_reduce(total, group=group)
total.item()
