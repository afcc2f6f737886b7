"""The fixtures of the dashboard's tests."""

import pytest

from tests.support.dashboard import open_browser, open_page


@pytest.fixture(scope="module")
def browser():
    """Playwright keeps an event loop running, so the browser must not outlast the module that uses it."""
    with open_browser() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with open_page(browser) as page:
        yield page
