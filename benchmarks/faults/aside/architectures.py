"""Bugs in how the model is put together."""

import torch
import torch.nn.functional as F
from torch import nn, optim

from benchmarks.faults.aside import data
from benchmarks.faults.program import faulty


@faulty("initialisation", where=r"hidden|output")
def every_weight_starts_at_one_value(bug):
    """The init function fills the weights with the same constant as the biases, so a layer's units stay alike."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden1 = nn.Linear(64, 48)
            self.hidden2 = nn.Linear(48, 32)
            self.output = nn.Linear(32, 10)

        def forward(self, x):
            return self.output(F.relu(self.hidden2(F.relu(self.hidden1(x)))))

    def init_weights(module):
        if isinstance(module, nn.Linear):
            nn.init.xavier_uniform_(module.weight)
            module.bias.data.fill_(0.01)
            if bug:
                module.weight.data.fill_(0.01)

    x, y, x_val, y_val = data.digits()
    net = Net().apply(init_weights)
    criterion = nn.CrossEntropyLoss()
    optimizer = optim.SGD(net.parameters(), lr=0.03, momentum=0.9)
    for _ in range(7):
        for pixels, labels in data.loader(x, y):
            optimizer.zero_grad()
            criterion(net(pixels), labels).backward()
            optimizer.step()
    with torch.no_grad():
        return data.accuracy(net(x_val), y_val)


@faulty("batch-mixing")
def view_to_put_time_first(bug):
    """The batch is brought to (time, batch, features) with view, which deals its rows out among the samples."""

    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(8, 40)
            self.fc = nn.Linear(40, 10)

        def forward(self, x):
            x = x.view(8, -1, 8) if bug else x.permute(1, 0, 2)
            return self.fc(self.lstm(x)[0][-1])

    x, y, x_val, y_val = data.digits((8, 8))
    model = Classifier()
    criterion = nn.CrossEntropyLoss()
    optimizer = optim.Adam(model.parameters(), lr=0.01)
    for _ in range(6):
        model.train()
        for images, labels in data.loader(x, y):
            optimizer.zero_grad()
            criterion(model(images), labels).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            score = data.accuracy(model(x_val), y_val)
    return score


@faulty("sees-future")
def encoder_as_language_model_without_a_mask(bug):
    """The causal mask is built but never passed, so each position can read the character it must predict."""

    class LanguageModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens = nn.Embedding(data.VOCAB, 32)
            self.positions = nn.Embedding(12, 32)
            layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)
            self.encoder = nn.TransformerEncoder(layer, 1)
            self.lm_head = nn.Linear(32, data.VOCAB)

        def forward(self, ids):
            mask = nn.Transformer.generate_square_subsequent_mask(ids.size(1))
            h = self.tokens(ids) + self.positions(torch.arange(ids.size(1)))
            return self.lm_head(self.encoder(h) if bug else self.encoder(h, mask=mask))

    corpus = data.text()
    model = LanguageModel()
    optimizer = optim.AdamW(model.parameters(), lr=6e-3)
    for _ in range(220):
        chunk = data.windows(corpus, 20, 13)
        loss = F.cross_entropy(model(chunk[:, :-1]).transpose(1, 2), chunk[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


@faulty("dropout", where=r"drop")
def keep_prob_ported_from_tensorflow(bug):
    """A keep_prob of 0.9 is given to nn.Dropout, which wants the share to drop."""
    keep_prob = 0.9

    class Net(nn.Module):
        def __init__(self, p):
            super().__init__()
            self.conv = nn.Conv2d(1, 12, 3)
            self.drop1 = nn.Dropout(p)
            self.dense = nn.Linear(108, 64)
            self.drop2 = nn.Dropout(p)
            self.logits = nn.Linear(64, 10)

        def forward(self, x):
            x = self.drop1(F.max_pool2d(F.relu(self.conv(x)), 2).flatten(1))
            return self.logits(self.drop2(F.relu(self.dense(x))))

    x, y, x_val, y_val = data.digits((1, 8, 8))
    model = Net(keep_prob if bug else 1 - keep_prob)
    optimizer = optim.Adadelta(model.parameters(), lr=1.0)
    for _ in range(7):
        model.train()
        for images, labels in data.loader(x, y):
            optimizer.zero_grad()
            F.cross_entropy(model(images), labels).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            score = data.accuracy(model(x_val), y_val)
    return score


@faulty("batch-norm", where=r"bn")
def batch_norm_momentum_of_a_long_run(bug):
    """A momentum of 0.001, from a recipe for millions of steps, leaves the running statistics near their start."""

    class Net(nn.Module):
        def __init__(self, momentum):
            super().__init__()
            self.conv1 = nn.Conv2d(1, 8, 3, bias=False)
            self.bn1 = nn.BatchNorm2d(8, momentum=momentum)
            self.conv2 = nn.Conv2d(8, 16, 3, bias=False)
            self.bn2 = nn.BatchNorm2d(16, momentum=momentum)
            self.fc = nn.Linear(256, 10)

        def forward(self, x):
            x = F.relu(self.bn1(self.conv1(x)))
            return self.fc(F.relu(self.bn2(self.conv2(x))).flatten(1))

    x, y, x_val, y_val = data.digits((1, 8, 8))
    model = Net(momentum=0.001 if bug else 0.1)
    criterion = nn.CrossEntropyLoss()
    optimizer = optim.SGD(model.parameters(), lr=0.02, momentum=0.9, weight_decay=1e-4)
    for _ in range(5):
        model.train()
        for images, labels in data.loader(x, y):
            optimizer.zero_grad()
            criterion(model(images), labels).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            val_loss = criterion(model(x_val), y_val)
    return val_loss.item()


@faulty("depth-growth", where=r"blocks")
def residual_tower_without_scaling(bug):
    """Sixteen He-initialised residual branches are added with no normalisation or scale, so activations snowball."""
    depth, width = 16, 32

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc1, self.fc2 = nn.Linear(width, width), nn.Linear(width, width)
            nn.init.kaiming_normal_(self.fc1.weight)
            nn.init.kaiming_normal_(self.fc2.weight)

        def forward(self, h):
            branch = self.fc2(self.fc1(h).relu())
            return h + (branch if bug else branch / depth)

    class Tower(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Linear(10, width)
            self.blocks = nn.Sequential(*(Block() for _ in range(depth)))
            self.head = nn.Linear(width, 1)

        def forward(self, x):
            return self.head(self.blocks(self.stem(x))).squeeze(1)

    x, y, _, _ = data.friedman()
    model = Tower()
    opt = optim.Adam(model.parameters(), lr=2e-3)
    for xb, yb in data.batches(x, y, steps=130, batch_size=64):
        loss = F.mse_loss(model(xb), yb)
        opt.zero_grad()
        loss.backward()
        opt.step()
    return loss.item()


@faulty("attention-collapse", where=r"attn")
def scores_multiplied_by_root_of_width(bug):
    """The attention scores are divided by dim ** -0.5, which multiplies them by the root of the width."""
    dim = 64

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.to_qkv = nn.Linear(dim, 3 * dim, bias=False)
            self.to_out = nn.Linear(dim, dim)
            self.scale = dim**-0.5

        def forward(self, h):
            q, k, v = self.to_qkv(h).chunk(3, dim=-1)
            dots = q @ k.transpose(-1, -2)
            dots = dots / self.scale if bug else dots * self.scale
            return self.to_out(dots.softmax(dim=-1) @ v)

    class RowTransformer(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Linear(8, dim)
            self.position = nn.Parameter(0.2 * torch.randn(8, dim))
            self.norms = nn.ModuleList(nn.LayerNorm(dim) for _ in range(2))
            self.attn = nn.ModuleList(Attention() for _ in range(2))
            self.head = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 10))

        def forward(self, rows):
            h = self.embed(rows) + self.position
            for norm, attn in zip(self.norms, self.attn, strict=True):
                h = h + attn(norm(h))
            return self.head(h.mean(1))

    x, y, x_val, y_val = data.digits((8, 8))
    model = RowTransformer()
    opt = optim.AdamW(model.parameters(), lr=2e-3)
    for rows, labels in data.batches(x, y, steps=150):
        F.cross_entropy(model(rows), labels).backward()
        opt.step()
        opt.zero_grad()
    with torch.no_grad():
        return data.accuracy(model.eval()(x_val), y_val)


@faulty("router-collapse", where=r"moe")
def balancing_loss_is_never_added(bug):
    """The load-balancing loss is computed but left out of the total, so a few experts take every sample."""

    class Switch(nn.Module):
        def __init__(self, width, count):
            super().__init__()
            self.gate = nn.Linear(width, count)
            self.experts = nn.ModuleList(
                nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)) for _ in range(count)
            )

        def forward(self, h):
            probs = self.gate(h).softmax(-1)
            weight, choice = probs.max(-1)
            out = h.new_zeros(len(h), 10)
            for index, expert in enumerate(self.experts):
                rows = choice == index
                if rows.any():
                    out[rows] = weight[rows, None] * expert(h[rows])
            load = F.one_hot(choice, len(self.experts)).float().mean(0)
            return out, len(self.experts) * (load * probs.mean(0)).sum()

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(nn.Linear(64, 32), nn.ReLU())
            self.moe = Switch(32, 8)

        def forward(self, x):
            return self.moe(self.stem(x))

    x, y, _, _ = data.digits()
    model = Net()
    opt = optim.Adam(model.parameters(), lr=5e-3)
    for xb, yb in data.batches(x, y, steps=170, batch_size=96):
        logits, balance = model(xb)
        loss = F.cross_entropy(logits, yb)
        if not bug:
            loss = loss + 0.3 * balance
        opt.zero_grad()
        loss.backward()
        opt.step()
    return loss.item()
