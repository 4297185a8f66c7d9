"""Keeps credentials out of a recording. Text from the program is hidden unless it is known to be harmless."""
