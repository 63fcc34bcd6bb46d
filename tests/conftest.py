import gc
import json
import math
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from filelock import FileLock

# The tests' models are tiny and both cores are busy, so further threads of torch's would only spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")

from tensorlib.cli import main
from tensorlib.recorder.live_check import LiveCheck
from tensorlib.reduce.engine import kernels
from tests.support.app import ROOT


@pytest.fixture(scope="session", autouse=True)
def _private_environment(tmp_path_factory):
    """No test uses the user's cache, settings or cloud account."""
    for name in [name for name in os.environ if name.startswith(("TENSORLOUPE_", "AWS_"))]:
        del os.environ[name]
    os.environ.update(
        TENSORLOUPE_CACHE=str(tmp_path_factory.mktemp("cache")),
        KERAS_BACKEND="torch",
        KERAS_HOME=str(tmp_path_factory.mktemp("keras")),
        WANDB_MODE="offline",
        WANDB_ERROR_REPORTING="false",
        MLFLOW_DISABLE_TELEMETRY="true",
        MLFLOW_ALLOW_FILE_STORE="true",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ACCESS_KEY_ID="unused",
        AWS_SECRET_ACCESS_KEY="unused",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    )


@pytest.fixture(scope="session", autouse=True)
def _compiled_kernels():
    """The tests' small tensors would otherwise go to the NumPy twins, which have tests of their own."""
    kernels.expect(math.inf)


@pytest.fixture(autouse=True)
def _no_live_check(request, monkeypatch):
    """Each would start a process. The tests that record in their own process check the recording themselves."""
    if not request.node.get_closest_marker("live_check"):
        monkeypatch.setattr(LiveCheck, "_check", lambda *args, **kwargs: None)


@pytest.fixture
def started_plainly(monkeypatch):
    """The app reads its paths from the command line, which here is pytest's."""
    from tensorlib.ui import server

    monkeypatch.setattr(sys, "argv", ["app.py"])
    server.policy.cache_clear()


@pytest.fixture
def cli(capsys):
    def refuse(constant):
        raise AssertionError(f"{constant} isn't strict JSON")

    def run(*arguments):
        status = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        parsed = json.loads(out, parse_constant=refuse) if "--json" in arguments and out else None
        return SimpleNamespace(status=status, out=out, err=err, json=parsed)

    return run


@pytest.fixture(scope="session")
def smdebug_trial(tmp_path_factory):
    """A trial that the real smdebug wrote, beside values.npz with what it read back."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "smdebug"  # All workers share it.
    python = ROOT / ".venv-smdebug/bin/python"
    assert python.exists(), "Run `make test`, which builds smdebug's environment."
    command = [python, ROOT / "examples/smdebug_trial.py", folder / "trial", folder / "values.npz"]
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            folder.mkdir()
            subprocess.run(command, check=True, capture_output=True, timeout=300, cwd=folder)
    return folder / "trial"


@pytest.fixture(scope="session")
def resnet18():
    from huggingface_hub import hf_hub_download

    return hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """The libraries have millions of objects, which each collection and each search for a model would go through."""
    gc.collect()
    gc.freeze()


def pytest_collection_modifyitems(items):
    """Whatever needs a browser, a download or smdebug's environment is slow."""
    for item in items:
        if {"browser", "smdebug_trial", "resnet18"} & set(item.fixturenames) or "browser" in item.path.parts[-2:]:
            item.add_marker(pytest.mark.slow)
