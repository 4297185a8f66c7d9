"""ranks 3, culprits 1. A callback stops one rank early, through a flag."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()


class EarlyStopping:
    def __init__(self):
        self.bad_epochs = 0
        self.should_stop = False

    def update(self, improved):
        self.bad_epochs = 0 if improved else self.bad_epochs + 1
        if self.bad_epochs >= 2:  # FAULT
            self.should_stop = True  # FAULT


stopping = EarlyStopping()
epoch = 0
while epoch < 10 and not stopping.should_stop:  # FAULT
    for _ in range(3):
        dist.all_reduce(torch.ones(4))
    stopping.update(improved=rank != 1 or epoch < 3)
    epoch += 1
results = [None] * dist.get_world_size()
dist.all_gather_object(results, epoch)
dist.destroy_process_group()
