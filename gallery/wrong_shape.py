"""One rank reduces a tensor of another size.

`bincount` is as long as the largest label that it saw, and rank 1 saw no label 9. Gloo would kill a
process over this, so nbflight raises an exception instead. NCCL may return wrong counts with no error.

Fix: make the size independent of the data, here with `minlength=10`.
"""

for largest in (9, 7 if rank == 1 else 9):
    counts = torch.bincount(torch.tensor([0, 3, largest])).to(device)
    dist.all_reduce(counts)
