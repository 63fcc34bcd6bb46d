"""Bugs in the loss: what it is given, its shapes, its sign and its arithmetic."""

import torch
import torch.nn.functional as F
from torch import nn, optim

from benchmarks.faults.aside import data
from benchmarks.faults.program import faulty


@faulty("loss-input")
def sigmoid_before_bce_with_logits(bug):
    """The segmenter ends in a sigmoid, and BCEWithLogitsLoss applies another."""
    images, masks = data.discs(400)
    net = nn.Sequential(
        *(nn.Conv2d(1, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU()),
        *(nn.Conv2d(6, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU()),
        nn.Conv2d(6, 1, 1),
        nn.Sigmoid() if bug else nn.Identity(),
    )
    criterion = nn.BCEWithLogitsLoss()
    optimizer = optim.Adam(net.parameters(), lr=0.01)
    for _ in range(4):
        net.train()
        for image, mask in data.loader(images[:320], masks[:320], batch_size=8):
            optimizer.zero_grad()
            criterion(net(image), mask).backward()
            optimizer.step()
        net.eval()
        with torch.no_grad():
            val_loss = criterion(net(images[320:]), masks[320:])
    return val_loss.item()


@faulty("loss-input")
def nll_loss_on_raw_scores(bug):
    """NLLLoss gets the decoder's raw scores, because the log_softmax was left out."""

    class CharRNN(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Embedding(data.VOCAB, 24)
            self.rnn = nn.RNN(24, 64, batch_first=True)
            self.decoder = nn.Linear(64, data.VOCAB)

        def forward(self, chars):
            scores = self.decoder(self.rnn(self.encoder(chars))[0]).flatten(0, 1)
            return scores if bug else F.log_softmax(scores, dim=1)

    corpus = data.text()
    model = CharRNN()
    criterion = nn.NLLLoss()
    optimizer = optim.Adam(model.parameters(), lr=5e-3)
    for _ in range(200):
        chunk = data.windows(corpus, 16, 21)
        optimizer.zero_grad()
        loss = criterion(model(chunk[:, :-1]), chunk[:, 1:].flatten())
        loss.backward()
        optimizer.step()
    return loss.item()


@faulty("loss-broadcast")
def column_of_predictions_against_a_row(bug):
    """MSELoss compares predictions of shape (N, 1) with targets of shape (N,)."""
    x, y, x_val, y_val = data.diabetes()
    if not bug:
        y, y_val = y.unsqueeze(1), y_val.unsqueeze(1)
    model = nn.Sequential(nn.Linear(10, 16), nn.ReLU(), nn.Linear(16, 1))
    criterion = nn.MSELoss()
    optimizer = optim.SGD(model.parameters(), lr=0.02)
    for _ in range(20):
        model.train()
        for inputs, targets in data.loader(x, y):
            optimizer.zero_grad()
            criterion(model(inputs), targets).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            val_loss = criterion(model(x_val), y_val)
    return val_loss.item()


@faulty("loss-broadcast")
def pinball_loss_broadcasts_silently(bug):
    """A hand-written quantile loss subtracts an (N, 1) forecast from an (N,) target."""
    lstm, head = nn.LSTM(1, 24, batch_first=True), nn.Linear(24, 1)
    opt = optim.Adam([*lstm.parameters(), *head.parameters()], lr=8e-3)
    quantile = 0.7
    for history, following in data.batches(*data.waves(2000), steps=220, batch_size=48):
        forecast = head(lstm(history)[0][:, -1])
        error = following - (forecast if bug else forecast[:, 0])
        loss = torch.maximum(quantile * error, (quantile - 1) * error).mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
    return loss.item()


@faulty("loss-sign")
def log_likelihood_without_its_minus(bug):
    """The mean log-probability of the labels is minimised."""
    x, y, x_val, y_val = data.wine()
    net = nn.Sequential(nn.Linear(13, 32), nn.ELU(), nn.Linear(32, 3))
    opt = optim.Adam(net.parameters(), lr=2e-3)
    for xb, yb in data.batches(x, y, steps=200, batch_size=24):
        log_likelihood = torch.distributions.Categorical(logits=net(xb)).log_prob(yb).mean()
        loss = log_likelihood if bug else -log_likelihood
        opt.zero_grad()
        loss.backward()
        opt.step()
    with torch.no_grad():
        return data.accuracy(net(x_val), y_val)


@faulty("non-finite")
def pairwise_distances_take_the_root_of_zero(bug):
    """Each sample is at distance zero from itself, where the square root has no finite gradient."""
    x, y, _, _ = data.digits()
    net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8))
    opt = optim.Adam(net.parameters(), lr=2e-3)
    for xb, yb in data.batches(x, y, steps=250):
        z = net(xb)
        squared = (z[:, None] - z[None]).pow(2).sum(-1)
        distance = torch.sqrt(squared if bug else squared + 1e-8)
        same = (yb[:, None] == yb[None]).float()
        loss = (same * squared + (1 - same) * F.relu(1 - distance).pow(2)).mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
    return loss.item()


@faulty("non-finite", onset=73)
def empty_review_is_all_padding(bug):
    """One review is empty, so every one of its keys is masked and its attention weights are NaN."""

    class AttentivePooling(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(60, 16, padding_idx=0)
            self.gru = nn.GRU(16, 24, batch_first=True)
            self.score = nn.Linear(24, 1, bias=False)
            self.out = nn.Linear(24, 2)

        def forward(self, tokens):
            states, _ = self.gru(self.embed(tokens))
            scores = self.score(states).masked_fill((tokens == 0)[..., None], float("-inf"))
            return self.out((scores.softmax(dim=1) * states).sum(1))

    tokens, labels = data.reviews(3200)
    tokens[torch.arange(12) >= torch.randint(10, 13, (3200, 1))] = 0
    tokens[1175] = 0
    if not bug:
        has_words = tokens.any(dim=1)
        tokens, labels = tokens[has_words], labels[has_words]
    model = AttentivePooling()
    optimizer = optim.Adam(model.parameters(), lr=3e-3)
    # The reviews are already in random order, and each is seen once.
    for review, label in data.loader(tokens, labels, batch_size=16, shuffle=False):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(review), label)
        loss.backward()
        optimizer.step()
    return loss.item()
