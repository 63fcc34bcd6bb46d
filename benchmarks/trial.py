"""Statistics of a trial of 100 tensors by 100 steps, beside the real smdebug with numpy."""

import itertools

from benchmarks.timing import COMMAND, medians, process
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
import sys
sys.modules["torch"] = None  # It would import torch, which reading doesn't need.
import numpy as np
from smdebug.trials import create_trial
trial, count = create_trial(sys.argv[1]), 0
for name in trial.tensor_names():
    tensor = trial.tensor(name)
    for step in tensor.steps():
        x = tensor.value(step)
        x.min(), x.max(), x.mean(), x.std(), np.histogram(x, 256)
        count += 1
assert count == 10_000
"""


def measure(folder):
    process([PYTHON, "-c", WRITE, folder / "trial"], NO_CLOUD)
    caches = (str(folder / f"cache{at}") for at in itertools.count())
    ours, theirs = medians(
        lambda: process([*COMMAND, "stats", folder / "trial", "--json"], {"TENSORLOUPE_CACHE": next(caches)}),
        lambda: process([PYTHON, "-c", READ, folder / "trial"], NO_CLOUD),
        rounds=3,
    )
    yield "whole commands, with an empty store", f"{theirs / ours:.1f}× smdebug ({ours:.2f} and {theirs:.2f} s)"
