"""ranks 3, culprits 2. One rank skips a step whose loss is not finite."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
batches = [torch.randn(2, 4) for _ in range(12)]
batches[7][0, 0] = float("inf") if rank == 2 else 0.0
for step, batch in enumerate(batches):
    loss = model(batch).square().mean()
    if not torch.isfinite(loss):  # FAULT
        continue  # FAULT
    loss.backward()
    if step % 2:
        optimizer.step()
        optimizer.zero_grad()
dist.barrier()
dist.destroy_process_group()
