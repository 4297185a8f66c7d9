"""A branch leaves a DDP parameter unused on one rank.

In the last step rank 1's batch has no image, so its image layer gets no gradient. DDP reduces a bucket only
once all of its gradients are there: rank 1 never does, and the others wait in backward.

Fix: pass `find_unused_parameters=True` to DDP, or run every layer and multiply unwanted results by zero.
"""


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.text, self.image = torch.nn.Linear(16, 4), torch.nn.Linear(16, 4)

    def forward(self, batch, has_image):
        return self.text(batch) + (self.image(batch) if has_image else 0)


model = torch.nn.parallel.DistributedDataParallel(Encoder().to(device))
for step in range(4):
    loss = model(torch.ones(8, 16, device=device), has_image=(rank, step) != (1, 3)).sum()
    loss.backward()
