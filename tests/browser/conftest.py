"""A new browser context costs several seconds of loading and compiling, so tests share tabs where they can.

The browser ends with this package, since Playwright keeps an event loop running that other tests can't share.
"""

import pytest

from tests.support.app import app, chromium, new_page

# A page lives for a second or two, so a GPU's emulation, fully optimised scripts and collected garbage don't pay.
SCRIPT_ENGINE = [
    *("--no-opt", "--single-threaded", "--no-flush-bytecode"),
    *("--min-semi-space-size=64", "--max-semi-space-size=64", "--initial-old-space-size=1024"),
]
THRIFTY = ["--disable-gpu", "--disable-software-rasterizer", f"--js-flags={' '.join(SCRIPT_ENGINE)}"]


@pytest.fixture(scope="package")
def browser():
    with chromium(THRIFTY) as started:
        yield started


@pytest.fixture(scope="package")
def url():
    with app() as server:
        yield server.url


@pytest.fixture(scope="package")
def _tabs(browser):
    return {}


def _shared_tab(tabs, browser, name, **options):
    if name not in tabs or tabs[name].is_closed():
        tabs[name] = new_page(browser, **options)
    yield tabs[name]
    tabs[name].errors.clear()
    tabs[name].context.clear_cookies()


@pytest.fixture
def page(_tabs, browser):
    yield from _shared_tab(_tabs, browser, "page", width=1280)


@pytest.fixture
def stranger(_tabs, browser):
    """Another visitor."""
    yield from _shared_tab(_tabs, browser, "stranger", width=1280)


@pytest.fixture
def slow_page(_tabs, browser):
    yield from _shared_tab(_tabs, browser, "slow", width=1280, delay=150)


@pytest.fixture
def fresh_page(browser):
    """For a test that changes its tab, or counts its history."""
    opened = new_page(browser)
    yield opened
    opened.context.close()
