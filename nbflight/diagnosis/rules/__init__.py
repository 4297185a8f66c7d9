"""One file for each kind of finding, with its sentences."""
