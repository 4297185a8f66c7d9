"""One rank reduces another dtype.

Rank 2 has no samples, and the sum of an empty list is an integer. Its bits are added to the others' floats.

Fix: name the dtype, as in `torch.tensor(sum(losses), dtype=torch.float32)`.
"""

for losses in ([0.5], [] if rank == 2 else [0.5, 0.25]):
    total = torch.tensor(sum(losses), device=device)
    dist.all_reduce(total)
