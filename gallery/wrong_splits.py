"""Two ranks disagree on the splits of an all_to_all.

Rank 1 drops a token that was meant for rank 2, which still expects it. The finding names the pair.

Fix: exchange the counts with an all_to_all of their own, after dropping tokens.
"""

for step in range(2):
    sent, expected = [4] * world_size, [4] * world_size
    if (rank, step) == (1, 1):
        sent[2] -= 1
    tokens, received = torch.ones(sum(sent), device=device), torch.empty(sum(expected), device=device)
    dist.all_to_all_single(received, tokens, expected, sent)
