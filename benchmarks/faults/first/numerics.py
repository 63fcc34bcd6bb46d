"""Bugs of precision and range."""

import torch
from torch import nn, optim
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.faults.first import datasets
from benchmarks.faults.first.epochs import fit
from benchmarks.faults.first.networks import MLP, WordClassifier
from benchmarks.faults.program import faulty


def cast(parts, dtype):
    return [TensorDataset(part.tensors[0].to(dtype), part.tensors[1]) for part in parts]


class FullPrecisionLoss(nn.CrossEntropyLoss):
    def forward(self, logits, labels):
        return super().forward(logits.float(), labels)


@faulty("optimizer-eps")
def half_precision_with_the_default_eps(bug):
    """The model is cast to float16, in which Adam's default eps of 1e-8 is zero."""
    dtype = torch.float16 if bug else torch.float32
    train, validation = datasets.loaders(cast(datasets.wine(), dtype), 16)
    model = MLP(13, 3, width=32).to(dtype)
    optimizer = optim.Adam(model.parameters(), lr=2e-3)
    return fit(model, train, validation, FullPrecisionLoss(), optimizer, epochs=15)


@faulty("updates-lost")
def bfloat16_weights_with_a_small_rate(bug):
    """The weights themselves are kept in bfloat16, which rounds many of a fine-tuning rate's updates away."""
    dtype = torch.bfloat16 if bug else torch.float32
    train, validation = datasets.loaders(cast(datasets.digits(), dtype))
    model = MLP(64, 10, width=128).to(dtype)
    optimizer = optim.AdamW(model.parameters(), lr=1.5e-4)
    return fit(model, train, validation, FullPrecisionLoss(), optimizer, epochs=13)


class PairLoss(nn.Module):
    """Pull embeddings of the same class together, and push the others at least a margin apart."""

    def __init__(self, eps, margin=1.0):
        super().__init__()
        self.eps = eps
        self.margin = margin

    def forward(self, embeddings, labels):
        distances = ((embeddings[:, None] - embeddings).square().sum(-1) + self.eps).sqrt()
        return torch.where(labels[:, None] == labels, distances, (self.margin - distances).relu()).square().mean()


@faulty("non-finite")
def root_of_a_zero_distance(bug):
    """Pairwise distances include each example's distance to itself, and the root of zero has no finite gradient."""
    train, validation = datasets.loaders(datasets.tumours())
    model = MLP(30, 8)
    optimizer = optim.Adam(model.parameters(), lr=1e-3)
    return fit(model, train, validation, PairLoss(eps=0 if bug else 1e-8), optimizer, epochs=12)


@faulty("non-finite", onset=31)
def empty_word_masks_every_key(bug):
    """An empty line in the data becomes a row of padding, in which attention has no key left to attend to."""
    train_set, validation_set = datasets.words()
    tokens, labels = (tensor.clone() for tensor in train_set.tensors)
    tokens[1000] = datasets.PAD
    if not bug:
        filled = (tokens != datasets.PAD).any(1)
        tokens, labels = tokens[filled], labels[filled]
    train, validation = DataLoader(TensorDataset(tokens, labels), 32), DataLoader(validation_set, 128)
    model = WordClassifier()
    optimizer = optim.AdamW(model.parameters(), lr=3e-3)
    return fit(model, train, validation, nn.CrossEntropyLoss(), optimizer, epochs=4)
