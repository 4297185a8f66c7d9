import pytest

from tests.browser.driver import checked_page
from tests.support.browser import chromium


@pytest.fixture(autouse=True)
def outside_the_checkout(monkeypatch, tmp_path):
    """A job writes in the folder where it was made."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with checked_page(browser) as page:
        yield page
