"""A notebook's side of an abort: waiting for it, rebuilding the groups, and reporting the outcome."""
