"""CUDA through its driver, for PyTorch and CuPy alike."""
