"""Statistics of a trial of 100 tensors by 100 steps, beside the real smdebug with numpy."""

import itertools
import statistics
import sys

from benchmarks.timing import medians, process
from tests.support.app import ROOT

PYTHON = ROOT / ".venv-smdebug/bin/python"
NO_CLOUD = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_ACCESS_KEY_ID": "unused", "AWS_SECRET_ACCESS_KEY": "unused"}
WRITE = """
import sys, torch, smdebug.pytorch as smd
model = torch.nn.Sequential(*(torch.nn.Linear(100, 100, bias=False) for _ in range(100)))
hook = smd.Hook(sys.argv[1], include_collections=["weights"], save_config=smd.SaveConfig(save_interval=1))
hook.register_module(model)
for _ in range(100):
    model(torch.ones(1, 100))
hook.close()
"""
READ = """
import sys, time
sys.modules["torch"] = None  # It would import torch, which reading doesn't need.
import numpy as np
from smdebug.trials import create_trial
started = time.perf_counter()
trial, count = create_trial(sys.argv[1]), 0
for name in trial.tensor_names():
    tensor = trial.tensor(name)
    for step in tensor.steps():
        x = tensor.value(step)
        x.min(), x.max(), x.mean(), x.std(), np.isnan(x).sum(), np.isinf(x).sum(), (x == 0).sum()
        count += 1
assert count == 10_000
open(sys.argv[2], "a").write(f"{time.perf_counter() - started} ")
"""
OURS = """
import sys, time, numpy, tensorlib
from tensorlib.cli import main
tensorlib.summarize(numpy.float32([1]))  # Imports numba.
started = time.perf_counter()
main(["stats", sys.argv[1], "--json"])
open(sys.argv[2], "a").write(f"{time.perf_counter() - started} ")
"""


def measure(folder):
    process([PYTHON, "-c", WRITE, folder / "trial"], NO_CLOUD)
    caches = (str(folder / f"cache{at}") for at in itertools.count())
    ours, theirs = medians(
        lambda: process(
            [sys.executable, "-c", OURS, folder / "trial", folder / "ours"], {"TENSORLOUPE_CACHE": next(caches)}
        ),
        lambda: process([PYTHON, "-c", READ, folder / "trial", folder / "theirs"], NO_CLOUD),
        rounds=5,
    )
    yield "whole commands, with an empty store", f"{theirs / ours:.1f}× smdebug ({ours:.2f} and {theirs:.2f} s)"
    ours, theirs = (statistics.median(map(float, (folder / name).read_text().split())) for name in ("ours", "theirs"))
    yield "after the imports of both", f"{theirs / ours:.1f}× smdebug ({ours:.2f} and {theirs:.2f} s)"
