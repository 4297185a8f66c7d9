"""PyTorch's recorder has names of its own for operations and dtypes."""

# ProcessGroupNCCL and its ports, which write their entries themselves. Every torchfrtrace knows their form.
NCCL_LIKE = ("nccl", "ncclx", "xccl", "rccl")
OPERATIONS = {
    "_all_gather_base": "all_gather_into_tensor",
    "_reduce_scatter_base": "reduce_scatter_tensor",
    "all_reduce_barrier": "barrier",
    "allreduce_coalesced": "all_reduce_coalesced",
}
# Further names that are read and never written.
OTHER_OPERATIONS = {
    "allgather_coalesced": "all_gather_coalesced",
    "all_gather_single": "all_gather_into_tensor",
    "reduce_scatter_single": "reduce_scatter_tensor",
    "all_to_all_v_single": "all_to_all_single",
    "sparse_all_reduce": "all_reduce",
    "_broadcast_oop": "broadcast",
    "_reduce_oop": "reduce",
}
DTYPES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "Float8_e4m3fn": "float8_e4m3fn",
    "Float8_e5m2": "float8_e5m2",
}
