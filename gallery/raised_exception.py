"""One rank raises, and the others wait for it.

Rank 3's last batch is empty. The finding holds its exception and a summary of its locals.

Fix: correct that line. To survive such errors, catch them and agree with the other ranks on what to do.
"""


def mean_length(batch):
    return sum(map(len, batch)) / len(batch)


for step in range(3):
    batch = [] if (rank, step) == (3, 2) else ["a cat", "a dog"]
    dist.all_reduce(torch.tensor(mean_length(batch), device=device))
