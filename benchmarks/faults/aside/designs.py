"""Healthy programs whose model or inputs look odd."""

import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

from benchmarks.faults.aside import data
from benchmarks.faults.program import healthy


@healthy("zero gammas")
def residual_blocks_start_as_identities():
    """The last batch norm of each block starts at zero, so its branch gets no gradient at first."""

    class BasicBlock(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.conv1, self.bn1 = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
            self.conv2, self.bn2 = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
            nn.init.zeros_(self.bn2.weight)

        def forward(self, x):
            return F.relu(x + self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))))

    x, y, x_val, y_val = data.digits((1, 8, 8))
    model = nn.Sequential(
        *(nn.Conv2d(1, 12, 3, 2, 1, bias=False), nn.BatchNorm2d(12), nn.ReLU()),
        *(BasicBlock(12), BasicBlock(12)),
        *(nn.Flatten(), nn.Linear(192, 10)),
    )
    criterion = nn.CrossEntropyLoss()
    optimizer = optim.SGD(model.parameters(), lr=0.03, momentum=0.9, weight_decay=5e-4, nesterov=True)
    for _ in range(4):
        model.train()
        for images, labels in data.loader(x, y):
            optimizer.zero_grad()
            criterion(model(images), labels).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            score = data.accuracy(model(x_val), y_val)
    return score


@healthy("sparse embeddings")
def matrix_factorisation():
    """Each step touches a few rows of two large tables, whose gradients are sparse."""

    class Recommender(nn.Module):
        def __init__(self):
            super().__init__()
            self.users, self.items = nn.Embedding(1000, 8, sparse=True), nn.Embedding(2000, 8, sparse=True)
            nn.init.normal_(self.users.weight, std=0.1)
            nn.init.normal_(self.items.weight, std=0.1)

        def forward(self, user, item):
            return (self.users(user) * self.items(item)).sum(1)

    # Popularity has a long tail, so most rows are seldom seen and some never.
    users = torch.multinomial(1 / torch.arange(3.0, 1003), 20_000, replacement=True)
    items = torch.multinomial(1 / torch.arange(3.0, 2003), 20_000, replacement=True)
    ratings = (torch.randn(1000, 2)[users] * torch.randn(2000, 2)[items]).sum(1) + 0.1 * torch.randn(20_000)
    model = Recommender()
    opt = optim.SparseAdam(model.parameters(), lr=0.03)
    for user, item, rating in data.batches(users, items, ratings, steps=400, batch_size=128):
        loss = F.mse_loss(model(user, item), rating)
        opt.zero_grad()
        loss.backward()
        opt.step()
    return loss.item()


@healthy("bytes normalised inside the model")
def takes_pixels_as_they_are_stored():
    """The model is given values up to 255, and standardises them itself."""

    class PatchNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("pixel_mean", torch.tensor([123.7, 116.3, 103.5]).view(3, 1, 1))
            self.register_buffer("pixel_std", torch.tensor([58.4, 57.1, 57.4]).view(3, 1, 1))
            self.features = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 12, 3), nn.ReLU())
            self.classifier = nn.Linear(12, 1)

        def forward(self, pixels):
            x = (pixels.float() - self.pixel_mean) / self.pixel_std
            return self.classifier(self.features(x).mean((2, 3))).squeeze(1)

    patches, labels = data.photo_patches(1200)
    model = PatchNet()
    criterion = nn.BCEWithLogitsLoss()
    optimizer = optim.Adam(model.parameters(), lr=4e-3)
    for _ in range(7):
        model.train()
        for pixels, target in data.loader(patches[:960], labels[:960].float()):
            optimizer.zero_grad()
            criterion(model(pixels), target).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            val_loss = criterion(model(patches[960:]), labels[960:].float())
    return val_loss.item()


@healthy("an idle expert")
def more_experts_than_a_batch_needs():
    """Small batches go to eight balanced experts, so at most steps one of them has no sample and no gradient."""

    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Sequential(nn.Linear(64, 24), nn.LayerNorm(24))
            self.router = nn.Linear(24, 8, bias=False)
            self.experts = nn.ModuleList(nn.Sequential(nn.Linear(24, 24), nn.GELU()) for _ in range(8))
            self.head = nn.Linear(24, 10)

        def forward(self, x):
            h = self.embed(x)
            probs = self.router(h).softmax(-1)
            weights, chosen = probs.topk(2)
            out = h
            for index in chosen.unique().tolist():
                rows, slots = torch.where(chosen == index)
                out = out.index_add(0, rows, weights[rows, slots, None] * self.experts[index](h[rows]))
            load = chosen.flatten().bincount(minlength=8) / chosen.numel()
            return self.head(out), 8 * (load * probs.mean(0)).sum()

    x, y, x_val, y_val = data.digits()
    model = Mixture()
    opt = optim.AdamW(model.parameters(), lr=3e-3)
    for xb, yb in data.batches(x, y, steps=220, batch_size=8):
        logits, balance = model(xb)
        opt.zero_grad()
        (F.cross_entropy(logits, yb) + 0.1 * balance).backward()
        opt.step()
    with torch.no_grad():
        return data.accuracy(model.eval()(x_val)[0], y_val)


@healthy("padding")
def spelling_words_of_many_lengths():
    """Words are padded to one length, so most targets are ignored and the padding's embedding never moves."""

    class Speller(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(data.VOCAB, 16, padding_idx=0)
            self.lstm = nn.LSTM(16, 48, batch_first=True)
            self.fc = nn.Linear(48, data.VOCAB)

        def forward(self, chars, lengths):
            packed = pack_padded_sequence(self.embedding(chars), lengths, batch_first=True, enforce_sorted=False)
            states, _ = pad_packed_sequence(self.lstm(packed)[0], batch_first=True, total_length=chars.size(1))
            return self.fc(states)

    space = torch.tensor([1])
    words = data.words(3840)
    inputs = pad_sequence([torch.cat([space, word]) for word in words], batch_first=True)
    targets = pad_sequence([torch.cat([word, space]) for word in words], batch_first=True)
    model = Speller()
    criterion = nn.CrossEntropyLoss(ignore_index=0)
    optimizer = optim.Adam(model.parameters(), lr=0.01)
    for chars, following in data.loader(inputs, targets):
        optimizer.zero_grad()
        loss = criterion(model(chars, (chars != 0).sum(1)).transpose(1, 2), following)
        loss.backward()
        optimizer.step()
    return loss.item()
