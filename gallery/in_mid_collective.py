"""A job that is nearly always inside a collective.

Press Dump while it runs. The dump has open operations, and ranks that are ahead of others, and no fault.
"""

for _ in range(10):
    for size in (2**8, 2**12, 2**16, 2**18, 2**20, 2**22):
        dist.all_reduce(torch.zeros(size, device=device))
