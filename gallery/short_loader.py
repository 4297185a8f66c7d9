"""One rank's loader is a batch short.

Rank 2 leaves the training loop early. Its all_reduce of the validation metric meets the others' all_reduce
of gradients. NCCL may complete the two with no error, and mix the metric into the gradients.

Fix: give every rank as many batches (`DistributedSampler` pads them), or train under `model.join()`.
"""

model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 4, device=device))
loader = torch.ones(3 if rank == 2 else 4, 8, 16, device=device)
accuracy = torch.ones(1, device=device)

for batch in loader:
    model(batch).sum().backward()
dist.all_reduce(accuracy)
