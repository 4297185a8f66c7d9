"""Rank 0 calls a different operation.

Only rank 0 logs the loss, so it was changed to a reduce, while the others still call all_reduce. The
majority is taken to be right, also against rank 0.

Fix: call the same operation on all ranks. `reduce` too is called by all, not only by its destination.
"""

loss = torch.ones(1, device=device)
dist.all_reduce(loss)

if rank == 0:
    dist.reduce(loss, dst=0)
else:
    dist.all_reduce(loss)
