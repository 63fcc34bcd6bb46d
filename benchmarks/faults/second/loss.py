"""Bugs in the loss."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.faults.program import faulty

from .datasets import VOCAB, accuracy, diabetes, digits, draw, friedman, split, text, windows
from .networks import MLP, ConvNet


@faulty("loss-input")
def logits_given_to_nll(bug):
    """The negative log-likelihood is given logits, where it wants log-probabilities."""

    class NGram(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(VOCAB, 12)
            self.hidden = nn.Linear(5 * 12, 96)
            self.output = nn.Linear(96, VOCAB)

        def forward(self, context):
            logits = self.output(torch.tanh(self.hidden(self.embed(context).flatten(1))))
            return logits if bug else F.log_softmax(logits, dim=-1)

    tokens, _ = text()
    model = NGram()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(400):
        context, following = windows(tokens, 96, 5)
        loss = F.nll_loss(model(context), following[:, -1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


@faulty("loss-input")
def softmax_over_the_batch(bug):
    """The log-softmax is taken over the batch instead of over the classes."""
    images, labels, val_images, val_labels = split(*digits(1, 8, 8))
    model = ConvNet()
    optimizer = torch.optim.RMSprop(model.parameters(), lr=1e-3)
    history = []
    for step in range(1, 301):
        x, y = draw(32, images, labels)
        log_probs = F.log_softmax(model(x), dim=0 if bug else 1)
        loss = -log_probs[torch.arange(len(y)), y].mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 60 == 0:
            with torch.no_grad():
                history.append(accuracy(model(val_images), val_labels))
    return history


@faulty("loss-broadcast")
def column_minus_row(bug):
    """Predictions of shape (N, 1) minus targets of shape (N,) give an N by N table of errors."""
    features, targets, val_features, val_targets = split(*diabetes())
    model = MLP(10, 24, 1, activation=torch.tanh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)

    def squared_error(x, y):
        predicted = model(x) if bug else model(x).squeeze(-1)
        return ((predicted - y) ** 2).mean()

    history = []
    for step in range(300):
        if step % 50 == 0:
            with torch.no_grad():
                history.append(squared_error(val_features, val_targets).item())
        optimizer.zero_grad()
        squared_error(*draw(64, features, targets)).backward()
        optimizer.step()
    return history


@faulty("loss-sign")
def gaussian_likelihood_minimised(bug):
    """The minus sign is missing, so the log-likelihood of the targets is minimised."""

    class GaussianRegressor(nn.Module):
        def __init__(self):
            super().__init__()
            self.trunk = nn.Linear(10, 64)
            self.mean = nn.Linear(64, 1)
            self.spread = nn.Linear(64, 1)

        def forward(self, x, y):
            hidden = F.elu(self.trunk(x))
            predicted = torch.distributions.Normal(self.mean(hidden), F.softplus(self.spread(hidden)) + 0.05)
            log_likelihood = predicted.log_prob(y[:, None]).mean()
            return {"loss": log_likelihood if bug else -log_likelihood, "mean": predicted.mean}

    data = friedman()
    model = GaussianRegressor()
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    for _ in range(300):
        optimizer.zero_grad()
        model(*draw(64, *data))["loss"].backward()
        optimizer.step()
    return model
