"""A sharded state dict is gathered on rank 0 only.

Only rank 0 writes the checkpoint, so only rank 0 asks for the full state dict. But the weights are sharded,
and gathering them is a collective that needs every rank.

Fix: get the state dict on all ranks, and put only `torch.save` under `if rank == 0`.
"""

from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

model = fully_shard(torch.nn.Linear(16, 16, device=device), mesh=init_device_mesh(device.type, (world_size,)))
model(torch.ones(8, 16, device=device)).sum().backward()

if rank == 0:
    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
