"""ranks 3, culprits any. Ranks decide by their own clocks when to reduce the metrics."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()


class Logger:
    def __init__(self):
        self.last = 0.0

    def maybe_log(self, now, loss):
        if now - self.last > 10:  # FAULT
            self.last = now
            dist.reduce(loss, 0)


logger = Logger()
for step in range(30):
    dist.all_reduce(torch.ones(32))
    logger.maybe_log(step * (1.3 if rank == 2 else 1.0), torch.ones(()))
dist.barrier()
dist.destroy_process_group()
