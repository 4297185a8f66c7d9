"""One rank takes the maximum while the others sum.

Nothing hangs and nothing raises: the result is just wrong. PyTorch's own dumps do not hold the reduce op.

Fix: pass the same `op` on all ranks.
"""

norm = torch.full((64,), rank + 1.0, device=device)
dist.all_reduce(norm, op=dist.ReduceOp.MAX if rank == 3 else dist.ReduceOp.SUM)
