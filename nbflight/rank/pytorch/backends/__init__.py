"""Aborts and rebuilds process groups and their backends."""
