"""The usual training and validation passes, for the programs whose loop has nothing special in it."""

import torch
from torch import nn


class NextTokenLoss(nn.CrossEntropyLoss):
    def forward(self, logits, targets):
        return super().forward(logits.flatten(0, 1), targets.flatten())


def shifted(loader):
    """Turn passages into inputs and the characters that follow them."""
    return ((passages[:, :-1], passages[:, 1:]) for (passages,) in loader)


def train_epoch(model, batches, criterion, optimizer, scheduler=None):
    model.train()
    for inputs, targets in batches:
        optimizer.zero_grad()
        loss = criterion(model(inputs), targets)
        loss.backward()
        optimizer.step()
        if scheduler is not None:
            scheduler.step()


@torch.no_grad()
def validate(model, batches, criterion):
    """Return the mean loss, and leave the model in evaluation mode."""
    model.eval()
    total = count = 0
    for inputs, targets in batches:
        total += criterion(model(inputs), targets).item() * len(targets)
        count += len(targets)
    return total / count


def fit(model, train, validation, criterion, optimizer, epochs, scheduler=None):
    """Train and validate in turn, and return the validation losses."""
    history = []
    for _ in range(epochs):
        train_epoch(model, train, criterion, optimizer, scheduler)
        history.append(validate(model, validation, criterion))
    return history
