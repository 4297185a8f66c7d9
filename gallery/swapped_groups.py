"""One rank uses two groups in the other order.

In the last step rank 1 enters the second group first. It waits there for the others, who wait for it in
the first group.

Fix: issue operations in the same order on all ranks, also when they are on different groups.
"""

gradients, metrics = dist.new_group(group_desc="gradients"), dist.new_group(group_desc="metrics")
values = torch.ones(64, device=device)

for step in range(3):
    for group in (metrics, gradients) if (rank, step) == (1, 2) else (gradients, metrics):
        dist.all_reduce(values, group=group)
