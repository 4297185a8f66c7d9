"""One rank skips an all_reduce.

Rank 2's loss is not finite in the last step, so it skips the rest of that step. The others wait for it
in the all_reduce. Its cell has ended, so more waiting cannot help: the finding is proven.

Fix: decide together. Reduce a flag first, and let all ranks skip the step or none.
"""

for step in range(5):
    loss = torch.tensor(float("nan") if (rank, step) == (2, 4) else 1.0, device=device)
    if not loss.isfinite():
        continue
    dist.all_reduce(loss)
