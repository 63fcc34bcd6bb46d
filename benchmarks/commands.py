"""Whole commands with an empty cache, each beside the script that a user would write instead."""

import itertools
import sys
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.models import write_llama, write_scalars
from benchmarks.timing import COMMAND, memory, process, seconds
from tests.support.app import app, chromium, new_page, visit

TORCH_CHECK = """import sys, safetensors
with safetensors.safe_open(sys.argv[1], "pt") as file:
    for name in file.keys():
        x = file.get_tensor(name).float()
        print(name, x.min(), x.max(), x.mean(), x.std(), x.abs().amax(-1).min())"""
TORCH_COMPARE = """import sys, safetensors, torch
with safetensors.safe_open(sys.argv[1], "pt") as a, safetensors.safe_open(sys.argv[2], "pt") as b:
    for name in a.keys():
        x, y = a.get_tensor(name).float().ravel(), b.get_tensor(name).float().ravel()
        gap = x - y
        print(name, gap.abs().max(), gap.norm() / x.norm(), x @ y / x.norm() / y.norm())"""
ACCUMULATOR = """import sys
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
log = EventAccumulator(sys.argv[1], {"scalars": 0}).Reload()
print([min(event.value for event in log.Scalars(tag)) for tag in log.Tags()["scalars"]])"""
_caches = itertools.count()


def ours(folder, *words):
    return process([*COMMAND, *words], {"TENSORLOUPE_CACHE": str(folder / f"cache{next(_caches)}")})


def cached(paths):
    """Reads them, since a virtual machine may have dropped them from its page cache while it was busy with others."""
    for path in filter(Path.is_file, paths):
        with path.open("rb") as file:
            while file.read(2**22):
                pass
    return paths


def beside(folder, words, script, rounds=5):
    turns = [
        (
            ours(folder, words[0], *cached(words[1:])),
            process([sys.executable, "-c", script, *cached(words[1:])]),
        )
        for _ in range(rounds)
    ]
    (took, peak), (its_time, its_peak) = np.median(turns, axis=0)
    return f"{its_time / took:.1f}× the peer ({took:.1f} and {its_time:.1f} s; {peak:.0f} and {its_peak:.0f} MB)"


def alone(folder, *words):
    return "{:.1f} s, {:.0f} MB".format(*ours(folder, *words))


def in_the_app(browser, folder, path, page_name):
    """Gives the seconds, the peak and the megabytes that stay once the visitor has left."""
    with app(path, env={"TENSORLOUPE_CACHE": str(folder / f"cache{next(_caches)}")}) as server:
        page = new_page(browser)
        page.set_default_timeout(600_000)
        took = seconds(lambda: visit(page, f"{server.url}/{page_name}"))
        page.context.close()
        time.sleep(2)
        return f"{took:.1f} s, {memory(server):.0f} MB at most and {memory(server, 'VmRSS'):.0f} MB afterwards"


def of_a_model(folder, browser):
    a, b = folder / "model.safetensors", folder / "perturbed.safetensors"
    write_llama(a, b)
    ours(folder, "compare", "demo:healthy", "demo:faulty"), ours(folder, "check", a)  # This compiles the kernels.
    yield "check of 2 GB", beside(folder, ["check", a], TORCH_CHECK)
    yield "compare of 2 GB", beside(folder, ["compare", a, b], TORCH_COMPARE)
    yield "neighbours in 128k×2048", alone(folder, "neighbours", a, "--of", 5)
    yield "its map in the app", in_the_app(browser, folder, a, "embeddings?row=5")


def of_scalars(folder, browser):
    yield "check of 200,000 scalars", beside(folder, ["check", write_scalars(folder / "short", 20_000)], ACCUMULATOR)
    yield "check of 5 million", alone(folder, "check", write_scalars(folder / "long", 500_000, checksums=False))


def of_dead_channels(folder, browser):
    weights = np.random.default_rng(0).standard_normal((40_000, 16, 16), np.float32)
    weights[:, 3] = 0
    for count in 10_000, 40_000:
        path = folder / f"dead{count}.safetensors"
        save_file({f"layers.{at // 500}.experts.{at % 500}.weight": weights[at] for at in range(count)}, path)
        yield f"check of {count:,} weights with a dead channel", alone(folder, "check", path)
        yield "their Weight health", in_the_app(browser, folder, path, "weight-health")


def of_scores(folder, browser):
    rng = np.random.default_rng(0)
    for shape in (50_000, 1000), (200, 19, 256, 512):
        (run := folder / f"scores{len(shape)}").mkdir()
        logits = np.lib.format.open_memmap(run / "logits.npy", "w+", np.float32, shape)
        logits.reshape(200, -1)[:] = rng.standard_normal(logits.size // 200, np.float32)
        logits.flush()
        np.save(run / "labels.npy", rng.integers(shape[1], size=(shape[0], *shape[2:])))
        yield f"score of {shape}", alone(folder, "score", run)
        yield "the same in the app", in_the_app(browser, folder, run, "predictions")


def measure(folder):
    with chromium() as browser:
        for part in of_a_model, of_scalars, of_dead_channels, of_scores:
            yield from part(folder, browser)
