import pytest

from tests.support.app import app, chromium, new_page


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def page(browser):
    opened = new_page(browser)
    yield opened
    opened.context.close()


@pytest.fixture(scope="module")
def url():
    with app() as server:
        yield server.url
