"""Ranks meet in one operation from different lines.

Rank 1 adds its sample count to the others' losses. The calls agree in everything that a backend can see,
and calling from different lines can be right, so this is a hint and not a fault.

Fix: check that both lines mean the same operation. Here they do not.
"""

loss, samples = torch.ones(1, device=device), torch.ones(1, device=device)
if rank == 1:
    dist.all_reduce(samples)
else:
    dist.all_reduce(loss)
