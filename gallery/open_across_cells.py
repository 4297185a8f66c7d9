"""An asynchronous operation stays open from one cell to the next.

When the first cell ends, rank 0 has not called the all_reduce. But nobody waits for it yet.
"""

values = torch.ones(64, device=device)
dist.all_reduce(values)
if rank != 0:
    work = dist.all_reduce(values, async_op=True)

# %%
if rank == 0:
    work = dist.all_reduce(values, async_op=True)
work.wait()
