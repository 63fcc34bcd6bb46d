"""Loops in which backward passes and updates don't come in pairs. Each returns the losses of its updates."""

import copy
import math
import threading
from itertools import chain

import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

import tensorlib
from tensorlib.sources.opening import runs_in
from tests.support.training import batch, fit, mlp, our_warnings, recording

pytestmark = pytest.mark.slow

cross_entropy = nn.functional.cross_entropy


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def attack(model, rounds):
    x, y = batch()
    for _ in range(rounds):
        x = x.detach().requires_grad_()
        model.zero_grad()
        cross_entropy(model(x), y).backward()
        x = x + x.grad.sign()
    return x.detach(), y


def saliency_between_epochs(model):
    optimizer, losses = sgd(model), []
    for _ in range(3):
        losses += fit(model.train(), optimizer, 4)
        attack(model.eval(), 2)
    return losses


def attack_after_the_optimizer_is_gone(model):
    losses = fit(model, sgd(model), 6)
    attack(model.eval(), 10)
    return losses


def adversarial_training(model):
    optimizer, losses = sgd(model), []
    for _ in range(5):
        x, y = attack(model, 7)
        optimizer.zero_grad()
        (loss := cross_entropy(model(x), y)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def sharpness_aware(model):
    optimizer, losses = sgd(model), []
    for _ in range(5):
        x, y = batch()
        for _ in range(2):
            optimizer.zero_grad()
            (loss := cross_entropy(model(x), y) * (1 + torch.rand(()))).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def skipping_a_nan(model):
    optimizer, losses = sgd(model), []
    for step in range(6):
        x, y = batch()
        optimizer.zero_grad()
        (loss := cross_entropy(model(x * (math.nan if step == 3 else 1)), y)).backward()
        if loss.isfinite():
            optimizer.step()
        losses.append(loss.item())
    return losses


def compiled_update(model):
    optimizer, losses = sgd(model), []
    update = torch.compile(lambda: optimizer.step(), backend="eager")
    for _ in range(5):
        x, y = batch()
        optimizer.zero_grad()
        (loss := cross_entropy(model(x), y)).backward()
        update()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    "loop",
    [
        saliency_between_epochs,
        attack_after_the_optimizer_is_gone,
        adversarial_training,
        sharpness_aware,
        skipping_a_nan,
        compiled_update,
    ],
)
def test_the_curve_has_the_losses_of_the_updates(loop, tmp_path):
    with our_warnings(), recording(tmp_path, every=2):
        losses = loop(mlp())
    steps, logged = tensorlib.open(tmp_path).curve("loss")
    assert steps.tolist() == list(range(len(losses)))
    assert_allclose(logged, losses, rtol=1e-6)


def test_a_functional_training_has_steps_and_says_that_it_has_no_loss(tmp_path):
    with our_warnings() as said, recording(tmp_path, every=2):
        model = mlp()
        optimizer, parameters = sgd(model), dict(model.named_parameters())
        for _ in range(5):
            x, y = batch()
            gradients = torch.func.grad(
                lambda given, x, y: cross_entropy(torch.func.functional_call(model, given, x), y)
            )(parameters, x, y)
            for name, parameter in parameters.items():
                parameter.grad = gradients[name].detach()
            optimizer.step()
    assert tensorlib.open(tmp_path).curve("learning_rate")[1].tolist() == [0.1] * 5
    assert any("The loss isn't recorded" in warning for warning in said)


def in_threads(work, count):
    threads = [threading.Thread(target=work) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def test_models_made_and_trained_in_threads_are_runs_of_their_own(tmp_path):
    losses, together = [], threading.Barrier(2)

    def train():
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
        losses.append(fit(model, sgd(model), 8, lambda loss: together.wait()))

    with our_warnings(), recording(tmp_path, every=4):
        in_threads(train, 2)
    assert sorted(tensorlib.open(path).curve("loss")[1].tolist() for path in runs_in(str(tmp_path))) == sorted(losses)


def test_gradients_that_threads_share_are_left_alone(tmp_path):
    together = threading.Barrier(2)

    def wait_for_the_other(gradient):
        together.wait()

    def train():
        for _ in range(4):
            x, y = batch()
            (loss := cross_entropy(model(x), y)).register_hook(wait_for_the_other)
            loss.backward()

    with our_warnings() as said, recording(tmp_path, every=2):
        fit(model := mlp(), sgd(model), 1)
        in_threads(train, 2)
    assert any("Several threads work out the model's gradients at once" in warning for warning in said)


def test_each_try_from_weights_that_the_script_pretrained_is_a_run(tmp_path):
    with our_warnings(), recording(tmp_path, every=4):
        pretrained = mlp()
        losses = [fit(pretrained, sgd(pretrained), 5)]
        for _ in range(3):
            model = copy.deepcopy(pretrained)
            losses.append(fit(model, sgd(model), 5))
    logged = [tensorlib.open(path).curve("loss")[1].tolist() for path in runs_in(str(tmp_path))]
    assert (list(chain(*logged)), logged[-2:]) == (list(chain(*losses)), losses[-2:])


def test_a_recording_of_a_script_that_never_steps_says_so(cli, tmp_path):
    with recording(tmp_path), torch.no_grad():
        mlp()(torch.ones(2, 4))
    answer = cli("check", tmp_path)
    assert answer.status == 2 and "Check that backward() is ever reached" in answer.err
