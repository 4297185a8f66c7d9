"""ranks 2, culprits any. Tensor-parallel decoding in which each rank samples for itself."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
generator = torch.Generator().manual_seed(rank)


def logits(token):
    partial = torch.full((6,), float(token))
    dist.all_reduce(partial)
    return partial


def generate(limit):
    tokens = [1]
    for _ in range(limit):
        token = torch.multinomial(logits(tokens[-1]).softmax(0), 1, generator=generator).item()
        tokens.append(token)
        if token == 0:  # FAULT
            break  # FAULT
    return tokens


print(generate(200))
dist.barrier()
dist.destroy_process_group()
