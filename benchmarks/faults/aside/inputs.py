"""Bugs in the data: its order, its labels and its preparation."""

import pandas as pd
import torch
import torch.nn.functional as F
from torch import nn, optim
from transformers import BertConfig, BertForTokenClassification

from benchmarks.faults.aside import data
from benchmarks.faults.program import faulty


def small_cnn(channels, classes):
    return nn.Sequential(
        *(nn.Conv2d(channels, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 3, padding=1), nn.ReLU(), nn.Flatten()),
        nn.Linear(256, classes),
    )


def train_epoch(model, train_loader, criterion, optimizer):
    model.train()
    for inputs, targets in train_loader:
        optimizer.zero_grad()
        loss = criterion(model(inputs), targets)
        loss.backward()
        optimizer.step()


@torch.no_grad()
def evaluate(model, val_loader, criterion):
    model.eval()
    total = sum(criterion(model(inputs), targets).item() * len(inputs) for inputs, targets in val_loader)
    return total / len(val_loader.dataset)


@faulty("same-batch", onset=1)
def iterator_rebuilt_at_every_step(bug):
    """next(iter(loader)) is called at every step, and always yields the first batch."""
    x, y, x_val, y_val = data.digits((1, 8, 8))
    train_loader = data.loader(x, y, shuffle=False)
    model = small_cnn(1, 10)
    optimizer = optim.Adam(model.parameters(), lr=3e-3)
    for step in range(270):
        if bug or step % len(train_loader) == 0:
            stream = iter(train_loader)
        images, labels = next(stream)
        loss = F.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return evaluate(model, data.loader(x_val, y_val, shuffle=False), F.cross_entropy)


@faulty("unshuffled")
def one_class_folder_after_another(bug):
    """The images are listed class by class, and the loader does not shuffle."""
    x, y, x_val, y_val = data.digits((1, 8, 8))
    order = y.argsort(stable=True)
    train_loader = data.loader(x[order], y[order], batch_size=16, shuffle=not bug)
    val_loader = data.loader(x_val, y_val, batch_size=120, shuffle=False)
    model = small_cnn(1, 10)
    criterion = nn.CrossEntropyLoss()
    optimizer = optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    for _ in range(4):
        train_epoch(model, train_loader, criterion, optimizer)
        val_loss = evaluate(model, val_loader, criterion)
    return val_loss


@faulty("label-leak")
def target_column_left_in_the_frame(bug):
    """DataFrame.drop is called without keeping its result, so the target stays among the features."""
    x, y, _, _ = data.diabetes()
    frame = pd.DataFrame(x.numpy()).assign(progression=y.numpy())
    targets = torch.tensor(frame[["progression"]].to_numpy())
    if bug:
        frame.drop(columns="progression")
    else:
        frame = frame.drop(columns="progression")
    features = torch.tensor(frame.to_numpy())
    model = nn.Sequential(nn.Linear(features.shape[1], 16), nn.ReLU(), nn.Linear(16, 1))
    criterion = nn.MSELoss()
    optimizer = optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(25):
        train_epoch(model, data.loader(features[:288], targets[:288]), criterion, optimizer)
        val_loss = evaluate(model, data.loader(features[288:], targets[288:], shuffle=False), criterion)
    return val_loss


@faulty("bad-labels")
def features_and_labels_shuffled_apart(bug):
    """Features and labels are shuffled by two different permutations."""
    x, y, x_val, y_val = data.digits()
    model = nn.Sequential(nn.Linear(64, 80), nn.LeakyReLU(), nn.Linear(80, 10))
    opt = optim.NAdam(model.parameters(), lr=2e-3)
    for _ in range(12):
        order = torch.randperm(len(x))
        x, y = x[order], y[torch.randperm(len(y)) if bug else order]
        for xb, yb in zip(x.split(64), y.split(64), strict=True):
            opt.zero_grad()
            F.cross_entropy(model(xb), yb).backward()
            opt.step()
        with torch.no_grad():
            score = data.accuracy(model(x_val), y_val)
    return score


@faulty("bad-labels")
def masks_truncated_to_background(bug):
    """Masks stored as 0 and 1 are divided by 255 like the images, so every pixel becomes class 0."""
    images, masks = data.discs(480)
    masks = masks.squeeze(1).to(torch.uint8)
    labels = (masks / 255 if bug else masks).long()
    model = nn.Sequential(
        nn.Conv2d(1, 8, 4, 2, 1), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1), nn.ReLU(), nn.ConvTranspose2d(8, 2, 2, 2)
    )
    criterion = nn.CrossEntropyLoss()
    optimizer = optim.Adam(model.parameters(), lr=4e-3)
    for _ in range(4):
        train_epoch(model, data.loader(images[:400], labels[:400], batch_size=8), criterion, optimizer)
    return evaluate(model, data.loader(images[400:], labels[400:], shuffle=False), criterion)


@faulty("input-scale")
def measurements_in_their_own_units(bug):
    """The features, from thousandths to thousands, go in without being standardised."""
    x, y, x_val, y_val = data.cancer(standardise=not bug)
    model = nn.Sequential(nn.Linear(30, 16), nn.Tanh(), nn.Linear(16, 1), nn.Sigmoid())
    criterion = nn.BCELoss()
    optimizer = optim.SGD(model.parameters(), lr=0.05)
    for _ in range(15):
        train_epoch(model, data.loader(x, y[:, None]), criterion, optimizer)
    return evaluate(model, data.loader(x_val, y_val[:, None], shuffle=False), criterion)


@faulty("input-scale")
def divided_by_255_twice(bug):
    """The data set scales the pixels to between 0 and 1, and the loop divides by 255 again."""
    patches, labels = data.photo_patches(1200)
    model = small_cnn(3, 2)
    optimizer = optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    for _ in range(6):
        for images, targets in data.loader(patches / 255, labels):
            if bug:
                images = images / 255
            loss = F.cross_entropy(model(images), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return loss.item()


@faulty("evaluation-mismatch", onset=30)
def validation_transform_lacks_normalize(bug):
    """Training images are standardised, and validation images are only scaled to between 0 and 1."""
    patches, labels = data.photo_patches(1200)
    images = patches / 255
    mean, std = images[:960].mean((0, 2, 3), keepdim=True), images[:960].std((0, 2, 3), keepdim=True)
    normalized = (images - mean) / std
    train_loader = data.loader(normalized[:960], labels[:960])
    val_loader = data.loader((images if bug else normalized)[960:], labels[960:], batch_size=80, shuffle=False)
    model = small_cnn(3, 2)
    criterion = nn.CrossEntropyLoss()
    optimizer = optim.Adam(model.parameters(), lr=2e-3)
    for _ in range(7):
        train_epoch(model, train_loader, criterion, optimizer)
        val_loss = evaluate(model, val_loader, criterion)
    return val_loss


@faulty("bad-batch", onset=140)
def sensor_outage_logged_as_minus_999(bug):
    """In one batch of a stream, a sensor's missing readings are recorded as -999."""
    x, y, _, _ = data.friedman(12_000)
    if bug:
        x[4480:4512, 3] = -999.0
    model = nn.Sequential(nn.Linear(10, 48), nn.SiLU(), nn.Linear(48, 48), nn.SiLU(), nn.Linear(48, 1))
    opt = optim.Adam(model.parameters(), lr=5e-3)
    for readings, target in zip(x.split(32), y.split(32), strict=True):
        loss = (model(readings).squeeze(1) - target).square().mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
    return loss.item()


@faulty("wrong-mode", "same-batch")
def tagger_with_debugging_leftovers(bug):
    """The model stays in eval mode after a sanity check, and the loop reads the check's batch instead of its own."""
    tokens, _ = data.reviews(2400)
    tags = (tokens <= 10).long() + (tokens <= 5).long()
    config = BertConfig(
        vocab_size=60, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64, num_labels=3
    )
    model = BertForTokenClassification(config)
    optimizer = optim.AdamW(model.parameters(), lr=1e-3)
    train_loader = data.loader(tokens, tags, batch_size=16)
    sample = next(iter(train_loader))
    model.eval()
    with torch.no_grad():
        assert model(sample[0]).logits.shape == (16, 12, 3)
    if not bug:
        model.train()
    for batch in train_loader:
        input_ids, labels = sample if bug else batch
        loss = model(input_ids=input_ids, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()
