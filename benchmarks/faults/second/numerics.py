"""Bugs that end in infinities and NaNs."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.faults.program import faulty

from .datasets import digits, draw, friedman
from .networks import MLP


@faulty("non-finite")
def info_nce_by_hand_in_float16(bug):
    """The contrastive loss is written out in float16, where exp(similarity / 0.07) overflows."""
    images, _ = digits()
    encoder = MLP(64, 64, 24)
    optimizer = torch.optim.AdamW(encoder.parameters(), lr=2e-3)
    for _ in range(300):
        x = draw(48, images)
        with torch.autocast("cpu", torch.float16):
            views = encoder(x + 0.2 * torch.randn(2, *x.shape))
        first, second = F.normalize(views if bug else views.float(), dim=-1)
        affinity = torch.exp(first @ second.T / 0.07)
        loss = -torch.log(affinity.diagonal() / affinity.sum(1)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return encoder


@faulty("non-finite", onset=83)
def missing_value_in_the_table(bug):
    """One cell of the table is missing and is never filled in, so a NaN enters with its batch."""
    features, targets = friedman(6400)
    features[2670, 4] = torch.nan
    if not bug:
        features = torch.where(features.isnan(), features.nanmean(0), features)
    model = MLP(10, 48, 48, 1, activation=F.leaky_relu)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, nesterov=True)
    for step in range(400):
        rows = (32 * step + torch.arange(32)) % len(features)
        loss = F.mse_loss(model(features[rows]).squeeze(1), targets[rows])
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()
    return model
