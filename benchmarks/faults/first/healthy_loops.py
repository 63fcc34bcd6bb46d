"""Healthy programs with an unusual loop, schedule or optimizer."""

import torch
from sklearn.linear_model import LogisticRegression
from torch import nn, optim
from torch.optim.lr_scheduler import CosineAnnealingWarmRestarts, LinearLR, SequentialLR
from torch.utils.data import DataLoader

from benchmarks.faults.first import datasets
from benchmarks.faults.first.epochs import NextTokenLoss, fit, shifted, validate
from benchmarks.faults.first.networks import MLP, CharTransformer, SequenceReader, UNet
from benchmarks.faults.program import healthy


@healthy("warm-up and restarts")
def cosine_cycles():
    """The rate climbs from almost nothing, and then falls to almost nothing three times."""
    train, validation = datasets.loaders(datasets.digits((8, 8)))
    model = SequenceReader(8, 10)
    optimizer = optim.AdamW(model.parameters(), lr=1e-2)
    phases = [LinearLR(optimizer, 1e-3, total_iters=len(train)), CosineAnnealingWarmRestarts(optimizer, 2 * len(train))]
    scheduler = SequentialLR(optimizer, phases, milestones=[len(train)])
    return fit(model, train, validation, nn.CrossEntropyLoss(), optimizer, epochs=7, scheduler=scheduler)


@healthy("a resumed run that has converged")
def nothing_left_to_learn():
    """Training goes on from weights that are already at the optimum, so the loss is low and stays where it is."""
    parts = datasets.digits()
    pixels, labels = parts[0].tensors
    # A solver for the same penalised loss stands in for the earlier run.
    solved = LogisticRegression(C=1.0, max_iter=300).fit(pixels.numpy(), labels.numpy())
    model = nn.Linear(64, 10)
    model.load_state_dict({"weight": torch.tensor(solved.coef_), "bias": torch.tensor(solved.intercept_)})
    groups = [{"params": [model.weight], "weight_decay": 1 / len(labels)}, {"params": [model.bias]}]
    optimizer = optim.SGD(groups, lr=0.01, momentum=0.9)
    return fit(model, *datasets.loaders(parts), nn.CrossEntropyLoss(), optimizer, epochs=5)


@healthy("five steps in all")
def smoke_test():
    """One epoch of five batches checks that the script runs."""
    train, validation = datasets.loaders(datasets.discs(images=100), 16)
    model = UNet()
    optimizer = optim.Adam(model.parameters(), lr=1e-3)
    return fit(model, train, validation, nn.CrossEntropyLoss(), optimizer, epochs=1)


@healthy("gradient accumulation")
def four_batches_to_an_update():
    """Gradients add up over four small batches, and are then clipped, applied and cleared."""
    train, validation = datasets.loaders(datasets.text(length=16, rows=1400), 8)
    model = CharTransformer(depth=1, length=16)
    criterion = NextTokenLoss()
    optimizer = optim.AdamW(model.parameters(), lr=4e-3, betas=(0.9, 0.95))
    history = []
    for _ in range(3):
        model.train()
        for index, (inputs, targets) in enumerate(shifted(train), start=1):
            (criterion(model(inputs), targets) / 4).backward()
            if index % 4 == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
        history.append(validate(model, shifted(validation), criterion))
    return history


@healthy("a scaler that skips a few steps")
def scale_finds_its_level():
    """The loss scale starts too high for float16, so a few steps overflow and are skipped while it comes down."""
    train, validation = datasets.loaders(datasets.digits())
    model = MLP(64, 10, width=48)
    criterion = nn.CrossEntropyLoss()
    optimizer = optim.Adam(model.parameters(), lr=3e-3)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**21)
    history = []
    for _ in range(5):
        model.train()
        for pixels, labels in train:
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = criterion(model(pixels), labels)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        history.append(validate(model, validation, criterion))
    return history


@healthy("L-BFGS")
def full_batch_with_a_line_search():
    """Every update sees the whole training set, and runs several backward passes through its closure."""
    train_set, validation_set = datasets.friedman()
    features, targets = train_set.tensors
    model = nn.Sequential(MLP(10, 1, width=16, activation=nn.Tanh), nn.Flatten(0))
    criterion = nn.MSELoss()
    optimizer = optim.LBFGS(model.parameters(), max_iter=3, max_eval=10, history_size=10, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = criterion(model(features), targets)
        loss.backward()
        return loss

    history = []
    for _ in range(10):
        model.train()
        for _ in range(10):
            optimizer.step(closure)
        history.append(validate(model, DataLoader(validation_set, 200), criterion))
    return history


@healthy("updates written by hand")
def momentum_without_an_optimizer():
    """The loop keeps its own velocities and changes the parameters itself."""
    train, validation = datasets.loaders(datasets.friedman())
    model = nn.Sequential(MLP(10, 1), nn.Flatten(0))
    criterion = nn.HuberLoss()
    velocities = {parameter: torch.zeros_like(parameter) for parameter in model.parameters()}
    history = []
    for _ in range(7):
        model.train()
        for features, targets in train:
            model.zero_grad()
            criterion(model(features), targets).backward()
            with torch.no_grad():
                for parameter, velocity in velocities.items():
                    velocity.mul_(0.9).add_(parameter.grad)
                    parameter -= 0.03 * velocity
        history.append(validate(model, validation, criterion))
    return history
