"""Ranks disagree on the root of a broadcast.

Each rank works out from its own scores who has the best model, and rank 1 comes to another answer.

Fix: agree on the root first, by reducing the scores, and then broadcast.
"""

weights = torch.ones(64, device=device)
for best in (0, 2 if rank == 1 else 0):
    dist.broadcast(weights, src=best)
