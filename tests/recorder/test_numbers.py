"""Numbers are true, or left out with the reason, however the loss is scaled and the weights are updated."""

import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import distributed, nn

import tensorlib
from tensorlib.recorder.observers.registry import OBSERVERS
from tensorlib.recording.ranks import ranks_in_environment
from tests.support.app import until
from tests.support.files import FIXTURES
from tests.support.training import batch, fit, mlp, our_warnings, pretend_a_slow_device, recording

pytestmark = pytest.mark.slow


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def loss_and_norm(model):
    x, y = batch()
    loss = nn.functional.cross_entropy(model(x.to(next(model.parameters()).dtype)), y)
    gradients = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
    return loss, (loss.item(), torch.cat([gradient.float().flatten() for gradient in gradients]).norm().item())


def assert_logged(folder, true):
    run = tensorlib.open(folder)
    assert_allclose(np.transpose([run.curve(name)[1] for name in ("loss", "gradient_norm")]), true, rtol=1e-4)
    assert [name for name in run.logged_names() if "/" in name] == []


def test_a_scaler_that_is_defined_after_recording_began(one_rank, tmp_path):
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    with recording(tmp_path / "run"):

        class Later(ShardedGradScaler):
            def scale(self, loss):
                return super().scale(loss)

        model, scaler, true = mlp(), Later("cpu"), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            loss, numbers = loss_and_norm(model)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            true.append(numbers)
    assert_logged(tmp_path / "run", true)


def test_an_optimizer_that_wraps_another(one_rank, tmp_path):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    with recording(tmp_path / "run"):
        model, true = mlp(), []
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
        for _ in range(3):
            optimizer.zero_grad()
            loss, numbers = loss_and_norm(model)
            loss.backward()
            optimizer.step()
            true.append(numbers)
    assert_logged(tmp_path / "run", true)


def test_optimizers_that_step_inside_backward(tmp_path):
    def update(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    with our_warnings() as said, recording(tmp_path, every=2):
        model, true, weights = mlp(), [], []
        optimizers = {parameter: torch.optim.Adam([parameter], 0.01) for parameter in model.parameters()}
        for parameter in optimizers:
            parameter.register_post_accumulate_grad_hook(update)
        for _ in range(40):
            loss, numbers = loss_and_norm(model)
            weights.append(model[0].weight.detach().clone())
            loss.backward()
            true.append(numbers)
    run = tensorlib.open(tmp_path)

    assert_logged(tmp_path, true)
    assert_array_equal(run.read("0.weight", 2), weights[2])
    assert_allclose(
        np.linalg.norm(np.concatenate([run.read(name, 2).ravel() for name in run.names("^grad")])), true[2][1], 1e-5
    )
    assert (said, [finding.rule for finding in tensorlib.check(run) if finding.severity != "note"]) == ([], [])


def test_a_sharded_model_can_be_moved(one_rank, tmp_path):
    model = distributed.fsdp.fully_shard(mlp(), mesh=distributed.init_device_mesh("cpu", (1,)))
    with our_warnings(), recording(tmp_path / "run"):
        losses = fit(model, torch.optim.SGD(model.parameters(), 0.1), 2)
        model.double()
    assert (tensorlib.open(tmp_path / "run").curve("loss")[1].tolist(), model[0].weight.dtype) == (
        losses,
        torch.float64,
    )


def test_an_engine_that_scales_the_loss_and_takes_the_gradients_away(tmp_path, monkeypatch):
    class DeepSpeedEngine(nn.Module):
        """As much of it as the recorder relies on."""

        def __init__(self, module):
            super().__init__()
            self.module, self.flat = module, nn.Parameter(torch.zeros(1))
            self.optimizer = torch.optim.SGD([self.flat], 0.1)

        def forward(self, x):
            return self.module(x)

        def gradient_accumulation_steps(self):
            return 2

        def backward(self, loss):
            (loss / 2 * 1024).backward()

        def _take_model_step(self):
            self.module.zero_grad()  # It has found an overflow, and skips its optimizer.

    monkeypatch.setitem(sys.modules, "deepspeed.runtime.engine", SimpleNamespace(DeepSpeedEngine=DeepSpeedEngine))
    with our_warnings() as said, recording(tmp_path):
        engine, losses = DeepSpeedEngine(mlp()), []
        for index in range(6):
            engine.backward(loss := engine(batch()[0]).square().mean())
            losses.append(loss.item())
            if index % 2:
                engine._take_model_step()
    run = tensorlib.open(tmp_path)

    assert_allclose(run.curve("loss")[1], np.reshape(losses, (3, 2)).mean(1), rtol=1e-6)
    assert (run.names("gradient"), "gradient_norm" in run.logged_names()) == ([], False)
    assert ["DeepSpeed keeps gradients" in text for text in said] == [True]


@pytest.mark.parametrize("device", ["host", "slow"])
def test_the_log_reaches_the_disk_while_training_hangs(device, tmp_path, monkeypatch):
    if device == "slow":
        pretend_a_slow_device(monkeypatch)
    with recording(tmp_path):
        losses = fit(model := mlp(), torch.optim.SGD(model.parameters(), 0.1), 5)
        log = tmp_path / "log/worker_0.jsonl"
        until(lambda: log.exists() and log.read_text().count('"loss":') >= 6 and '"step":4,' in log.read_text())
        until(lambda: len(tensorlib.open(tmp_path).curve("loss")[1]) == 5)
        assert_allclose(tensorlib.open(tmp_path).curve("loss")[1], losses)


@pytest.mark.parametrize("observer", OBSERVERS, ids=lambda observer: observer.__name__)
def test_an_observer_that_fails_is_reported_and_the_others_go_on(observer, tmp_path, monkeypatch, cli):
    def failing(self, event):
        raise ZeroDivisionError

    for name in (name for name in dir(observer) if name.startswith("on_")):
        monkeypatch.setattr(getattr(observer, name), "__code__", failing.__code__)
    with our_warnings() as said, recording(tmp_path):
        model = mlp()
        model.load_state_dict(model.state_dict())
        losses = fit(model, torch.optim.SGD(model.parameters(), 0.1), 3)
    run, answer = tensorlib.open(tmp_path), cli("check", tmp_path, "--json").json

    assert [text.partition(" failed")[0] for text in said] == [f"tensorloupe: {observer.activity}"]
    assert observer.activity.lower() in " ".join(answer["passed_over"]).lower()
    assert "Nothing wrong was found" not in answer["verdict"]
    assert run.curve("loss")[1].tolist() == losses or observer.__name__ == "Curves"


def test_a_fact_under_another_key_is_no_all_clear(tmp_path, cli):
    with recording(tmp_path / "run"):
        fit(model := mlp(), torch.optim.SGD(model[2].parameters(), 0.1), 20)
    log = shutil.copytree(tmp_path / "run", tmp_path / "renamed") / "log/worker_0.jsonl"
    log.write_text(log.read_text().replace('"moved"', '"distance"'))
    rules = [
        [finding["rule"] for finding in cli("check", tmp_path / name, "--json").json["findings"]]
        for name in ("run", "renamed")
    ]
    assert (rules[0][0], rules[1][0]) == ("not-in-optimizer", "unreadable")


def test_a_rule_that_fails_is_no_all_clear(cli, monkeypatch):
    monkeypatch.setattr("tensorlib.health.rules.update.missing_updates.unmoved_with_gradients", lambda *args: 1 / 0)
    result = cli("check", FIXTURES / "recording_v1")
    assert (result.status, "ZeroDivisionError" in result.out, "Nothing wrong was found" in result.out) == (
        2,
        True,
        False,
    )


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, (0, 8)),
        ({"SLURM_PROCID": "1", "SLURM_NTASKS": "8", "SLURM_STEP_NUM_TASKS": "2"}, (1, 2)),
        ({"SLURM_PROCID": "1", "SLURM_NTASKS": "2", "RANK": "5", "WORLD_SIZE": "16"}, (5, 16)),
    ],
)
def test_ranks_under_slurm(variables, expected, monkeypatch):
    monkeypatch.setattr("os.environ", variables)
    assert ranks_in_environment() == expected


@pytest.mark.parametrize(
    "finish", [lambda output, gradient: (output * gradient).sum().backward(), torch.Tensor.backward]
)
def test_gradient_caching(finish, tmp_path):
    with recording(tmp_path / "run"):
        model, true = mlp(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            x, y = batch()
            with torch.no_grad():
                cached = torch.cat([model(part) for part in x.split(4)])
            loss = nn.functional.cross_entropy(cached.requires_grad_(), y)
            loss.backward()
            for part, gradient in zip(x.split(4), cached.grad.split(4), strict=True):
                finish(model(part), gradient)
            true.append((loss.item(), nn.utils.get_total_norm([p.grad for p in model.parameters()]).item()))
            optimizer.step()
            optimizer.zero_grad()
    assert_logged(tmp_path / "run", true)
