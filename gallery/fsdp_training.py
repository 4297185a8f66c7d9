"""FSDP2 with Adam.

Each layer's weights are gathered, and its gradients scattered, while other layers compute.
"""

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

mesh = init_device_mesh(device.type, (world_size,))
model = torch.nn.Sequential(*(torch.nn.Linear(width, 2 * width, device=device) for width in (64, 128, 256)))
for module in (*model, model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.Adam(model.parameters())

for _ in range(5):
    optimizer.zero_grad()
    model(torch.randn(8, 64, device=device)).square().mean().backward()
    optimizer.step()
