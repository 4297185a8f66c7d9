import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

# A shell ignores SIGINT in what it starts in the background, and the jobs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

HAS_GPU = Path("/dev/nvidiactl").exists()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


@pytest.fixture(scope="session", params=["gloo", pytest.param("nccl", marks=[pytest.mark.nccl, needs_gpu])])
def backend(request):
    return request.param


@pytest.fixture(scope="module", autouse=True)
def job_root():
    """Keep each module's jobs apart from others. The path is short because it holds Unix sockets."""
    root = tempfile.mkdtemp(prefix="nbf")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NBFLIGHT_DIR", root)
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("GLOO_SOCKET_IFNAME", os.environ.get("GLOO_SOCKET_IFNAME", "lo"))
        yield Path(root)
    shutil.rmtree(root, ignore_errors=True)
