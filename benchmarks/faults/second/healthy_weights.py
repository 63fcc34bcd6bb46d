"""Healthy programs in which some weights stand still, or are zero, on purpose."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

from benchmarks.faults.program import healthy

from .datasets import accuracy, digits, draw, friedman, patches, split, text, windows
from .networks import MLP, ConvNet, LoRA, Transformer


@healthy("a frozen backbone")
def probe_on_frozen_filters():
    """Only the head is trained, on the features of fixed convolutions."""

    class Probe(nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone = nn.Conv2d(1, 24, 3)
            self.head = nn.Linear(24 * 3 * 3, 10)

        def forward(self, x):
            with torch.no_grad():
                features = F.max_pool2d(F.relu(self.backbone(x)), 2)
            return self.head(features.flatten(1))

    images, labels, val_images, val_labels = split(*digits(1, 8, 8))
    model = Probe()
    model.backbone.requires_grad_(False).eval()
    optimizer = torch.optim.AdamW(model.head.parameters(), lr=1e-2)
    history = []
    for step in range(1, 301):
        x, y = draw(64, images, labels)
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 60 == 0:
            with torch.no_grad():
                history.append(accuracy(model(val_images), val_labels))
    return history


@healthy("LoRA")
def adapters_on_a_transformer():
    """Adapters whose second factor starts at zero are trained on a frozen transformer."""
    tokens, _ = text()
    model = Transformer().requires_grad_(False)
    for block in model.blocks:
        block.attn.qkv, block.attn.proj = LoRA(block.attn.qkv), LoRA(block.attn.proj)
    model.lm_head = LoRA(model.lm_head, rank=8)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-3, weight_decay=0)
    for _ in range(200):
        model(*windows(tokens, 16, 16))["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@healthy("gradual unfreezing")
def layers_thawed_from_the_top():
    """The layers join the optimizer one at a time, from the head down."""
    images, labels, val_images, val_labels = split(*digits(1, 8, 8))
    model = ConvNet().requires_grad_(False)
    for layer in (model.conv1, model.conv2, model.fc):
        nn.init.kaiming_normal_(layer.weight)
    optimizer = torch.optim.Adam(model.head.requires_grad_().parameters(), lr=5e-3)
    thaw_at = {80: model.fc, 160: model.conv2, 240: model.conv1}
    history = []
    for step in range(360):
        if step in thaw_at:
            optimizer.add_param_group({"params": thaw_at[step].requires_grad_().parameters(), "lr": 1e-3})
        x, y = draw(32, images, labels)
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 80 == 39:
            with torch.no_grad():
                history.append(accuracy(model(val_images), val_labels))
    return history


@healthy("zero gammas")
def residual_blocks_start_as_identity():
    """The last norm of each branch starts with a gain of zero, so the branch gets no gradient at first."""

    class Residual(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.conv1, self.bn1 = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
            self.conv2, self.bn2 = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
            nn.init.zeros_(self.bn2.weight)

        def forward(self, x):
            return F.relu(x + self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))))

    images, labels, val_images, val_labels = split(*digits(1, 8, 8))
    stem = nn.Conv2d(1, 12, 3, stride=2, padding=1)
    model = nn.Sequential(stem, Residual(12), Residual(12), nn.Flatten(), nn.Linear(12 * 16, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9, weight_decay=1e-4)
    history = []
    for step in range(1, 201):
        x, y = draw(32, images, labels)
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            model.eval()
            with torch.no_grad():
                history.append(accuracy(model(val_images), val_labels))
            model.train()
    return history


@healthy("pruning on purpose")
def magnitude_pruning_in_rounds():
    """Three rounds of pruning remove nearly four fifths of the hidden weights."""
    features, targets = friedman()
    model = MLP(10, 96, 64, 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for step in range(500):
        if step in (150, 250, 350):
            for layer in model.layers:
                prune.l1_unstructured(layer, "weight", amount=0.4)
        x, y = draw(64, features, targets)
        loss = F.mse_loss(model(x).squeeze(1), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


@healthy("sparse embeddings")
def matrix_factorisation():
    """Each update touches only the few users and items in its batch."""

    class Factors(nn.Module):
        def __init__(self, users, items):
            super().__init__()
            self.users = nn.Embedding(users, 8, sparse=True)
            self.items = nn.Embedding(items, 8, sparse=True)
            for weight in self.parameters():
                nn.init.normal_(weight, std=0.1)

        def forward(self, user, item):
            return (self.users(user) * self.items(item)).sum(-1)

    tastes, traits = torch.randn(1500, 3), torch.randn(300, 3) / 3**0.5
    model = Factors(len(tastes), len(traits))
    optimizer = torch.optim.SparseAdam(model.parameters(), lr=0.03)
    for _ in range(600):
        user, item = torch.randint(len(tastes), (192,)), torch.randint(len(traits), (192,))
        rating = (tastes[user] * traits[item]).sum(-1) + 0.2 * torch.randn(192)
        loss = (model(user, item) - rating).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


@healthy("an idle expert")
def expert_for_an_absent_source():
    """Each source of images has its own expert, and one of the three sources is not in this data set."""

    class Experts(nn.Module):
        def __init__(self, sources=3):
            super().__init__()
            self.stem = nn.Linear(3 * 4 * 4, 32)
            self.experts = nn.ModuleList(MLP(32, 32, 32) for _ in range(sources))
            self.head = nn.Linear(32, 3)

        def forward(self, x, source):
            x = F.gelu(self.stem(x.flatten(1)))
            update = torch.zeros_like(x)
            for index in source.unique().tolist():
                update[source == index] = self.experts[index](x[source == index])
            return self.head(x + update)

    images, sources = patches()
    images = images / 127.5 - 1
    model = Experts()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in range(300):
        x, source = draw(64, images, sources)
        # The colour of the pixel beyond the corner of a 4 by 4 block is predicted from the block.
        loss = F.smooth_l1_loss(model(x[..., :4, :4], source), x[..., 4, 4], beta=0.1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model
