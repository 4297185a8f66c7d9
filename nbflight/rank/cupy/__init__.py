"""Records and aborts the NCCL communicators of CuPy, and so of cupyx.distributed. Needs no torch."""
