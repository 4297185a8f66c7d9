"""ranks 3, culprits 0. A detection loss returns early for an image without objects."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()


def box_loss(predictions, boxes):
    if len(boxes) == 0:  # FAULT
        return predictions.sum() * 0  # FAULT
    count = torch.tensor([float(len(boxes))])
    dist.all_reduce(count)
    return predictions.sum() / count


model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
for step in range(9):
    boxes = torch.ones(0 if (rank, step) == (0, 5) else 2, 4)
    box_loss(model(torch.ones(4)), boxes).backward()
dist.destroy_process_group()
