"""Records, aborts and rebuilds PyTorch's own process groups."""
