"""From launch to the first histogram in Chromium, and a move of the step slider."""

import itertools
import statistics
import sys
import time
from pathlib import Path

import numpy as np
from torch.utils.tensorboard import SummaryWriter

from tests.support.app import app, chromium, free_port, new_page, running, settle
from tests.support.files import save_all

BARE = """
import altair as alt, numpy as np, pandas as pd, streamlit as st
step = st.select_slider("Step", range(10), 9)
counts, edges = np.histogram(np.random.default_rng(step).normal(size=10_000), 64)
st.altair_chart(alt.Chart(pd.DataFrame({"x": edges[:-1], "n": counts})).mark_bar().encode(x="x", y="n"))
"""
BARS = "[data-testid=stVegaLiteChart] .mark-rect path[aria-label]"
# Resolves with the milliseconds from a key press on the slider until the chart has been drawn anew.
MOVE = """selector => { window.moved = new Promise(resolve => {
    const drawing = () => [...document.querySelectorAll(selector)].map(bar => bar.getAttribute("d")).join();
    const before = drawing();
    addEventListener("keydown", () => {
        const started = performance.now();
        const look = () => drawing() && drawing() !== before
            ? resolve(performance.now() - started) : setTimeout(look, 4);
        look();
    }, {once: true, capture: true});
})}"""


def slider_milliseconds(page):
    times = []
    for key in ["ArrowLeft", "ArrowRight"] * 8:
        settle(page).evaluate(MOVE, BARS)
        page.get_by_role("slider").first.press(key)
        times.append(page.evaluate("window.moved"))
    return statistics.median(times[2:])


def measure(folder):
    rng = np.random.default_rng(0)
    arrays = {
        (step, f"layer{at}.weight"): rng.standard_normal((100, 100), np.float32)
        for step in range(10)
        for at in range(20)
    }
    run = save_all(folder / "run", {f"step_{step}/{name}": array for (step, name), array in arrays.items()})
    with SummaryWriter(folder / "board") as writer:
        for (step, name), array in arrays.items():
            writer.add_histogram(name, array, step)
    (folder / "bare.py").write_text(BARE)
    fresh = (str(folder / f"empty{at}") for at in itertools.count())
    loopback = {"STREAMLIT_SERVER_ADDRESS": "127.0.0.1", "STREAMLIT_BROWSER_GATHER_USAGE_STATS": "false"}

    def ours(page, env=None):
        with app(run, env={"TENSORLOUPE_CACHE": next(fresh), **(env or {})}) as server:
            page.goto(f"{server.url}/histograms")
            yield page.wait_for_selector(BARS)

    def very_first(page):
        return ours(page, {"NUMBA_CACHE_DIR": next(fresh)})

    def bare(page):
        with app(script=folder / "bare.py", env=loopback, cwd=folder) as server:
            page.goto(server.url)
            yield page.wait_for_selector(BARS)

    def tensorboard(page):
        url = f"http://127.0.0.1:{(port := free_port())}"
        command = [Path(sys.executable).with_name("tensorboard"), "--logdir", folder / "board", "--host", "127.0.0.1"]
        with running([*command, "--port", port], f"{url}/data/plugin/histograms/tags"):
            page.goto(f"{url}/#histograms")
            yield page.wait_for_selector("vz-histogram-timeseries path.outline")

    times, moves = {start: [] for start in (ours, very_first, bare, tensorboard)}, {ours: [], bare: []}
    with chromium() as browser:
        for attempt, start in itertools.product(range(9), times):
            time.sleep(1)  # The last server and its page are still being cleared away.
            page, started = new_page(browser), time.perf_counter()
            for _ in start(page):
                times[start].append(time.perf_counter() - started)
                if attempt < 3 and start in moves:
                    moves[start].append(slider_milliseconds(page))
            page.context.close()
    mine, first, plain, board = map(statistics.median, times.values())
    yield (
        "launch",
        f"{mine:.2f} s: {mine / plain:.2f}× a bare page ({plain:.2f} s), "
        f"{mine / board:.2f}× TensorBoard ({board:.2f} s)",
    )
    yield "launch with nothing compiled", f"{first:.2f} s"
    mine, plain = map(statistics.median, moves.values())
    yield "slider", f"{mine / plain:.2f}× a bare page ({mine:.0f} and {plain:.0f} ms)"
