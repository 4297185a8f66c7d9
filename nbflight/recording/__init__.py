"""The data model and the ring file. Knows nothing of the rest of nbflight."""
