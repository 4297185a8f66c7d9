"""Ranks as kernels of the notebook: starting them, running cells on them, and recovering them."""
