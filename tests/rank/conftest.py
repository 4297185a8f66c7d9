import pytest


@pytest.fixture(scope="module")
def stall_after():
    return 1
