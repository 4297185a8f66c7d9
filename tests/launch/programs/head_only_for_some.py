"""ranks 3, culprits 1. A branch in forward leaves one rank's head without gradients."""

import torch
import torch.distributed as dist
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Linear(4, 4)
        self.head = nn.Linear(4, 4)

    def forward(self, x, has_labels):
        x = self.trunk(x)
        if has_labels:  # FAULT
            x = self.head(x)
        return x.sum()


dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(Model())
for step in range(8):
    model(torch.ones(4), (dist.get_rank(), step) != (1, 4)).backward()
