"""Only some ranks run an FSDP module.

Running a sharded module gathers its weights from all ranks. In the last step rank 3 has no use for the
expert, so its all_gather of the head meets the others' all_gather of the expert.

Fix: run every sharded module on every rank, on an empty batch if need be, or shard only their parent.
"""

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

mesh = init_device_mesh(device.type, (world_size,))
expert = fully_shard(torch.nn.Linear(16, 16, device=device), mesh=mesh)
head = fully_shard(torch.nn.Linear(16, 4, device=device), mesh=mesh)

for step in range(3):
    hidden = torch.ones(8, 16, device=device)
    if (rank, step) != (3, 2):
        hidden = expert(hidden)
    head(hidden).sum().backward()
