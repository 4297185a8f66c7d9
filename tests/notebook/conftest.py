import pytest

from tests.support.kernel import Notebook


@pytest.fixture(scope="module")
def shared_notebook(backend, tmp_path_factory):
    with Notebook(tmp_path_factory.mktemp("my notebooks")) as notebook:
        notebook.start_ranks(3, backend, "--stall-after 3")
        yield notebook


@pytest.fixture
def ranks(shared_notebook):
    """A notebook with three ranks. A test must leave them able to run a collective."""
    yield shared_notebook
    for cell in [cell for cell in shared_notebook.cells.values() if not cell.done]:
        shared_notebook.monitor().abort()
        cell.wait()
    check = shared_notebook.begin(
        "%%ranks\nsum_ = torch.ones(1, device=device)\ndist.all_reduce(sum_)\nassert sum_.item() == 3",
        stdin=False,
    )
    assert check.wait().reply["status"] == "ok", check.text + check.error


@pytest.fixture
def notebook(tmp_path):
    with Notebook(tmp_path) as started:
        yield started
