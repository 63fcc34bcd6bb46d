"""What counts as a step, and what is logged and saved of it, when nothing is told to the recorder."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

import tensorlib
from tests.support.training import batch, fit, mlp, our_warnings, pretend_a_slow_device, recording

pytestmark = pytest.mark.slow


def norm_of(model):
    return float(torch.cat([weight.grad.double().flatten() for weight in model.parameters()]).norm())


def test_every_step_is_logged_with_its_norm_before_clipping(tmp_path):
    norms = []

    def clip(loss):
        norms.append(norm_of(model))
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)

    with recording(tmp_path, every=4):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        losses = fit(model, optimizer, 9, clip)
    run = tensorlib.open(tmp_path)

    assert (run.steps(), run.curve("loss")[0].tolist()) == ([0, 4, 8], list(range(9)))
    assert_allclose(run.curve("loss")[1], losses)
    assert_allclose(run.curve("gradient_norm")[1], norms, rtol=1e-5)
    assert run.curve("learning_rate")[1].tolist() == [0.5] * 9
    saved = np.concatenate([run.read(name, 8).ravel() for name in run.names() if name.startswith("gradients/")])
    assert_allclose(np.linalg.norm(saved), norms[8], rtol=1e-5)
    assert_array_equal(run.read("target", 8), run.read("input", 8)[:, :3].argmax(1))


def test_accumulated_losses_are_summed(tmp_path):
    with recording(tmp_path, every=2):
        model, sums = mlp(), []
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            sums.append(0)
            for _ in range(4):
                x, y = batch()
                (loss := nn.functional.cross_entropy(model(x), y) / 4).backward()
                sums[-1] += loss.item()
            whole = model[0].weight.grad.clone()
            optimizer.step()
            optimizer.zero_grad()
    run = tensorlib.open(tmp_path)

    assert_allclose(run.curve("loss")[1], sums, rtol=1e-6)
    assert_array_equal(run.read("gradients/0.weight", 2), whole)
    assert_array_equal(run.read("input", 2), x)


def test_updates_by_hand_on_bare_tensors(tmp_path):
    with recording(tmp_path, every=2):
        weight, seen = torch.ones(4, 1, requires_grad=True), []
        for _ in range(5):
            seen.append(weight.detach().clone())
            (torch.randn(8, 4) @ weight).square().mean().backward()
            with torch.no_grad():
                weight -= 0.1 * weight.grad
                weight.grad.zero_()
    run = tensorlib.open(tmp_path)

    assert len(run.curve("loss")[0]) == 5
    assert_array_equal(run.read("parameter_0", 4), seen[4])


def test_a_step_of_a_gan_is_a_round_of_both(tmp_path):
    class Maker(nn.Linear):
        pass

    class Critic(nn.Linear):
        pass

    with recording(tmp_path, every=2):
        maker, critic, losses = Maker(2, 4), Critic(4, 1), []
        optimizers = [torch.optim.SGD(network.parameters(), 0.01) for network in (critic, maker)]
        for _ in range(5):
            fake = maker(torch.randn(8, 2))
            for optimizer, sign in zip(optimizers, (1, -1), strict=True):
                optimizer.zero_grad()
                (loss := sign * critic(fake.detach() if sign > 0 else fake).mean()).backward()
                if sign > 0:
                    critics = critic.weight.grad.clone()
                optimizer.step()
                losses.append(loss.item())
    run = tensorlib.open(tmp_path)

    assert run.steps() == [0, 2, 4]
    assert_allclose(run.curve("loss/Critic")[1], losses[::2])
    assert_allclose(run.curve("loss/Maker")[1], losses[1::2])
    assert_array_equal(run.read("gradients/Critic.weight", 4), critics)
    assert {"Maker.weight", "gradients/Maker.weight"} <= set(run.names())


def test_a_scaler_s_factor_is_taken_out(tmp_path):
    with recording(tmp_path, every=1):
        model, scaler = mlp(), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        x, y = batch()
        loss = nn.functional.cross_entropy(model(x), y)
        (true,) = torch.autograd.grad(loss, model[0].weight, retain_graph=True)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    run = tensorlib.open(tmp_path)

    assert_allclose(run.read("gradients/0.weight"), true, rtol=1e-5)
    assert (run.curve("loss")[1].tolist(), run.curve("loss_scale")[1].tolist()) == ([loss.item()], [65536])
    assert_allclose(run.curve("gradient_norm")[1], norm_of(model), rtol=1e-5)


def test_passes_without_gradients_are_evaluation(tmp_path):
    with recording(tmp_path, every=2):
        model, criterion = mlp(), nn.CrossEntropyLoss()
        fit(model, torch.optim.SGD(model.parameters(), 0.1), 3)
        with torch.no_grad():
            losses = [criterion(model(x), y).item() for x, y in (batch(), batch())]
    run = tensorlib.open(tmp_path)

    steps, values = run.curve("loss", "eval")
    assert (steps.tolist(), len(run.curve("loss")[0])) == ([2], 3)
    assert_allclose(values, np.mean(losses), rtol=1e-6)
    assert run.tensor("output", mode="eval").shape == (32, 3)


def test_l_bfgs_makes_one_step_of_each_update(tmp_path):
    with recording(tmp_path):
        model, (x, y) = mlp(), batch()
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4)

        def closure():
            optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(model(x), y)).backward()
            return loss

        losses = [optimizer.step(closure).item() for _ in range(3)]
    assert_allclose(tensorlib.open(tmp_path).curve("loss")[1], losses)


def test_a_spike_is_saved_out_of_turn(tmp_path):
    with recording(tmp_path):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 1e-5)
        for step in range(30):
            optimizer.zero_grad()
            (model(batch()[0]) - (30 if step == 17 else 1)).square().mean().backward()
            optimizer.step()
    assert tensorlib.open(tmp_path).steps() == [0, 17, 29]


def test_no_unsaved_step_waits_for_the_device(tmp_path, monkeypatch):
    waited = pretend_a_slow_device(monkeypatch)
    with recording(tmp_path):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        losses = fit(model, optimizer, 1)
        waited.clear()
        losses += fit(model, optimizer, 20)
        assert waited == []
    assert_allclose(tensorlib.open(tmp_path).curve("loss")[1], losses)


def test_passed_values_are_copied_at_once(tmp_path, monkeypatch):
    pretend_a_slow_device(monkeypatch)
    model, array, number = mlp(), np.zeros(3), torch.zeros(())
    with tensorlib.Recorder(tmp_path, model, every=2) as recorder:
        for step in range(3):
            array[:], number[...] = step, step
            recorder.step({"array": array, "number": number})
            recorder.step({"held out": array, "score": number}, mode="eval")
            array[:], number[...] = -1, -1
    run = tensorlib.open(tmp_path)

    assert (run.read("array", 2)[0], run.read("held out", 1, mode="eval")[0]) == (2, 1)
    assert run.curve("number")[1].tolist() == run.curve("score")[1].tolist() == [0, 1, 2]


@pytest.mark.parametrize("how", ["forward", "part"])
def test_a_model_is_seen_without_being_called(how, tmp_path):
    model = nn.ModuleDict({"net": mlp()})
    with tensorlib.Recorder(tmp_path, model) as recorder:
        x = batch()[0]
        output = model.net.forward(x) if how == "forward" else model.net(x)
        output.sum().backward()
        recorder.step()
    run = tensorlib.open(tmp_path)

    assert_array_equal(run.read("input"), x)
    assert_array_equal(run.read("output"), output.detach())
    assert_array_equal(run.read("activations/net.1"), model.net[:2](x)[:4].detach())


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 8, max_norm=1.0)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.norm, self.head = nn.BatchNorm1d(5), nn.Linear(8, 11)

    def forward(self, tokens):
        return self.head(self.norm(self.layer(self.embed(tokens))))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_training_is_bit_for_bit_the_same(precision, tmp_path):
    def train():
        torch.manual_seed(0)
        model = Attending()
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(5):
            tokens = torch.randint(11, (6, 5))
            with torch.autocast("cpu", enabled=precision == "bfloat16"):
                loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
            (loss * (math.nan if step == 3 else 1)).backward()
            if step == 3:
                optimizer.zero_grad()
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                evaluated = model.eval()(tokens)
            model.train()
        return [*model.state_dict().values(), evaluated, torch.rand(1)]

    with recording(tmp_path, every=2), our_warnings() as said:
        recorded = train()
    assert said == []
    assert all(map(torch.equal, recorded, train()))
    assert tensorlib.open(tmp_path).steps("attention/layer.self_attn") == [0, 2, 3, 4]


def test_a_watched_model_pickles_exports_and_compiles_whole(tmp_path):
    model, x = mlp(), batch()[0]
    with tensorlib.Recorder(tmp_path, model) as recorder:
        assert torch.equal(pickle.loads(pickle.dumps(model))(x), model(x))
        assert torch.equal(torch.export.export(copy.copy(model), (x,)).module()(x), model(x))
        model.compile(fullgraph=True, backend="aot_eager")
        (output := model(x)).sum().backward()
        recorder.step()
    assert_array_equal(tensorlib.open(tmp_path).read("activations/2"), output[:4].detach())


def test_what_a_scripted_model_hides_is_said_once(tmp_path):
    model = torch.jit.script(mlp())
    with our_warnings() as said, tensorlib.Recorder(tmp_path, model, every=1) as recorder:
        fit(model, torch.optim.SGD(model.parameters(), 0.1), 3, lambda loss: recorder.step(loss=loss))
    run = tensorlib.open(tmp_path)

    assert ["TorchScript" in text for text in said] == ["TorchScript" in text for text in run.notes] == [True]
    assert run.steps("output") == [0, 1, 2]


def test_a_failure_of_ours_is_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "tensorlib.recorder.saving.activation_capture.ActivationCapture.module_left", lambda *args: 1 / 0
    )
    with our_warnings() as said, recording(tmp_path, every=1):
        model = mlp()
        losses = fit(model, torch.optim.SGD(model.parameters(), 0.1), 3)
    assert any("ZeroDivisionError" in text for text in said) and len(said) == len(set(said))
    assert_allclose(tensorlib.open(tmp_path).curve("loss")[1], losses)
