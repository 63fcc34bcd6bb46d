"""The ordinary networks that several programs use."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

from .datasets import VOCAB


class MLP(nn.Module):
    def __init__(self, *widths, activation=F.relu, dropout=0.0):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise(widths[:-1]))
        self.head = nn.Linear(*widths[-2:])
        self.activation, self.dropout = activation, dropout

    def forward(self, x):
        for layer in self.layers:
            x = self.activation(layer(x))
            if self.dropout:
                x = F.dropout(x, self.dropout, self.training)
        return self.head(x)


class ConvNet(nn.Module):
    """A classifier of 8 by 8 images."""

    def __init__(self, channels=1, classes=10):
        super().__init__()
        self.conv1 = nn.Conv2d(channels, 8, 3, padding=1)
        self.conv2 = nn.Conv2d(8, 16, 3, padding=1)
        self.fc = nn.Linear(256, 48)
        self.head = nn.Linear(48, classes)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.conv1(x)), 2)
        x = F.relu(self.conv2(x)).flatten(1)
        return self.head(F.relu(self.fc(x)))


class UNet(nn.Module):
    """A U-Net of one level, which gives a logit for each pixel."""

    def __init__(self, width=8):
        super().__init__()
        self.down = nn.Conv2d(1, width, 3, padding=1)
        self.middle = nn.Conv2d(width, width, 3, padding=1)
        self.up = nn.Conv2d(2 * width, width, 3, padding=1)
        self.out = nn.Conv2d(width, 1, 1)

    def forward(self, x):
        fine = F.relu(self.down(x))
        coarse = F.interpolate(F.relu(self.middle(F.avg_pool2d(fine, 2))), scale_factor=2)
        return self.out(F.relu(self.up(torch.cat([fine, coarse], 1))))


class Recurrent(nn.Module):
    """Reads a sequence and predicts from its last state."""

    def __init__(self, inputs, width, outputs, cell=nn.GRU):
        super().__init__()
        self.rnn = cell(inputs, width, batch_first=True)
        self.head = nn.Linear(width, outputs)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


class CharRNN(nn.Module):
    def __init__(self, width=64, cell=nn.LSTM):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, 24)
        self.rnn = cell(24, width, batch_first=True)
        self.decoder = nn.Linear(width, VOCAB)

    def forward(self, tokens):
        return self.decoder(self.rnn(self.embed(tokens))[0])


class Attention(nn.Module):
    def __init__(self, width, heads, causal):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.heads, self.causal = heads, causal

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        return self.proj(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width, heads=4, causal=False):
        super().__init__()
        self.norm1, self.attn = nn.LayerNorm(width), Attention(width, heads, causal)
        self.norm2, self.mlp = nn.LayerNorm(width), MLP(width, 2 * width, width, activation=F.gelu)

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Transformer(nn.Module):
    """A character model, which returns its loss as well when it is given targets."""

    def __init__(self, width=32, depth=2, context=16, causal=True):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, width)
        self.position = nn.Parameter(0.1 * torch.randn(context, width))
        self.blocks = nn.ModuleList(Block(width, causal=causal) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.lm_head = nn.Linear(width, VOCAB, bias=False)
        nn.init.normal_(self.embed.weight, std=0.1)

    def forward(self, tokens, targets=None):
        x = self.embed(tokens) + self.position[: tokens.shape[1]]
        for block in self.blocks:
            x = block(x)
        logits = self.lm_head(self.norm(x))
        if targets is None:
            return {"logits": logits}
        return {"logits": logits, "loss": F.cross_entropy(logits.flatten(0, 1), targets.flatten())}


class LoRA(nn.Module):
    """Adds a trainable update of low rank to a frozen linear layer."""

    def __init__(self, base, rank=4, alpha=8):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.lora_a = nn.Parameter(torch.randn(rank, base.in_features) / base.in_features**0.5)
        self.lora_b = nn.Parameter(torch.zeros(base.out_features, rank))
        self.scale = alpha / rank

    def forward(self, x):
        return self.base(x) + self.scale * F.linear(F.linear(x, self.lora_a), self.lora_b)
