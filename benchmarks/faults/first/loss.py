"""Bugs in the loss and in what is handed to it."""

import torch
from torch import nn, optim

from benchmarks.faults.first import datasets
from benchmarks.faults.first.epochs import fit
from benchmarks.faults.first.networks import MLP, SequenceReader, UNet
from benchmarks.faults.program import faulty


class Segmenter(nn.Module):
    def __init__(self, probabilities):
        super().__init__()
        self.unet = UNet(classes=1)
        self.activation = nn.Sigmoid() if probabilities else nn.Identity()

    def forward(self, images):
        return self.activation(self.unet(images)).squeeze(1)


class MaskLoss(nn.BCEWithLogitsLoss):
    def forward(self, logits, masks):
        return super().forward(logits, masks.float())


@faulty("loss-input")
def sigmoid_left_in_the_segmenter(bug):
    """The loss was changed to BCEWithLogitsLoss, and the model still ends in a sigmoid."""
    train, validation = datasets.loaders(datasets.discs(), 16)
    model = Segmenter(probabilities=bug)
    optimizer = optim.Adam(model.parameters(), lr=3e-3)
    return fit(model, train, validation, MaskLoss(), optimizer, epochs=8)


class RowClassifier(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.reader = SequenceReader(8, 10, cell=nn.GRU)
        self.log_softmax = nn.LogSoftmax(dim)

    def forward(self, rows):
        return self.log_softmax(self.reader(rows))


@faulty("loss-input")
def log_softmax_over_the_batch(bug):
    """The log-softmax was written for single examples, and its dimension 0 is now the batch."""
    train, validation = datasets.loaders(datasets.digits((8, 8)))
    model = RowClassifier(dim=0 if bug else 1)
    optimizer = optim.AdamW(model.parameters(), lr=1e-2)
    return fit(model, train, validation, nn.NLLLoss(), optimizer, epochs=6)


class RootMeanSquaredError(nn.Module):
    def __init__(self, squeeze):
        super().__init__()
        self.squeeze = squeeze

    def forward(self, predictions, targets):
        if self.squeeze:
            predictions = predictions.squeeze(1)
        return (predictions - targets).square().mean().sqrt()


@faulty("loss-broadcast")
def column_against_row(bug):
    """A hand-written loss subtracts targets of shape (N,) from predictions of shape (N, 1)."""
    train, validation = datasets.loaders(datasets.friedman())
    model = MLP(10, 1)
    optimizer = optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    return fit(model, train, validation, RootMeanSquaredError(squeeze=not bug), optimizer, epochs=6)


class FocalLoss(nn.Module):
    def __init__(self, negate, gamma=2):
        super().__init__()
        self.negate = negate
        self.gamma = gamma

    def forward(self, logits, labels):
        log_likelihood = torch.log_softmax(logits, dim=1).gather(1, labels[:, None])
        weighted = ((1 - log_likelihood.exp()) ** self.gamma * log_likelihood).mean()
        return -weighted if self.negate else weighted


@faulty("loss-sign")
def focal_loss_without_its_minus(bug):
    """The minus sign of the focal loss is missing, so the likelihood of the right class is minimised."""
    train, validation = datasets.loaders(datasets.wine(), 16)
    model = MLP(13, 3, width=32, activation=nn.Tanh)
    optimizer = optim.Adam(model.parameters(), lr=1e-3)
    return fit(model, train, validation, FocalLoss(negate=not bug), optimizer, epochs=20)
