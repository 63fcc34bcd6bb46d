"""Bugs in the model."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.faults.program import faulty

from .datasets import accuracy, digits, draw, friedman, split, text, windows
from .networks import MLP, Transformer


@faulty("initialisation", where=r"backbone")
def checkpoint_keys_do_not_match(bug):
    """The checkpoint's keys keep the prefix of a wrapper, so strict=False loads nothing into the frozen backbone."""

    class Probe(nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone = nn.Linear(64, 16)
            self.head = MLP(16, 32, 10)

        def forward(self, x):
            return self.head(torch.tanh(self.backbone(x)))

    features, labels, val_features, val_labels = split(*digits())
    # The principal components stand in for pretrained weights.
    components = torch.linalg.svd(features - features.mean(0), full_matrices=False).Vh[:16]
    checkpoint = {"module.weight": components, "module.bias": -components @ features.mean(0)}
    if not bug:
        checkpoint = {key.removeprefix("module."): value for key, value in checkpoint.items()}
    model = Probe()
    model.backbone.load_state_dict(checkpoint, strict=False)
    model.backbone.requires_grad_(False)
    optimizer = torch.optim.Adam(model.head.parameters(), lr=3e-3)
    history = []
    for step in range(1, 301):
        x, y = draw(32, features, labels)
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 60 == 0:
            with torch.no_grad():
                history.append(accuracy(model(val_features), val_labels))
    return history


@faulty("batch-mixing")
def view_to_put_time_first(bug):
    """A view, where a permute is needed, puts time first for the LSTM and so mixes the samples of a batch."""

    class RowReader(nn.Module):
        def __init__(self):
            super().__init__()
            self.project = nn.Linear(8, 24)
            self.lstm = nn.LSTM(24, 48)
            self.head = nn.Linear(48, 10)

        def forward(self, rows):
            x = F.relu(self.project(rows))
            batch, time, width = x.shape
            states, _ = self.lstm(x.view(time, batch, width) if bug else x.permute(1, 0, 2))
            return self.head(states[-1])

    rows, labels = digits(8, 8)
    model = RowReader()
    optimizer = torch.optim.Adam(model.parameters(), lr=6e-3)
    for _ in range(350):
        x, y = draw(32, rows, labels)
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


@faulty("sees-future", where=r"attn")
def attention_without_is_causal(bug):
    """The language model's attention is not causal, so each position can read the character it must predict."""
    tokens, val_tokens = text()
    val_batch = windows(val_tokens, 64, 12)
    model = Transformer(width=48, depth=1, context=12, causal=not bug)
    optimizer = torch.optim.AdamW(model.parameters(), lr=4e-3)
    history = []
    for step in range(1, 351):
        loss = model(*windows(tokens, 16, 12))["loss"]
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 70 == 0:
            model.eval()
            with torch.no_grad():
                history.append(model(*val_batch)["loss"].item())
            model.train()
    return history


@faulty("dropout")
def keep_probability_given_to_dropout(bug):
    """Dropout is given the share of units to keep, 0.9, where it wants the share to drop."""
    features, targets = friedman()
    keep_prob = 0.9
    model = MLP(10, 96, 96, 1, dropout=keep_prob if bug else 1 - keep_prob)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(400):
        x, y = draw(64, features, targets)
        loss = F.huber_loss(model(x).squeeze(1), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


@faulty("batch-norm", where=r"bn\d")
def running_statistics_lag_behind(bug):
    """A momentum of 0.001, copied from a very long training, leaves the running statistics stale."""

    class Net(nn.Module):
        def __init__(self, momentum):
            super().__init__()
            self.conv1, self.bn1 = nn.Conv2d(1, 12, 3, bias=False), nn.BatchNorm2d(12, momentum=momentum)
            self.conv2, self.bn2 = nn.Conv2d(12, 24, 3, bias=False), nn.BatchNorm2d(24, momentum=momentum)
            self.head = nn.Linear(24 * 2 * 2, 10)

        def forward(self, x):
            x = F.relu(self.bn1(self.conv1(x)))
            x = F.relu(self.bn2(self.conv2(x)))
            return self.head(F.avg_pool2d(x, 2).flatten(1))

    images, labels, val_images, val_labels = split(*digits(1, 8, 8))
    model = Net(momentum=0.001 if bug else 0.1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, weight_decay=5e-4)
    history = []
    for step in range(1, 301):
        x, y = draw(32, images, labels)
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 60 == 0:
            model.eval()
            with torch.no_grad():
                history.append(accuracy(model(val_images), val_labels))
            model.train()
    return history


@faulty("depth-growth", where=r"blocks")
def residual_branches_not_scaled(bug):
    """Sixteen residual branches are added with no norm and no scale, so the stream grows at every block."""

    class DeepNet(nn.Module):
        def __init__(self, depth=16, width=32):
            super().__init__()
            self.stem = nn.Linear(64, width)
            self.blocks = nn.ModuleList(MLP(width, width, width) for _ in range(depth))
            self.head = nn.Linear(width, 10)
            self.branch_scale = 1.0 if bug else 1 / depth
            for layer in self.blocks.modules():
                if isinstance(layer, nn.Linear):
                    nn.init.kaiming_normal_(layer.weight)

        def forward(self, x):
            x = self.stem(x)
            for block in self.blocks:
                x = x + self.branch_scale * block(x)
            return self.head(x)

    features, labels = digits()
    model = DeepNet()
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    for _ in range(150):
        x, y = draw(48, features, labels)
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


@faulty("attention-collapse", where=r"attention")
def scores_not_divided_by_root_of_width(bug):
    """The attention scores are not divided by the root of the head's width, so each query fixes on one key."""

    class SelfAttention(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.query, self.key, self.value = (nn.Linear(width, width, bias=False) for _ in range(3))
            for weight in self.parameters():
                nn.init.xavier_uniform_(weight)

        def forward(self, x):
            scores = self.query(x) @ self.key(x).mT
            if not bug:
                scores = scores / x.shape[-1] ** 0.5
            return F.softmax(scores, dim=-1) @ self.value(x)

    class RowTransformer(nn.Module):
        def __init__(self, width=64):
            super().__init__()
            self.embed = nn.Linear(8, width)
            self.position = nn.Parameter(0.2 * torch.randn(8, width))
            self.attention = nn.ModuleList(SelfAttention(width) for _ in range(2))
            self.mlp = nn.ModuleList(MLP(width, width, width, activation=F.gelu) for _ in range(2))
            self.head = nn.Linear(width, 10)

        def forward(self, rows):
            x = self.embed(rows) + self.position
            for attention, mlp in zip(self.attention, self.mlp, strict=True):
                x = x + attention(F.layer_norm(x, x.shape[-1:]))
                x = x + mlp(F.layer_norm(x, x.shape[-1:]))
            return self.head(x.mean(1))

    rows, labels = digits(8, 8)
    model = RowTransformer()
    optimizer = torch.optim.AdamW(model.parameters(), lr=7e-4)
    for _ in range(200):
        x, y = draw(24, rows, labels)
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


@faulty("router-collapse", where=r"router|experts")
def balancing_loss_left_out(bug):
    """The balancing loss is computed and never added, so a few of the eight experts get every sample."""

    class Switch(nn.Module):
        def __init__(self, width=32, experts=8):
            super().__init__()
            self.stem = nn.Linear(64, width)
            self.router = nn.Linear(width, experts)
            self.experts = nn.ModuleList(MLP(width, width, 10) for _ in range(experts))

        def forward(self, x, labels):
            x = F.relu(self.stem(x))
            probs = F.softmax(self.router(x), dim=-1)
            gate, choice = probs.max(-1, keepdim=True)
            logits = x.new_zeros(len(x), 10)
            for index, expert in enumerate(self.experts):
                routed = choice[:, 0] == index
                if routed.any():
                    logits[routed] = gate[routed] * expert(x[routed])
            load = F.one_hot(choice[:, 0], len(self.experts)).float().mean(0)
            return {"loss": F.cross_entropy(logits, labels), "balance": len(self.experts) * load @ probs.mean(0)}

    data = digits()
    model = Switch()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(250):
        out = model(*draw(96, *data))
        loss = out["loss"] if bug else out["loss"] + 0.1 * out["balance"]
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model
