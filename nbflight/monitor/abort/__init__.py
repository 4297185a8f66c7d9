"""The monitor's side of an abort: when to begin one, and how to lead the ranks through it."""
