import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.kernel import Notebook

# A shell ignores SIGINT in what it starts in the background, and the jobs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

HAS_GPU = Path("/dev/nvidiactl").exists()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


def pytest_sessionstart(session):
    """Otherwise a rank's tap would depend on how far an earlier test's build had come."""
    os.environ.setdefault(
        "XDG_CACHE_HOME", str(Path.home() / ".cache")
    )  # Some tests have a home of their own.
    if not hasattr(session.config, "workerinput"):
        subprocess.run([sys.executable, "-m", "nbflight", "build"], check=True, stdout=subprocess.DEVNULL)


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


@pytest.fixture(scope="module")
def stall_after():
    return 3


@pytest.fixture(scope="module")
def shared_notebook(backend, stall_after, tmp_path_factory):
    with Notebook(tmp_path_factory.mktemp("my notebooks")) as notebook:
        notebook.start_ranks(3, backend, f"--stall-after {stall_after}")
        yield notebook


@pytest.fixture
def ranks(shared_notebook):
    """The notebook that a module shares. A test must leave them able to run a collective."""
    yield shared_notebook
    for cell in [cell for cell in shared_notebook.cells.values() if not cell.done]:
        shared_notebook.monitor().abort()
        cell.wait()
    code = "sum_ = torch.ones(1, device=device)\ndist.all_reduce(sum_)\nassert sum_.item() == world_size"
    check = shared_notebook.begin(f"%%ranks\n{code}", stdin=False)
    assert check.wait().reply["status"] == "ok", check.text + check.error


@pytest.fixture
def notebook(tmp_path):
    with Notebook(tmp_path) as started:
        yield started
