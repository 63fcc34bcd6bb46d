"""Healthy programs whose inputs or targets look wrong at first sight."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.faults.program import healthy

from .datasets import SPARE, accuracy, diabetes, draw, encode, patches, prose, split
from .networks import MLP, CharRNN, ConvNet


@healthy("raw regression targets")
def progression_in_its_own_units():
    """The targets are in the hundreds, so the loss and the gradients are large."""
    features, targets, val_features, val_targets = split(*diabetes(raw_targets=True))
    model = MLP(10, 64, 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    history = []
    for step in range(1, 501):
        x, y = draw(48, features, targets)
        loss = (model(x).squeeze(1) - y).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 100 == 0:
            with torch.no_grad():
                history.append(F.mse_loss(model(val_features).squeeze(1), val_targets).sqrt().item())
    return history


@healthy("bytes normalised inside the model")
def model_takes_raw_pixels():
    """The model is given pixels from 0 to 255 and normalises them itself."""

    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.tensor([124.0, 116.0, 104.0]).view(3, 1, 1))
            self.register_buffer("std", torch.tensor([58.0, 57.0, 57.0]).view(3, 1, 1))
            self.net = ConvNet(channels=3, classes=2)

        def forward(self, pixels):
            return self.net((pixels - self.mean) / self.std)

    images, labels, val_images, val_labels = split(*patches(), held_out=0.05)
    model = Classifier()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    history = []
    for step in range(1, 251):
        x, y = draw(32, images, labels)
        loss = F.cross_entropy(model(x.float()), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            model.eval()
            with torch.no_grad():
                history.append(accuracy(model(val_images.float()), val_labels))
            model.train()
    return history


@healthy("padding")
def words_padded_to_one_length():
    """More than half of every batch is padding, which the loss masks out."""
    words = [encode(f" {word[:14]} ") for word in prose().split()[:6000]]
    padded = nn.utils.rnn.pad_sequence(words, batch_first=True, padding_value=SPARE)
    model = CharRNN(48, cell=nn.GRU)
    model.embed = nn.Embedding(*model.embed.weight.shape, padding_idx=SPARE)
    optimizer = torch.optim.RMSprop(model.parameters(), lr=3e-3)
    for _ in range(170):
        batch = draw(24, padded)
        inputs, targets = batch[:, :-1], batch[:, 1:]
        real = targets != SPARE
        losses = F.cross_entropy(model(inputs).transpose(1, 2), targets, reduction="none")
        optimizer.zero_grad()
        ((losses * real).sum() / real.sum()).backward()
        optimizer.step()
    return model
