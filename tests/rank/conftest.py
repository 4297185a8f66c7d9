import pytest

from tests.support.kernel import Notebook


@pytest.fixture(scope="module")
def ranks(backend, tmp_path_factory):
    """A notebook with three ranks, which the module's tests share."""
    with Notebook(tmp_path_factory.mktemp("ranks")) as notebook:
        notebook.start_ranks(3, backend, "--stall-after 1")
        yield notebook


@pytest.fixture
def notebook(ranks):
    """A test that fails in mid-hang must not take the next ones with it."""
    yield ranks
    if not all(cell.done for cell in list(ranks.cells.values())):
        ranks.monitor().abort()
        for cell in list(ranks.cells.values()):
            cell.wait(30)
