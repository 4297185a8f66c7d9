"""An all_to_all in which every rank sends different amounts.

The ranks' shapes differ, and rightly so: each pair agrees on what passes between them.
"""

sent = [rank + 2 * peer for peer in range(world_size)]
expected = [peer + 2 * rank for peer in range(world_size)]
tokens, received = torch.ones(sum(sent), device=device), torch.empty(sum(expected), device=device)
dist.all_to_all_single(received, tokens, expected, sent)
