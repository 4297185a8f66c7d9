"""Ranks gather tensors of different lengths.

Rank 3 has fewer predictions than the others, and each rank assumes that all have as many as it has.

Fix: gather the lengths first and pad to the longest, or use `all_gather_object`.
"""

for length in (8, 5 if rank == 3 else 8):
    predictions = torch.ones(length, device=device)
    gathered = [torch.empty_like(predictions) for _ in range(world_size)]
    dist.all_gather(gathered, predictions)
