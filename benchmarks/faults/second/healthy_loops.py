"""Healthy programs with unusual loops, schedules and optimizers."""

import math

import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from torch import nn

from benchmarks.faults.program import healthy

from .datasets import VOCAB, accuracy, cancer, digits, draw, friedman, split, text, waves, windows, wine
from .networks import MLP, CharRNN, Recurrent, Transformer


@healthy("warm-up and restarts")
def cosine_cycles_after_a_warm_up():
    """The rate rises from zero, and then three times falls to nearly zero and jumps back."""
    tokens, val_tokens = text()
    val_inputs, val_targets = windows(val_tokens, 64, 16)
    model = CharRNN()
    optimizer = torch.optim.AdamW(model.parameters())
    peak, warm_up, cycle = 1e-2, 30, 100
    history = []
    for step in range(warm_up + 3 * cycle):
        cosine = (1 + math.cos(math.pi * ((step - warm_up) % cycle) / cycle)) / 2
        for group in optimizer.param_groups:
            group["lr"] = peak * (step / warm_up if step < warm_up else cosine)
        inputs, targets = windows(tokens, 16, 16)
        loss = F.cross_entropy(model(inputs).transpose(1, 2), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 55 == 54:
            with torch.no_grad():
                history.append(F.cross_entropy(model(val_inputs).transpose(1, 2), val_targets).item())
    return history


@healthy("a resumed run that has converged")
def resumed_at_the_optimum():
    """The checkpoint is already at the optimum, so the loss has nowhere left to fall."""
    features, labels, val_features, val_labels = split(*digits())
    decay = 1e-3
    fitted = LogisticRegression(C=1 / (decay * len(features)), max_iter=300).fit(features.numpy(), labels.numpy())
    model = nn.Linear(64, 10)
    model.load_state_dict({"weight": torch.tensor(fitted.coef_), "bias": torch.tensor(fitted.intercept_)})
    groups = [{"params": [model.weight], "weight_decay": decay}, {"params": [model.bias]}]
    optimizer = torch.optim.SGD(groups, lr=0.02, momentum=0.9)
    history = []
    for step in range(5000, 5200):
        x, y = draw(128, features, labels)
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            with torch.no_grad():
                history.append(accuracy(model(val_features), val_labels))
    return history


@healthy("five steps in all")
def smoke_test_of_a_transformer():
    """A dry run stops after five updates."""
    tokens, _ = text()
    model = Transformer(width=64, depth=3, context=32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=6e-4)
    for _ in range(5):
        model(*windows(tokens, 8, 32))["loss"].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model


@healthy("gradient accumulation")
def four_micro_batches_an_update():
    """The gradients of four small batches are summed before each update."""
    rows, labels, val_rows, val_labels = split(*digits(8, 8))
    model = Recurrent(8, 32, 10, cell=nn.LSTM)
    optimizer = torch.optim.Adam(model.parameters(), lr=1.5e-2)
    history = []
    for micro_step in range(1, 601):
        x, y = draw(12, rows, labels)
        (F.cross_entropy(model(x), y) / 4).backward()
        if micro_step % 4 == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 2.0)
            optimizer.step()
            optimizer.zero_grad()
        if micro_step % 120 == 0:
            with torch.no_grad():
                history.append(accuracy(model(val_rows), val_labels))
    return history


@healthy("a scaler that skips a few steps")
def scaler_finds_its_scale():
    """The scale starts too high and now and then grows too high again, and those steps are skipped."""
    model = MLP(16, 48, 48, 1, activation=F.silu)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**21, growth_interval=80)
    for _ in range(400):
        past, following = waves(32)
        with torch.autocast("cpu", torch.float16):
            loss = F.mse_loss(model(past.flatten(1)).squeeze(1), following)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    return model


@healthy("L-BFGS")
def line_search_on_a_small_network():
    """Each step calls its closure several times on the same data."""
    features, targets = friedman(800)
    model = MLP(10, 16, 1, activation=torch.tanh)
    optimizer = torch.optim.LBFGS(
        model.parameters(), max_iter=3, max_eval=10, history_size=10, line_search_fn="strong_wolfe"
    )

    def closure():
        optimizer.zero_grad()
        penalty = sum(parameter.square().sum() for parameter in model.parameters())
        loss = F.mse_loss(model(features).squeeze(1), targets) + 1e-4 * penalty
        loss.backward()
        return loss

    for _ in range(100):
        optimizer.step(closure)
    return model


@healthy("updates written by hand")
def bare_tensors_and_no_optimizer():
    """A character model is made of bare tensors, which are updated in place."""
    tokens, val_tokens = text()
    val_batch = windows(val_tokens, 512, 3)
    table = torch.randn(VOCAB, 10)
    w1, b1 = torch.randn(30, 64) / 30**0.5, torch.zeros(64)
    w2, b2 = 0.02 * torch.randn(64, VOCAB), torch.zeros(VOCAB)
    parameters = [tensor.requires_grad_() for tensor in (table, w1, b1, w2, b2)]

    def loss_of(context, following):
        return F.cross_entropy(torch.tanh(table[context].flatten(1) @ w1 + b1) @ w2 + b2, following[:, -1])

    history = []
    for step in range(1, 601):
        loss_of(*windows(tokens, 64, 3)).backward()
        with torch.no_grad():
            for parameter in parameters:
                parameter -= (0.3 if step < 450 else 0.05) * parameter.grad
                parameter.grad = None
            if step % 100 == 0:
                history.append(loss_of(*val_batch).item())
    return history


@healthy("full-batch training")
def graph_convolution_on_one_graph():
    """Every update sees the same graph, and only a third of its nodes have labels."""

    class GCN(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(13, 16), nn.Linear(16, 3)

        def forward(self, x, adjacency):
            x = F.dropout(F.relu(adjacency @ self.first(x)), 0.5, self.training)
            return adjacency @ self.second(x)

    features, labels = wine()
    nearest = torch.cdist(features, features).topk(6, largest=False).indices
    adjacency = F.one_hot(nearest, len(features)).float().mean(1)
    known = torch.rand(len(labels)) < 1 / 3
    model = GCN()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2, weight_decay=5e-4)
    history = []
    for step in range(1, 151):
        model.train()
        loss = F.cross_entropy(model(features, adjacency)[known], labels[known])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 30 == 0:
            model.eval()
            with torch.no_grad():
                history.append(accuracy(model(features, adjacency)[~known], labels[~known]))
    return history


@healthy("adversarial training")
def trained_on_its_own_worst_case():
    """A first backward pass finds a harmful change to the inputs, and its weight gradients are thrown away."""
    features, labels = cancer()
    model = MLP(30, 32, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    for _ in range(250):
        x, y = draw(64, features, labels[:, None])
        x.requires_grad_()
        F.binary_cross_entropy_with_logits(model(x), y).backward()
        perturbed = x.detach() + 0.15 * x.grad.sign()
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(model(perturbed), y).backward()
        optimizer.step()
    return model
