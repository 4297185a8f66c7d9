"""Only rank 0 steps the scheduler.

Its learning rate falls and the others' does not, so the replicas drift apart. Nothing hangs, and the
checkpoint is not the model that the other ranks trained.

Fix: step the scheduler on every rank. `%flight repair --from 1` makes the replicas equal again.
"""

torch.manual_seed(rank)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 4, device=device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=5)

for _ in range(20):
    optimizer.zero_grad()
    model(torch.randn(8, 16, device=device)).square().mean().backward()
    optimizer.step()
    if rank == 0:
        scheduler.step()
