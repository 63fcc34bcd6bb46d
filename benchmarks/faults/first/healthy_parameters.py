"""Healthy programs in which some parameters are frozen, zero or idle on purpose."""

import torch
from torch import nn, optim
from torch.nn.utils import prune
from torch.utils.data import TensorDataset

from benchmarks.faults.first import datasets
from benchmarks.faults.first.epochs import NextTokenLoss, fit, shifted, train_epoch, validate
from benchmarks.faults.first.networks import MLP, CharTransformer, ConvNet, LoRALinear
from benchmarks.faults.program import healthy


@healthy("a frozen backbone")
def linear_probe():
    """Only the head trains, and the backbone stays in evaluation mode so that its statistics stay frozen too."""
    train, validation = datasets.loaders(datasets.digits((1, 8, 8)))
    model = ConvNet()
    with torch.no_grad():
        # These passes stand in for pretraining by giving the backbone its running statistics.
        for images, _ in train:
            model.backbone(images)
    model.backbone.requires_grad_(False)
    criterion = nn.CrossEntropyLoss()
    optimizer = optim.Adam(model.head.parameters(), lr=3e-3)
    history = []
    for _ in range(6):
        model.train()
        model.backbone.eval()
        for images, labels in train:
            optimizer.zero_grad()
            criterion(model(images), labels).backward()
            optimizer.step()
        history.append(validate(model, validation, criterion))
    return history


@healthy("LoRA")
def adapters_on_attention():
    """Adapters whose second factor starts at zero train with the head, in a language model that is otherwise frozen."""
    train, validation = datasets.loaders(datasets.text(rows=2000), 16)
    model = CharTransformer().requires_grad_(False)
    for block in model.blocks:
        block.attention.qkv = LoRALinear(block.attention.qkv)
        block.attention.out = LoRALinear(block.attention.out)
    model.head.requires_grad_(True)
    criterion = NextTokenLoss()
    optimizer = optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=3e-3)
    history = []
    for _ in range(2):
        train_epoch(model, shifted(train), criterion, optimizer)
        history.append(validate(model, shifted(validation), criterion))
    return history


@healthy("gradual unfreezing")
def one_more_layer_every_two_epochs():
    """Layers thaw from the top down, and each joins the optimizer at a lower rate than the one above it."""
    train, validation = datasets.loaders(datasets.digits())
    model = MLP(64, 10, width=96)
    model.body.requires_grad_(False)
    criterion = nn.CrossEntropyLoss()
    optimizer = optim.AdamW(model.head.parameters(), lr=5e-3)
    history = fit(model, train, validation, criterion, optimizer, epochs=2)
    for layer, rate in [(model.body[2], 2e-3), (model.body[0], 1e-3)]:
        layer.requires_grad_(True)
        optimizer.add_param_group({"params": layer.parameters(), "lr": rate})
        history += fit(model, train, validation, criterion, optimizer, epochs=2)
    return history


class BasicBlock(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv1 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(channels)
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(channels)
        nn.init.zeros_(self.bn2.weight)

    def forward(self, maps):
        return (maps + self.bn2(self.conv2(self.bn1(self.conv1(maps)).relu()))).relu()


class ResNet(nn.Module):
    def __init__(self, channels=12):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, channels, 3, 2, 1, bias=False), nn.BatchNorm2d(channels), nn.ReLU())
        self.blocks = nn.Sequential(BasicBlock(channels), BasicBlock(channels))
        self.head = nn.Linear(16 * channels, 10)

    def forward(self, images):
        return self.head(self.blocks(self.stem(images)).flatten(1))


@healthy("zero gammas")
def blocks_start_as_the_identity():
    """The last batch norm of each residual block starts at zero, so its convolutions get no gradient at first."""
    train, validation = datasets.loaders(datasets.digits((1, 8, 8)))
    model = ResNet()
    optimizer = optim.SGD(model.parameters(), lr=0.03, momentum=0.9, weight_decay=5e-4)
    return fit(model, train, validation, nn.CrossEntropyLoss(), optimizer, epochs=4)


@healthy("pruning on purpose")
def prune_and_recover():
    """Three rounds of magnitude pruning remove nearly four fifths of the weights, with training in between."""
    train, validation = datasets.loaders(datasets.digits())
    model = MLP(64, 10, width=96)
    weights = [(layer, "weight") for layer in model.modules() if isinstance(layer, nn.Linear)]
    criterion = nn.CrossEntropyLoss()
    optimizer = optim.Adam(model.parameters(), lr=2e-3)
    history = fit(model, train, validation, criterion, optimizer, epochs=3)
    for _ in range(3):
        prune.global_unstructured(weights, prune.L1Unstructured, amount=0.4)
        history += fit(model, train, validation, criterion, optimizer, epochs=2)
    return history


class Recommender(nn.Module):
    def __init__(self, users, items, factors=8):
        super().__init__()
        self.users = nn.Embedding(users, factors, sparse=True)
        self.items = nn.Embedding(items, factors, sparse=True)
        nn.init.normal_(self.users.weight, std=0.1)
        nn.init.normal_(self.items.weight, std=0.1)

    def forward(self, pairs):
        return (self.users(pairs[:, 0]) * self.items(pairs[:, 1])).sum(1)


@healthy("sparse embeddings")
def matrix_factorisation():
    """Each batch touches few rows of two tables, and the rows kept for future users and items are never touched."""
    tastes, qualities = torch.randn(400, 3), torch.randn(200, 3)
    users, items = torch.randint(400, (16_000,)), torch.randint(200, (16_000,))
    ratings = (tastes[users] * qualities[items]).sum(1) + 0.2 * torch.randn(16_000)
    train, validation = datasets.loaders(datasets.split(torch.stack([users, items], dim=1), ratings), 128)
    model = Recommender(users=2048, items=512)
    optimizer = optim.SparseAdam(model.parameters(), lr=0.03)
    return fit(model, train, validation, nn.MSELoss(), optimizer, epochs=4)


class SiteExperts(nn.Module):
    """A shared trunk and one expert for each site. The last feature is the number of the site."""

    def __init__(self, sites, width=32):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(10, width), nn.SiLU())
        self.experts = nn.ModuleList(MLP(width, 1, width, nn.SiLU) for _ in range(sites))

    def forward(self, records):
        hidden, site = self.trunk(records[:, :-1]), records[:, -1].long()
        predictions = hidden.new_zeros(len(records))
        for index in site.unique().tolist():
            predictions[site == index] = self.experts[index](hidden[site == index]).squeeze(1)
        return predictions


@healthy("an idle expert")
def site_with_no_records_yet():
    """Records go to the expert for their site, and one of the five sites has sent none so far."""

    def with_sites(part):
        features, targets = part.tensors
        site = torch.randint(4, targets.shape)
        return TensorDataset(torch.column_stack([features, site]), targets + 0.3 * site)

    train, validation = datasets.loaders([with_sites(part) for part in datasets.friedman()], 64)
    model = SiteExperts(sites=5)
    optimizer = optim.AdamW(model.parameters(), lr=4e-3)
    return fit(model, train, validation, nn.MSELoss(), optimizer, epochs=8)
