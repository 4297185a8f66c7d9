"""One rank reduces its buckets in a different order.

Operations are matched by their order, not by the tensor's name. On rank 1 the gradients became ready in
another order, so its small bucket meets the others' large one.

Fix: reduce in an order that is the same on all ranks, such as `sorted(buckets)`.
"""

buckets = {"encoder": torch.ones(256, device=device), "head": torch.ones(16, device=device)}

for step in range(3):
    ready = ["head", "encoder"] if (rank, step) == (1, 2) else ["encoder", "head"]
    for name in ready:
        dist.all_reduce(buckets[name])
