"""Sees and records every operation on PyTorch's process groups."""
