from tests.launch.conftest import launch, root  # noqa: F401 - fixtures.
