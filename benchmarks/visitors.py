"""Ten browsers on one hosted app, on loopback, for two minutes."""

import asyncio
import random
import statistics
import time

import numpy as np
from playwright.async_api import async_playwright

from benchmarks.timing import memory
from tests.support.app import IDLE, QUIET, app, chromium_path
from tests.support.files import save_all

VISITORS, SECONDS = 10, 120
PAGES = ["Overview", "Histograms", "Activations", "Weight health", "Predictions", "Embeddings", "Compare"]


async def visit(browser, url, number, folder, arrived, times):
    rng, page = random.Random(number), await (await browser.new_context()).new_page()
    page.set_default_timeout(180_000)
    await page.goto(f"{url}/histograms?token=benchmark")
    await page.locator("input[type=file]").first.set_input_files(folder / f"private{number}.npy")
    await page.wait_for_selector(f"text=max {number}")
    if number % 2:  # Half of them go back to the demo, and keep their upload.
        await page.get_by_placeholder("Open a path or URL").fill("demo:faulty")
        await page.keyboard.press("Enter")
    await arrived.wait()
    deadline, current = time.monotonic() + SECONDS, "Histograms"
    while time.monotonic() < deadline:
        await asyncio.sleep(rng.uniform(3, 9))
        current = rng.choice([title for title in PAGES if title != current])
        started = time.perf_counter()
        await page.get_by_test_id("stTopNavLink").filter(has_text=current).last.dispatch_event("click")
        await page.wait_for_function("title => document.title === title", arg=current)
        await page.wait_for_function(IDLE)
        times.append(time.perf_counter() - started)
        text = await page.locator("body").text_content()
        assert not await page.get_by_test_id("stException").count(), text
        assert [other for other in range(VISITORS) if f"private{other}" in text] == [number]


async def crowd(server, folder):
    times, sizes, arrived = [], [], asyncio.Barrier(VISITORS + 1)

    async def watch():
        await arrived.wait()
        for _ in range(6):
            await asyncio.sleep(SECONDS / 6)
            sizes.append(memory(server, "VmRSS"))

    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium_path(), args=QUIET)
        await asyncio.gather(watch(), *(visit(browser, server.url, n, folder, arrived, times) for n in range(VISITORS)))
    return times, sizes


def measure(folder):
    save_all(
        folder, {f"private{number}": np.linspace(-1, number, 250_000).reshape(500, 500) for number in range(VISITORS)}
    )
    with app(env={"TENSORLOUPE_TOKEN": "benchmark"}) as server:
        times, sizes = asyncio.run(crowd(server, folder))
        assert "Traceback" not in server.output(), server.output()
    median, slow = statistics.median(times), statistics.quantiles(times, n=20)[-1]
    yield (
        f"{len(times)} page changes, no errors or foreign uploads",
        f"median {median:.2f} s, 95th percentile {slow:.2f} s",
    )
    yield "the server's memory every 20 s", ", ".join(f"{size:.0f}" for size in sizes) + " MB"
