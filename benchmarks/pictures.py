"""Histogram PNGs beside a matplotlib loop that reuses one figure."""

import contextlib
import io
import itertools
import os

import matplotlib
import numpy as np

from benchmarks.timing import medians
from tensorlib.cli import main
from tests.support.files import save_all

COUNT = 100


def measure(folder):
    matplotlib.use("Agg")
    from matplotlib import pyplot

    rng = np.random.default_rng(0)
    run = save_all(folder / "run", {f"layer{at}": rng.standard_normal((32, 28, 28), np.float32) for at in range(COUNT)})
    rounds = itertools.count()

    def export():
        os.environ["TENSORLOUPE_CACHE"] = str(folder / f"cache{next(rounds)}")
        with contextlib.redirect_stdout(io.StringIO()):
            assert main(["export", str(run), "--out", str(folder / "ours"), "--overwrite"]) == 0

    def loop():
        figure, axes = pyplot.subplots(figsize=(6.4, 4))
        steps = axes.stairs([0], [0, 1], fill=True)
        for path in run.iterdir():
            values = np.load(path)
            counts, edges = np.histogram(values, 50)
            steps.set_data(counts, edges)
            title = f"{path.stem}: min {values.min():.3g}, max {values.max():.3g}, std {values.std():.3g}"
            axes.set(title=title, xlim=edges[[0, -1]], ylim=(0, 1.05 * counts.max()))
            figure.savefig(folder / f"{path.stem}.png")
        pyplot.close(figure)

    ours, theirs = (time / COUNT * 1e3 for time in medians(export, loop, rounds=3))
    yield "one labelled histogram", f"{theirs / ours:.1f}× matplotlib ({ours:.1f} and {theirs:.0f} ms)"
