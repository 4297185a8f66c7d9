"""ranks 2, culprits any. Ranks synchronise when each has seen enough tokens of its own."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
model = torch.nn.Linear(4, 1)
tokens = 0
for step in range(20):
    batch = torch.randn(5 + rank * (step > 8) * 3, 4)
    model(batch).sum().backward()
    tokens += len(batch)
    if rank == 0 and step % 5 == 0:
        print(step)
    if tokens >= 15:  # FAULT
        tokens = 0
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
dist.barrier()
dist.destroy_process_group()
