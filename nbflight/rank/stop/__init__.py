"""A rank's side of the stop button, which ends healthy training between two steps."""
