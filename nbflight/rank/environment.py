"""Environment variables for the ranks that nbflight starts itself."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

# With these PyTorch neither ends the process nor polls the store for dumps: nbflight does both.
ERROR_HANDLING_OFF = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_DESYNC_DEBUG": "0",  # It would switch error handling on again.
    # After a timeout PyTorch's watchdog would sleep four times this, and keep new operations out meanwhile.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
}
_STATIC_LAUNCHER = "TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER"


def sharing_environment(rank: int) -> dict[str, str]:
    """Lets ranks share a GPU. NCCL allows that only if it believes that they are on separate hosts."""
    # They then talk over the loopback, whatever network the cluster's own settings ask for.
    loopback = {"NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    return {"NCCL_HOSTID": f"nbflight-{rank}", **loopback}


def abortable_environment() -> dict[str, str]:
    """NVIDIA's guide to aborting within a process requires that NVLink SHARP is off."""
    return {"NCCL_NVLS_ENABLE": os.environ.get("NCCL_NVLS_ENABLE", "0")}


def rank_environment(backend: str, rank: int, shared: bool) -> dict[str, str]:
    # A notebook's ranks are on one host, so their libraries need listen on no other interface.
    local = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    # PyTorch's own recorder would note every operation a second time, at a cost like nbflight's.
    wanted = {"TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"} & set(os.environ)
    local |= {} if wanted else {"TORCH_FR_BUFFER_SIZE": "0"}
    # Inductor's own launcher keeps the GIL while the launch queue is full, so that no abort could begin.
    # Triton's lets it go.
    local |= {_STATIC_LAUNCHER: os.environ.get(_STATIC_LAUNCHER, "0")}
    return local | (sharing_environment(rank) if backend == "nccl" and shared else {})


@contextmanager
def environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
