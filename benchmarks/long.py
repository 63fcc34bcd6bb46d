"""A run of 1,000 tensors by 1,000 steps, beside a tenth of it."""

import time

import numpy as np
from safetensors.numpy import save

from benchmarks.launch import BARS
from benchmarks.timing import COMMAND, memory, process
from tests.support.app import app, chromium, new_page


def measure(folder):
    rng = np.random.default_rng(0)
    content = save({f"layers.{at}.weight": rng.standard_normal((8, 8), np.float32) for at in range(1000)})
    with chromium() as browser:
        for steps in 100, 1000:
            (run := folder / f"run{steps}").mkdir()
            for step in range(steps):
                (run / f"step_{step}.safetensors").write_bytes(content)
            for page_name, shown in ("histograms", BARS), ("", "th:text-is('std')"):
                with app(run, env={"TENSORLOUPE_CACHE": str(folder / f"cache{steps}{page_name}")}) as server:
                    page, started = new_page(browser), time.perf_counter()
                    page.goto(f"{server.url}/{page_name}")
                    page.wait_for_selector(shown, state="attached")
                    took = time.perf_counter() - started
                    yield f"{steps} steps, first screen of /{page_name}", f"{took:.1f} s, {memory(server):.0f} MB"
                    page.context.close()
            took, peak = process([*COMMAND, "stats", run, "--json"])
            yield f"{steps} steps, stats on all", f"{took:.0f} s, {peak:.0f} MB"
