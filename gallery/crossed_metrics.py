"""Ranks reduce their metrics in different orders.

Each rank adds a key when it first meets that kind of sample. The tensors have one shape, so every all_reduce
completes, and adds one metric to another.

Fix: loop over `sorted(errors)`.
"""

errors = {}
for source in ("code", "news") if rank == 3 else ("news", "code"):
    errors[source] = torch.tensor(100.0 if source == "code" else 1.0, device=device)

for source in errors:
    dist.all_reduce(errors[source])
