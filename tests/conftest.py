import os
import shutil
import socket
import tempfile
from pathlib import Path

import pytest

HAS_GPU = Path("/dev/nvidiactl").exists()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


@pytest.fixture(scope="session", params=["gloo", pytest.param("nccl", marks=[pytest.mark.nccl, needs_gpu])])
def backend(request):
    return request.param


@pytest.fixture(scope="session", autouse=True)
def job_root():
    """Keep the tests' jobs apart from the user's. The path is short because it holds Unix sockets."""
    root = tempfile.mkdtemp(prefix="nbf")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NBFLIGHT_DIR", root)
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("GLOO_SOCKET_IFNAME", os.environ.get("GLOO_SOCKET_IFNAME", "lo"))
        yield Path(root)
    shutil.rmtree(root, ignore_errors=True)


@pytest.fixture
def unused_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
