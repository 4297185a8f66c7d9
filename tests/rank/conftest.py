import os
import subprocess

import pytest

from tests.conftest import HAS_GPU
from tests.support.scripts import REPOSITORY


@pytest.fixture(scope="module")
def stall_after():
    return 1


@pytest.fixture(scope="session")
def fake_driver(tmp_path_factory):
    """The environment in which a rank finds a stand-in for CUDA's driver."""
    if HAS_GPU:
        pytest.skip("torch would use it too")
    folder = tmp_path_factory.mktemp("driver")
    source = REPOSITORY / "tests/support/fake_driver.cpp"
    subprocess.run(["c++", "-shared", "-fPIC", source, "-o", folder / "libcuda.so.1"], check=True)
    return {"LD_LIBRARY_PATH": f"{folder}:{os.environ.get('LD_LIBRARY_PATH', '')}"}
