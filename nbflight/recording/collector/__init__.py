"""Turns what is read from the rings into recordings."""
