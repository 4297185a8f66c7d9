import textwrap

import pytest

from tests.support.kernel import Notebook


class Checked:
    def __init__(self, notebook):
        self.notebook = notebook
        self.monitor = notebook.monitor()
        self.cell = None

    def run(self, code):
        """Runs a cell on the ranks, and returns the warnings about values that then stand."""
        self.cell = self.notebook.run("%%ranks\n" + textwrap.dedent(code).strip())
        assert "no longer checked" not in self.cell.text, self.cell.text
        return self.warnings()

    def assert_headline(self, field, expected):
        """On a busy host a straggler can take the headline."""
        status = self.monitor.status()
        late = [each["summary"] for each in status["diagnosis"]["findings"] if each["kind"] == "straggler"]
        assert status["headline"][field] == expected or status["headline"]["text"] in late, status["headline"]

    def warnings(self):
        diagnosis = self.monitor.status(fresh=True)["diagnosis"]
        assert diagnosis["status"] == "healthy", diagnosis
        return [each for each in diagnosis["findings"] if each["kind"] != "straggler"]


@pytest.fixture(scope="module")
def four_ranks(backend, tmp_path_factory):
    with Notebook(tmp_path_factory.mktemp("values")) as notebook:
        notebook.start_ranks(4, backend, "--stall-after 60")
        notebook.run(
            """
            %%ranks
            from torch import nn
            from torch.nn.parallel import DistributedDataParallel as DDP
            from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
            from tests.values.jobs import Fault, Job, Net
            """
        )
        yield notebook


@pytest.fixture
def checked(four_ranks):
    four_ranks.monitor().dismiss()
    return Checked(four_ranks)
