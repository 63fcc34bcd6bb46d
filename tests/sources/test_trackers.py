"""MLflow, Weights & Biases and Orbax, as their own libraries write them."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorlib
from tensorlib.sources.discovery.settings import settings_of
from tensorlib.sources.opening import parts_of
from tests.support.files import FIXTURES

LOSSES = {"sound": [2, 1, 0.5, 0.25], "broken": [2, 1, np.inf, np.nan]}


def with_mlflow(uri):
    def log(folder):
        import mlflow

        client = mlflow.MlflowClient(uri.format(folder))
        experiment = client.create_experiment("trials", str(folder / "artifacts"))
        for name, losses in LOSSES.items():
            run = client.create_run(experiment, run_name=name).info.run_id
            client.log_param(run, "kind", name)
            client.log_param(run, "api_key", "hunter2")
            for step, loss in enumerate(losses):
                client.log_metric(run, "train/loss", loss, step=step)

    return log


def with_wandb(folder):
    import wandb

    for name, losses in LOSSES.items():
        with wandb.init(dir=folder, config={"api_key": "hunter2"}, settings={"silent": True}) as run:
            run.config.update({"kind": name})
            for loss in losses:
                # The long text makes a record that spans several blocks.
                run.log({"train": {"loss": loss}, "weights": wandb.Histogram([1, 2]), "text": "x" * 50_000})
    wandb.teardown()


@pytest.mark.slow
@pytest.mark.parametrize("log", [with_mlflow("file://{}/mlruns"), with_mlflow("sqlite:///{}/mlflow.db"), with_wandb])
def test_each_run_has_its_curves_and_its_settings(log, tmp_path, monkeypatch):
    for name in "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR":
        monkeypatch.setenv(name, str(tmp_path / ".home"))
    log(tmp_path)
    run = tensorlib.open(tmp_path)
    parts = {settings_of(part)[0]["kind"]: (name, part) for name, part in parts_of(run).items()}

    assert (parts.keys(), run.skipped) == (LOSSES.keys(), [])
    for kind, (_, part) in parts.items():
        assert_array_equal(part.curve("loss"), [range(4), LOSSES[kind]])
        assert ("api_key" in settings_of(part)[0], len(part.logged_names())) == (False, 1)
    assert [(finding.rule, finding.run, finding.step) for finding in tensorlib.check(run)] == [
        ("non-finite", parts["broken"][0], 2)
    ]


@pytest.mark.parametrize("kind", ["ocdbt", "plain", "zarr3"])
def test_orbax(kind):
    run = tensorlib.open(FIXTURES / "orbax" / kind)
    assert (run.names(), run.steps(), run.skipped) == (["params/dense/bias", "params/dense/kernel", "step"], [100], [])
    assert_array_equal(run.read("params/dense/kernel"), np.arange(12).reshape(4, 3))
    assert (run.read("step"), tensorlib.check(run)[0].name) == (5, "params/dense/bias")


def test_orbax_without_its_extra_is_unread(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    with pytest.raises(tensorlib.TensorlibError, match=r"Orbax checkpoint.*pip install tensorstore"):
        tensorlib.open(FIXTURES / "orbax/ocdbt")
