"""Small real training runs: one for each rule about a symptom, recorded by `Recorder`, and healthy ones."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import SGD, Adagrad, Adam, AdamW, RMSprop

import tensorlib

CLASSES, STEPS, EVERY = 4, 240, 20


def examples(count, shape, generator, noise=1.0):
    """Noisy copies of one pattern for each class."""
    patterns = (
        torch.randn(CLASSES, *shape, generator=torch.Generator().manual_seed(1)) * 4 / torch.Size(shape).numel() ** 0.5
    )
    labels = torch.randint(CLASSES, (count,), generator=generator)
    return patterns[labels] + noise * torch.randn(count, *shape, generator=generator), labels


def mlp(activation=nn.ReLU, depth=2, width=48, extra=list):
    layers = [nn.Flatten()]
    for inputs in [32, *[width] * (depth - 1)]:
        layers += [nn.Linear(inputs, width), activation(), *extra()]
    return nn.Sequential(*layers, nn.Linear(width, CLASSES))


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(2, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True)),
        *(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.BatchNorm2d(8), nn.ReLU(inplace=True)),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8 * 16, CLASSES)),
    )


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.positions = nn.Linear(4, 32), nn.Parameter(torch.randn(8, 32))
        layer = nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(8 * 32, CLASSES)

    def forward(self, x):
        return self.head(self.encoder(self.project(x) + self.positions).flatten(1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 32, batch_first=True), nn.Linear(32, CLASSES)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


class Residual(nn.Module):
    """Its branch starts at zero."""

    def __init__(self):
        super().__init__()
        self.branch = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.SiLU(), nn.Linear(64, 32))
        nn.init.zeros_(self.branch[-1].weight)
        self.head = nn.Linear(32, CLASSES)

    def forward(self, x):
        return self.head(x + self.branch(x))


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Gated(nn.Module):
    """A branch behind a gate that was set to zero and forgotten."""

    def __init__(self):
        super().__init__()
        self.main, self.side, self.gate = mlp(), nn.Linear(32, CLASSES), Apply(lambda x: 0 * x)

    def forward(self, x):
        return self.main(x) + self.gate(self.side(x))


@dataclass
class Training:
    model: Callable = mlp
    optimizer: Callable = lambda model: Adam(model.parameters(), 1e-3)
    shape: tuple = (32,)
    prepare: Callable = lambda model: None
    before_step: Callable = lambda model, optimizer, step: None
    inputs: Callable = lambda x: x
    labels: Callable = lambda y: y
    loss: Callable = lambda logits, labels, step: cross_entropy(logits, labels)
    size: int = 8192
    noise: float = 1.0
    autocast: bool = False

    def run(self, folder, seed=0):
        torch.manual_seed(seed)
        generator = torch.Generator().manual_seed(seed)
        x, y = examples(self.size, self.shape, generator, self.noise)
        held_x, held_y = examples(512, self.shape, generator, self.noise)
        model = self.model()
        with torch.no_grad():
            self.prepare(model)
        optimizer = self.optimizer(model)
        precision = torch.autocast("cpu", torch.bfloat16) if self.autocast else contextlib.nullcontext()
        with tensorlib.Recorder(folder, model, every=EVERY) as recorder:
            for step in range(STEPS + 1):
                with torch.no_grad():
                    self.before_step(model, optimizer, step)
                batch = torch.randint(self.size, (32,), generator=generator)
                with precision:
                    loss = self.loss(model(self.inputs(x[batch])), self.labels(y[batch]), step)
                loss.backward()
                recorder.step(loss=loss)
                if step % EVERY == 0:
                    with torch.no_grad():
                        recorder.step(loss=cross_entropy(model.eval()(self.inputs(held_x)), held_y), mode="eval")
                    model.train()
                optimizer.step()
                optimizer.zero_grad()
        return tensorlib.check(tensorlib.open(folder))


def sgd(rate, **options):
    return lambda model: SGD(model.parameters(), rate, **options)


def raise_rate(model, optimizer, step):
    if step == 95:  # A scheduler that restarts far too high.
        optimizer.param_groups[0]["lr"] = 3.0


def prune(model, optimizer, step):
    if step >= 90:
        model[1].weight[:6] = 0


def one_rate_too_small(model):
    groups = [
        {"params": model[1].parameters(), "lr": 1e-10},
        {"params": [*model[3].parameters(), *model[5].parameters()]},
    ]
    return Adam(groups, 1e-3)


def copy_channels(model):
    model[1].weight[:8], model[1].bias[:8] = model[1].weight[0].clone(), model[1].bias[0].clone()
    model[3].weight[:, :8] = model[3].weight[:, :1].clone()


def stretch_channel(model):
    model[3].weight[5] *= 40
    model[5].weight[:, 5] /= 40


def start_low_rank(model):
    model[3].weight.copy_(torch.randn(48, 2) @ torch.randn(2, 48) / 8)


FAULTS = {
    "non-finite": (
        "a log of features that drift below zero",
        Training(lambda: nn.Sequential(mlp(), Apply(lambda x: (x + 2).log()))),
    ),
    "dead-channels": ("a pruning mask on the wrong layer", Training(before_step=prune)),
    "dead-units": ("biases initialised far below zero", Training(prepare=lambda model: model[3].bias[:36].fill_(-5))),
    "saturated": (
        "tanh layers initialised too large",
        Training(lambda: mlp(nn.Tanh), prepare=lambda model: model[1].weight.mul_(30)),
    ),
    "vanishing-gradient": ("ten sigmoid layers", Training(lambda: mlp(nn.Sigmoid, 10), sgd(0.1))),
    "exploding-gradient": (
        "a loss scale that grows and is never divided out",
        Training(loss=lambda logits, labels, step: _with_gradient_times(cross_entropy(logits, labels), 1.06**step)),
    ),
    "frozen": (
        "a layer left out of the optimizer",
        Training(optimizer=lambda model: Adam(model[2:].parameters(), 1e-3)),
    ),
    "update-ratio": ("one group's learning rate is 1e-10", Training(optimizer=one_rate_too_small)),
    "loss-diverged": ("a scheduler that restarts too high", Training(before_step=raise_rate)),
    "loss-stalled": ("labels shuffled apart from their inputs", Training(labels=lambda y: y[torch.randperm(len(y))])),
    "overfit": (
        "96 noisy examples",
        Training(optimizer=lambda model: Adam(model.parameters(), 3e-3), size=96, noise=3),
    ),
    "input-scale": ("pixels left at 0 to 255", Training(inputs=lambda x: (40 * x + 128).clamp(0, 255))),
    "all-zero": ("a gate left at zero", Training(Gated)),
    "precision": (
        "a huge first layer, hidden by a layer norm",
        Training(lambda: nn.Sequential(nn.Linear(32, 32), Apply(lambda x: 1e5 * x), nn.LayerNorm(32), mlp())),
    ),
    "outliers": ("one channel scaled up, and its reader down", Training(prepare=stretch_channel, optimizer=sgd(0.01))),
    "low-rank": ("a layer initialised from two factors", Training(prepare=start_low_rank, optimizer=sgd(0.02))),
    "duplicate-channels": ("eight channels initialised alike", Training(prepare=copy_channels)),
}
HEALTHY = {
    "MLP, SGD with momentum": Training(optimizer=sgd(0.02, momentum=0.9)),
    "MLP with dropout, Adam, bfloat16": Training(lambda: mlp(extra=lambda: [nn.Dropout(0.2)]), autocast=True),
    "tanh MLP, RMSprop": Training(lambda: mlp(nn.Tanh), lambda model: RMSprop(model.parameters(), 1e-3)),
    "depthwise CNN with batch norm, SGD": Training(cnn, sgd(0.03, momentum=0.9, weight_decay=5e-4), (2, 8, 8)),
    "transformer, AdamW": Training(Transformer, lambda model: AdamW(model.parameters(), 1e-3), (8, 4)),
    "LSTM, Adam": Training(Recurrent, lambda model: Adam(model.parameters(), 5e-3), (8, 4)),
    "residual net with a zero branch, Adagrad": Training(Residual, lambda model: Adagrad(model.parameters(), 0.03)),
}


def _with_gradient_times(loss, factor):
    return loss.detach() + factor * (loss - loss.detach())
