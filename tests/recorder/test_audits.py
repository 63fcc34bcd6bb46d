import pytest
import torch
from torch import nn
from torch.nn import functional

import tensorlib
from tensorlib.health.training import Training
from tests.support.training import batch, fit, mlp, pretend_a_slow_device, recording

pytestmark = pytest.mark.slow


def audits_of(folder):
    return Training(tensorlib.open(folder)).audits


def test_an_audit_agrees_with_torch(tmp_path):
    model, (x, y) = mlp(), batch()
    before = model[0].weight.detach().clone()
    with recording(tmp_path):
        optimizer = torch.optim.SGD(model.parameters(), 0.5, weight_decay=0.01)
        (loss := 3 * functional.cross_entropy(model(x), y)).backward()
        gradient = model[0].weight.grad.clone()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    (audit,) = audits_of(tmp_path)
    weight, (update,) = audit.parameters["0.weight"], audit.optimizers

    sizes = [tensor.square().mean().sqrt().item() for tensor in (before, gradient, model[0].weight - before)]
    assert [weight.size, weight.gradient, weight.update] == pytest.approx(sizes, rel=0.01)
    assert (update.norm, update.norm_at_update) == pytest.approx((norm.item(), 0.1), rel=1e-4)
    assert (update.kind, audit.group_of("0.weight").lr, audit.group_of("0.weight").weight_decay) == ("SGD", 0.5, 0.01)
    facts = tensorlib.open(tmp_path).facts("worker_0").steps["train", 0]
    assert facts.batch.target.loss == pytest.approx(loss.item() / 3)
    assert [node.operation for node in facts.loss_paths[0]] == ["mul", "nll_loss", "log_softmax", "addmm"]


def test_audits_thin_out_and_on_a_device_wait_for_a_save(tmp_path, monkeypatch):
    for name in "host", "device":
        model = mlp()
        with recording(tmp_path / name, every=30):
            fit(model, torch.optim.SGD(model.parameters(), 0.1), 70)
        pretend_a_slow_device(monkeypatch)
    assert [audit.step for audit in audits_of(tmp_path / "host")] == [0, 1, 2, 4, 8, 16, 32, 48, 64]
    assert [audit.step for audit in audits_of(tmp_path / "device")] == [0, 30, 60]


@pytest.mark.parametrize("is_cleared", [True, False])
def test_a_recorder_that_counts_each_batch_of_an_accumulation(is_cleared, tmp_path):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with tensorlib.Recorder(tmp_path, model) as recorder:
        for step in range(1, 37):
            x, y = batch()
            (loss := functional.cross_entropy(model(x), y)).backward()
            recorder.step(loss=loss)
            if step % 4 == 0:
                optimizer.step()
                optimizer.zero_grad() if is_cleared else None
    rules = [finding.rule for finding in tensorlib.check(tensorlib.open(tmp_path)) if finding.severity != "note"]
    assert rules == ([] if is_cleared else ["gradients-not-cleared"])
