"""Keeps models, optimizers and other tensors intact through an abort."""
