"""A pipeline with one stage on each rank.

Every rank issues different operations, and the later stages begin by waiting.
"""

from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

stage = PipelineStage(torch.nn.Linear(16, 16, device=device), rank, world_size, device)
schedule = ScheduleGPipe(stage, n_microbatches=4, loss_fn=torch.nn.functional.mse_loss)
batch = torch.ones(8, 16, device=device)

for _ in range(2):
    if rank == 0:
        schedule.step(batch)
    else:
        schedule.step(target=batch if rank == world_size - 1 else None)
