"""Records the calls that reach NCCL without PyTorch or CuPy, through NCCL's interface for profilers."""
