"""A rank's side of an abort, whatever its collective library."""
