"""The networks that several programs share."""

import torch
from torch import nn

from benchmarks.faults.first.datasets import PAD, VOCABULARY


class MLP(nn.Module):
    def __init__(self, inputs, outputs, width=64, activation=nn.ReLU):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(inputs, width), activation(), nn.Linear(width, width), activation())
        self.head = nn.Linear(width, outputs)

    def forward(self, features):
        return self.head(self.body(features))


class ConvNet(nn.Module):
    """A classifier of 8 by 8 images."""

    def __init__(self, classes=10, dropout=0.1, momentum=0.1):
        super().__init__()
        self.backbone = nn.Sequential(
            nn.Conv2d(1, 8, 3, padding=1, bias=False),
            nn.BatchNorm2d(8, momentum=momentum),
            nn.ReLU(),
            nn.Conv2d(8, 16, 3, stride=2, padding=1, bias=False),
            nn.BatchNorm2d(16, momentum=momentum),
            nn.ReLU(),
            nn.Flatten(),
        )
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(256, classes)

    def forward(self, images):
        return self.head(self.dropout(self.backbone(images)))


class UNet(nn.Module):
    def __init__(self, classes=2):
        super().__init__()
        self.stem = nn.Conv2d(1, 6, 3, padding=1)
        self.down = nn.Conv2d(6, 12, 3, stride=2, padding=1)
        self.up = nn.ConvTranspose2d(12, 6, 2, stride=2)
        self.head = nn.Conv2d(12, classes, 1)

    def forward(self, images):
        fine = self.stem(images).relu()
        coarse = self.up(self.down(fine).relu()).relu()
        return self.head(torch.cat([fine, coarse], dim=1))


class SequenceReader(nn.Module):
    """A recurrent network that answers once it has read the whole sequence."""

    def __init__(self, inputs, outputs, width=32, cell=nn.LSTM):
        super().__init__()
        self.rnn = cell(inputs, width, batch_first=True)
        self.head = nn.Linear(width, outputs)

    def forward(self, sequences):
        states, _ = self.rnn(sequences)
        return self.head(states[:, -1])


class CharLSTM(nn.Module):
    def __init__(self, width=48):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 24)
        self.lstm = nn.LSTM(24, width, batch_first=True)
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, tokens):
        states, _ = self.lstm(self.embedding(tokens))
        return self.head(states)


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.scale = (width // heads) ** -0.5
        self.qkv = nn.Linear(width, 3 * width)
        self.softmax = nn.Softmax(dim=-1)
        self.out = nn.Linear(width, width)

    def forward(self, states, hidden=None):
        queries, keys, values = self.qkv(states).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = queries @ keys.mT * self.scale
        if hidden is not None:
            scores = scores.masked_fill(hidden, -torch.inf)
        return self.out((self.softmax(scores) @ values).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attention = Attention(width, heads)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, states, hidden=None):
        states = states + self.attention(self.norm1(states), hidden)
        return states + self.mlp(self.norm2(states))


class CharTransformer(nn.Module):
    def __init__(self, width=32, heads=2, depth=2, length=24):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.position = nn.Embedding(length, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCABULARY)
        self.register_buffer("future", torch.ones(length, length, dtype=torch.bool).triu(1))

    def forward(self, tokens):
        states = self.embedding(tokens) + self.position(torch.arange(tokens.shape[1]))
        for block in self.blocks:
            states = block(states, self.future)
        return self.head(self.norm(states))


class WordClassifier(nn.Module):
    """A transformer that averages over the letters of a padded word."""

    def __init__(self, width=32, length=12):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width, padding_idx=PAD)
        self.position = nn.Embedding(length, width)
        self.block = Block(width, heads=4)
        self.head = nn.Linear(width, 2)

    def forward(self, tokens):
        real = tokens != PAD
        states = self.embedding(tokens) + self.position(torch.arange(tokens.shape[1]))
        states = self.block(states, ~real[:, None, None, :])
        return self.head((states * real[..., None]).sum(1) / real.sum(1, keepdim=True).clamp(min=1))


class Mixture(nn.Module):
    """Experts of which each token visits one. The forward pass leaves a load-balancing loss in `imbalance`."""

    def __init__(self, width, experts):
        super().__init__()
        self.router = nn.Linear(width, experts)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)) for _ in range(experts)
        )

    def forward(self, tokens):
        gates = self.router(tokens).softmax(-1)
        weight, chosen = gates.topk(1)
        load = chosen.flatten().bincount(minlength=len(self.experts)) / len(tokens)
        self.imbalance = len(self.experts) * (load * gates.mean(0)).sum()
        mixed = torch.zeros_like(tokens)
        for index, expert in enumerate(self.experts):
            rows = chosen[:, 0] == index
            if rows.any():
                mixed[rows] = weight[rows] * expert(tokens[rows])
        return mixed


class LoRALinear(nn.Module):
    def __init__(self, base, rank=4, alpha=8):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.lora_a = nn.Linear(base.in_features, rank, bias=False)
        self.lora_b = nn.Linear(rank, base.out_features, bias=False)
        self.scale = alpha / rank
        nn.init.zeros_(self.lora_b.weight)

    def forward(self, features):
        return self.base(features) + self.scale * self.lora_b(self.lora_a(features))
