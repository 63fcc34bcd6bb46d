"""Checkpoints of several gigabytes. This needs 14 GB of temporary space."""

import json
import os
import sys
import time

import numpy as np
from safetensors.numpy import save_file

import tensorlib
from benchmarks.launch import BARS
from benchmarks.timing import COMMAND, medians, memory, process
from tests.support.app import app, chromium, new_page, settle

SHARDS, PER_SHARD = 10, 15
OPEN = "import sys, tensorlib; run = tensorlib.open(sys.argv[1]); [run.info(name) for name in run.names()]"


def write_model(folder, side):
    folder.mkdir()
    weight = np.random.default_rng(0).standard_normal((side, side), np.float32)
    places = {
        f"layers.{at}.weight": f"model-{at // PER_SHARD + 1:05}-of-{SHARDS:05}.safetensors"
        for at in range(SHARDS * PER_SHARD)
    }
    for file in set(places.values()):
        save_file({name: weight for name in places if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def halves(model):
    """Two checkpoints with the same names, made of links to a model's shards."""
    for half in range(2):
        for at, shard in enumerate(sorted(model.glob("*.safetensors"))[half * 5 : half * 5 + 5]):
            (model.parent / f"{model.name}{half}").mkdir(exist_ok=True)
            os.link(shard, model.parent / f"{model.name}{half}" / f"part{at}.safetensors")
    return model.parent / f"{model.name}0", model.parent / f"{model.name}1"


def listing(path):
    run = tensorlib.open(path)
    return [run.info(name) for name in run.names()]


def in_the_app(browser, model, cache):
    """Seconds until the names, all figures and the findings show; and megabytes."""
    with app(model, env={"TENSORLOUPE_CACHE": str(cache)}) as server:
        page, started = new_page(browser), time.perf_counter()
        page.set_default_timeout(600_000)
        page.goto(server.url)
        marks = []
        for selector in (
            ":text-is('layers.0.weight')",
            ".st-key-save_tensors",
            ":text('What was checked')",
        ):
            page.wait_for_selector(selector, state="attached")
            marks.append(time.perf_counter() - started)
        settle(page).context.close()
        return marks, memory(server)


def leaving_midway(browser, model, cache):
    """Seconds to another page's histogram, asked for while the overview is still filling in."""
    with app(model, env={"TENSORLOUPE_CACHE": str(cache)}) as server:
        page = new_page(browser)
        page.goto(server.url)
        page.wait_for_selector(":text-is('layers.0.weight')", state="attached")
        page.get_by_text("Reading tensors").wait_for()
        started = time.perf_counter()
        page.get_by_test_id("stTopNavLink").filter(has_text="Histograms").last.click()
        page.wait_for_selector(BARS)
        return time.perf_counter() - started


def measure(folder):
    with (folder / "one.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (750, 10**6)})
        for _ in range(750):
            file.write(np.random.default_rng(0).standard_normal(10**6, np.float32).tobytes())
    took, peak = process([*COMMAND, "stats", folder / "one.npy"])
    yield "stats on one 3 GB tensor", f"{peak:.0f} MB, {took:.1f} s"
    (folder / "one.npy").unlink()

    large, small = write_model(folder / "large", 4096), write_model(folder / "small", 128)
    (a, b), (tiny, _) = halves(large), halves(small)
    times = [time * 1e3 for time in medians(lambda: listing(a), lambda: listing(tiny))]
    peaks = [process([sys.executable, "-c", OPEN, path])[1] for path in (a, tiny)]
    yield "listing 5 GB and 5 MB", f"{times[0]:.1f} and {times[1]:.1f} ms; {peaks[0]:.0f} and {peaks[1]:.0f} MB"
    took, peak = process([*COMMAND, "compare", a, b, "--by-order"])
    yield "comparing two of 5 GB", f"{peak:.0f} MB, {took:.0f} s"

    cold, warm = (process([*COMMAND, "index", large])[0] for _ in range(2))
    yield "all summaries of 10 GB again, whole commands", f"{cold / warm:.0f}× faster ({cold:.2f} and {warm:.2f} s)"

    with chromium() as browser:
        for name, model in ("10 MB", small), ("10 GB", large), ("10 GB after a restart", large):
            marks, peak = in_the_app(browser, model, folder / "app-cache")
            yield (
                f"{name} in the app",
                "names {:.1f} s, figures {:.1f} s, findings {:.1f} s".format(*marks) + f"; {peak:.0f} MB",
            )
        yield "another page, while 10 GB fills in", f"{leaving_midway(browser, large, folder / 'other-cache'):.1f} s"
