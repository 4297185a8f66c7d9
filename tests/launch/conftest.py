import pytest

from tests.launch.support import Launch
from tests.monitor.conftest import puppets, root  # noqa: F401 - fixtures.


@pytest.fixture
def launch(root, tmp_path):  # noqa: F811
    started = []

    def start(*command, **environment):
        started.append(Launch(command, environment, tmp_path / f"output-{len(started)}"))
        return started[-1]

    yield start
    for each in started:
        each.close()
