"""Healthy programs whose inputs or targets look unprepared."""

import torch
from torch import nn, optim
from torch.utils.data import TensorDataset

from benchmarks.faults.first import datasets
from benchmarks.faults.first.epochs import NextTokenLoss, fit
from benchmarks.faults.first.networks import MLP, CharLSTM, ConvNet
from benchmarks.faults.program import healthy


@healthy("raw regression targets")
def progression_in_its_own_units():
    """The targets lie between 25 and 346, so the loss starts near 30,000 and ends near 3,000."""
    train, validation = datasets.loaders(datasets.diabetes(), 32)
    model = nn.Sequential(MLP(10, 1, width=32), nn.Flatten(0))
    optimizer = optim.Adam(model.parameters(), lr=5e-3)
    return fit(model, train, validation, nn.MSELoss(), optimizer, epochs=30)


class ByteClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor(77.8))
        self.register_buffer("std", torch.tensor(95.9))
        self.network = ConvNet()

    def forward(self, images):
        return self.network((images.float() - self.mean) / self.std)


@healthy("bytes normalised inside the model")
def preprocessing_ships_with_the_model():
    """The loader yields bytes from 0 to 255, and the model standardises them before its first layer."""
    train, validation = datasets.loaders(datasets.digit_bytes())
    model = ByteClassifier()
    optimizer = optim.RMSprop(model.parameters(), lr=1e-3)
    return fit(model, train, validation, nn.CrossEntropyLoss(label_smoothing=0.1), optimizer, epochs=5)


@healthy("padding")
def spelling_short_words_in_long_rows():
    """About two thirds of every batch is padding, which has a zero embedding and is ignored by the loss."""

    def prepare(part):
        tokens = nn.functional.pad(part.tensors[0], (0, 8), value=datasets.PAD)
        return TensorDataset(tokens[:, :-1], tokens[:, 1:].masked_fill(tokens[:, 1:] == datasets.PAD, -100))

    train, validation = datasets.loaders([prepare(part) for part in datasets.words()])
    model = CharLSTM()
    model.embedding = nn.Embedding(datasets.VOCABULARY, 24, padding_idx=datasets.PAD)
    optimizer = optim.Adam(model.parameters(), lr=5e-3)
    return fit(model, train, validation, NextTokenLoss(ignore_index=-100), optimizer, epochs=5)
