"""Small trainings, and ways to record them in this process."""

import warnings
from contextlib import contextmanager

import torch
from torch import nn

from tensorlib.recorder.options import Options
from tensorlib.recorder.pytorch import devices
from tensorlib.recorder.session import Session


@contextmanager
def recording(path, **options):
    """As the record command does it."""
    session = Session(path, None, Options(live_check=False, **options), finds_steps=True)
    try:
        yield session
    finally:
        session.close()


@contextmanager
def our_warnings():
    said = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield said
    said += [str(warning.message) for warning in caught if str(warning.message).startswith("tensorloupe")]


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


def batch():
    x = torch.randn(16, 4)
    return x, x[:, :3].argmax(1)


def fit(model, optimizer, steps, after_backward=lambda loss: None):
    losses = []
    for _ in range(steps):
        x, y = batch()
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        after_backward(loss)
        optimizer.step()
        losses.append(loss.item())
    return losses


def pretend_a_slow_device(monkeypatch):
    """Numbers arrive a few questions late, as from a GPU. Gives the list of transfers that were waited for."""
    waited = []

    class Transfer:
        def __init__(self, values):
            self._values, self._questions = values.clone(), 0

        def has_arrived(self):
            self._questions += 1
            return self._questions > 3

        def tensor(self):
            if self._questions <= 3:
                waited.append(self)
            return self._values

    monkeypatch.setattr(devices, "is_deferred", lambda device: True)
    monkeypatch.setattr(devices, "Transfer", Transfer)
    return waited
