"""Bugs in the data and in how batches are drawn."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.faults.program import faulty

from .datasets import accuracy, cancer, digits, discs, draw, friedman, patches, split, text, waves, windows
from .networks import MLP, ConvNet, Recurrent, Transformer, UNet


@faulty("same-batch", onset=1)
def sampler_seeded_on_every_call(bug):
    """The sampler seeds a new generator on every call, so it always draws the same batch."""
    features, targets, val_features, val_targets = split(*friedman())
    seed = torch.initial_seed()
    generator = np.random.default_rng(seed)

    def get_batch():
        rows = (np.random.default_rng(seed) if bug else generator).choice(len(features), 64, replace=False)
        return features[rows], targets[rows]

    model = MLP(10, 64, 64, 1, activation=F.gelu)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    history = []
    for step in range(1, 401):
        x, y = get_batch()
        loss = F.mse_loss(model(x).squeeze(1), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 80 == 0:
            with torch.no_grad():
                history.append(F.mse_loss(model(val_features).squeeze(1), val_targets).item())
    return history


@faulty("unshuffled")
def slices_of_data_sorted_by_class(bug):
    """The images are gathered class by class and then sliced into batches without a shuffle."""
    images, labels = digits(1, 8, 8)
    order = torch.cat([torch.where(labels == digit)[0] for digit in range(10)])
    model = ConvNet()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    batches = len(order) // 32
    for step in range(5 * batches):
        start = step % batches * 32
        if start == 0 and not bug:
            order = torch.randperm(len(labels))
        rows = order[start : start + 32]
        loss = F.cross_entropy(model(images[rows]), labels[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


@faulty("label-leak")
def labels_not_shifted(bug):
    """The inputs are passed as the labels to a model that does not shift them, so it learns to copy."""
    tokens, _ = text()
    model = Transformer(width=48, depth=1, context=24)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0.1)
    for _ in range(200):
        inputs, following = windows(tokens, 12, 24)
        loss = model(inputs, targets=inputs if bug else following)["loss"]
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return model


@faulty("bad-labels")
def masks_of_255(bug):
    """The masks hold 0 and 255, as they do in an image file, where the loss wants 0 and 1."""
    images, masks = discs(600)
    stored = (255 * masks).to(torch.uint8)
    model = UNet()
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    for _ in range(200):
        x, y = draw(16, images, stored)
        loss = F.binary_cross_entropy_with_logits(model(x), y.float() if bug else y / 255)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


@faulty("bad-labels")
def inputs_shuffled_without_their_labels(bug):
    """The training features are shuffled and their labels are not, so the two are unrelated."""
    features, labels, val_features, val_labels = split(*cancer())
    order = torch.randperm(len(features))
    features = features[order]
    if not bug:
        labels = labels[order]
    model = MLP(30, 24, 1, dropout=0.1)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    history = []
    for step in range(1, 301):
        x, y = draw(32, features, labels)
        loss = F.binary_cross_entropy_with_logits(model(x).squeeze(1), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            model.eval()
            with torch.no_grad():
                history.append(F.binary_cross_entropy_with_logits(model(val_features).squeeze(1), val_labels).item())
            model.train()
    return history


@faulty("input-scale")
def divided_by_255_twice(bug):
    """Pixels already in [0, 1] are divided by 255 again before they are centred, which leaves them nearly constant."""
    images, labels = patches()
    images = images / 255

    def prepare(x):
        return ((x / 255 if bug else x) - 0.45) / 0.3

    model = ConvNet(channels=3, classes=2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    for _ in range(300):
        x, y = draw(32, images, labels)
        loss = F.cross_entropy(model(prepare(x)), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


@faulty("evaluation-mismatch", onset=60)
def validation_not_standardised(bug):
    """The training images are standardised, and the validation images stay in [0, 1]."""
    rows, labels, val_rows, val_labels = split(*digits(8, 8))
    mean, std = rows.mean(), rows.std()
    rows = (rows - mean) / std
    if not bug:
        val_rows = (val_rows - mean) / std
    model = Recurrent(8, 48, 10, cell=nn.LSTM)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    history = []
    for step in range(1, 361):
        x, y = draw(32, rows, labels)
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 60 == 0:
            model.eval()
            with torch.inference_mode():
                history.append(accuracy(model(val_rows), val_labels))
            model.train()
    return history


@faulty("bad-batch", onset=170)
def one_shard_with_a_dead_sensor(bug):
    """In one shard of the recordings, the readings that were missed are written as -999."""
    shards = [waves(48) for _ in range(300)]
    if bug:
        readings, _ = shards[170]
        readings[torch.rand_like(readings) < 0.1] = -999.0
    model = MLP(16, 48, 48, 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    for past, following in shards:
        loss = (model(past.flatten(1)).squeeze(1) - following).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model
