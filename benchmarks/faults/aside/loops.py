"""Bugs in the training loop: what is cleared, stepped, connected and switched."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn, optim
from transformers import DistilBertConfig, DistilBertForSequenceClassification

from benchmarks.faults.aside import data
from benchmarks.faults.program import faulty


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(1, 8, 3, padding=1)
        self.conv2 = nn.Conv2d(8, 16, 3, padding=1)
        self.fc1 = nn.Linear(64, 48)
        self.fc2 = nn.Linear(48, 10)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.conv1(x)), 2)
        x = F.max_pool2d(F.relu(self.conv2(x)), 2)
        return self.fc2(F.relu(self.fc1(x.flatten(1))))


@faulty("gradients-not-cleared", onset=1)
def convnet_without_zero_grad(bug):
    """The loop never calls zero_grad."""
    x, y, x_val, y_val = data.digits((1, 8, 8))
    net = ConvNet()
    criterion = nn.CrossEntropyLoss()
    optimizer = optim.SGD(net.parameters(), lr=0.05, momentum=0.9)
    for _ in range(7):
        for images, labels in data.loader(x, y):
            if not bug:
                optimizer.zero_grad()
            loss = criterion(net(images), labels)
            loss.backward()
            optimizer.step()
    net.eval()
    with torch.no_grad():
        return data.accuracy(net(x_val), y_val)


@faulty("gradients-not-cleared", where=r"decoder", onset=1)
def second_optimizer_never_cleared(bug):
    """The encoder's optimizer is cleared twice, and the decoder's not at all."""

    class Reverser(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.ModuleDict({"embed": nn.Embedding(10, 16), "gru": nn.GRU(16, 48)})
            self.decoder = nn.ModuleDict(
                {"embed": nn.Embedding(11, 16), "gru": nn.GRU(16, 48), "out": nn.Linear(48, 10)}
            )

        def forward(self, source, previous):
            _, hidden = self.encoder.gru(self.encoder.embed(source))
            states, _ = self.decoder.gru(self.decoder.embed(previous), hidden)
            return self.decoder.out(states)

    model = Reverser()
    encoder_optimizer = optim.Adam(model.encoder.parameters(), lr=5e-3)
    decoder_optimizer = optim.Adam(model.decoder.parameters(), lr=5e-3)
    start = torch.full((1, 32), 10)
    for _ in range(200):
        source = torch.randint(10, (5, 32))
        target = source.flip(0)
        encoder_optimizer.zero_grad()
        (encoder_optimizer if bug else decoder_optimizer).zero_grad()
        logits = model(source, torch.cat([start, target[:-1]]))
        loss = F.cross_entropy(logits.flatten(0, 1), target.flatten())
        loss.backward()
        encoder_optimizer.step()
        decoder_optimizer.step()
    return loss.item()


@faulty("no-update")
def cleared_just_before_the_step(bug):
    """zero_grad sits between backward and step, so the step finds no gradients."""
    x, y, x_val, y_val = data.cancer()
    model = nn.Sequential(nn.Linear(30, 24), nn.ReLU(), nn.Linear(24, 12), nn.ReLU(), nn.Linear(12, 1))
    loss_fn = nn.BCEWithLogitsLoss()
    optimizer = optim.Adam(model.parameters(), lr=2e-3)
    for _ in range(12):
        model.train()
        for features, target in data.loader(x, y[:, None]):
            loss = loss_fn(model(features), target)
            loss.backward()
            if bug:
                optimizer.zero_grad()
                optimizer.step()
            else:
                optimizer.step()
                optimizer.zero_grad()
        model.eval()
        with torch.no_grad():
            val_loss = loss_fn(model(x_val), y_val[:, None])
    return val_loss.item()


@faulty("not-in-optimizer", where=r"^classifier")
def classifier_swapped_for_two_labels(bug):
    """The classifier is replaced, to fit the number of labels, after the optimizer was built."""
    config = DistilBertConfig(vocab_size=60, dim=32, n_layers=1, n_heads=2, hidden_dim=64, num_labels=5)
    model = DistilBertForSequenceClassification(config)
    optimizer = optim.AdamW(model.parameters(), lr=1e-3)
    model.classifier = nn.Linear(config.dim, 2)
    if not bug:
        optimizer = optim.AdamW(model.parameters(), lr=1e-3)
    model.train()
    for input_ids, labels in data.loader(*data.reviews(2400), batch_size=16):
        loss = F.cross_entropy(model(input_ids=input_ids).logits, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


@faulty("not-in-optimizer", where=r"project")
def layer_built_in_the_first_forward(bug):
    """A layer is sized and created in the first forward pass, which comes after the optimizer was built."""

    class Forecaster(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Sequential(nn.Conv1d(1, 8, 3), nn.ReLU(), nn.Conv1d(8, 8, 3), nn.ReLU(), nn.Flatten())
            self.project = None
            self.out = nn.Linear(16, 1)

        def forward(self, series):
            features = self.conv(series.transpose(1, 2))
            if self.project is None:
                self.project = nn.Linear(features.size(1), 16)
            return self.out(torch.tanh(self.project(features))).squeeze(1)

    x, y = data.waves(1500)
    model = Forecaster()
    if not bug:
        with torch.no_grad():
            model(x[:2])
    opt = optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for series, following in data.batches(x, y, steps=250):
        opt.zero_grad()
        loss = F.mse_loss(model(series), following)
        loss.backward()
        opt.step()
    return loss.item()


@faulty("cut-off", where=r"embedding|lstm")
def hidden_state_detached_before_use(bug):
    """The LSTM's last state is detached, as in truncated backpropagation, before the classifier reads it."""

    class Sentiment(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(60, 16)
            self.lstm = nn.LSTM(16, 32, batch_first=True)
            self.fc = nn.Linear(32, 1)

        def forward(self, tokens):
            _, state = self.lstm(self.embedding(tokens))
            if bug:
                state = tuple(part.detach() for part in state)
            return self.fc(state[0][-1]).squeeze(1)

    tokens, labels = data.reviews(2000)
    model = Sentiment()
    criterion = nn.BCEWithLogitsLoss()
    optimizer = optim.Adam(model.parameters(), lr=5e-3)
    for _ in range(4):
        model.train()
        for review, label in data.loader(tokens[:1600], labels[:1600]):
            model.zero_grad()
            criterion(model(review), label.float()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 5)
            optimizer.step()
        model.eval()
        with torch.no_grad():
            val_loss = criterion(model(tokens[1600:]), labels[1600:].float())
    return val_loss.item()


@faulty("cut-off", where=r"down")
def upsampled_through_numpy(bug):
    """The coarse features are upsampled with NumPy, so only the skip path gets gradients."""

    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Conv2d(1, 4, 1)
            self.down = nn.Sequential(nn.Conv2d(4, 8, 4, 2, 1), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1), nn.ReLU())
            self.merge = nn.Conv2d(12, 1, 1)

        def forward(self, image):
            fine = self.stem(image)
            coarse = self.down(fine)
            if bug:
                coarse = torch.from_numpy(coarse.detach().numpy().repeat(2, axis=2).repeat(2, axis=3))
            else:
                coarse = F.interpolate(coarse, scale_factor=2)
            return self.merge(torch.cat([fine, coarse], dim=1))

    net = UNet()
    opt = optim.RMSprop(net.parameters(), lr=3e-3)
    for images, masks in data.batches(*data.discs(600), steps=200, batch_size=12):
        loss = F.binary_cross_entropy_with_logits(net(images), masks)
        opt.zero_grad()
        loss.backward()
        opt.step()
    return loss.item()


@faulty("wrong-mode", onset=45)
def stays_in_eval_after_the_first_epoch(bug):
    """model.train() is called once above the epoch loop, so the first validation leaves eval mode on for good."""
    x, y, x_val, y_val = data.digits((1, 8, 8))
    model = nn.Sequential(
        nn.Conv2d(1, 12, 3), nn.BatchNorm2d(12), nn.ReLU(), nn.Flatten(), nn.Dropout(0.4), nn.Linear(432, 10)
    )
    criterion = nn.CrossEntropyLoss()
    optimizer = optim.Adam(model.parameters(), lr=2e-3)

    @torch.no_grad()
    def validate():
        model.eval()
        losses = [criterion(model(images), labels) for images, labels in data.loader(x_val, y_val, shuffle=False)]
        return torch.stack(losses).mean().item()

    model.train()
    for _ in range(6):
        if not bug:
            model.train()
        for images, labels in data.loader(x, y):
            optimizer.zero_grad()
            criterion(model(images), labels).backward()
            optimizer.step()
        val_loss = validate()
    return val_loss


@faulty("wrong-mode", onset=50)
def validates_with_dropout_on(bug):
    """Validation runs under no_grad but without model.eval()."""
    x, y, x_val, y_val = data.friedman()
    model = nn.Sequential(
        *(nn.Linear(10, 64), nn.GELU(), nn.Dropout(0.3)),
        *(nn.Linear(64, 64), nn.GELU(), nn.Dropout(0.3)),
        nn.Linear(64, 1),
    )
    optimizer = optim.AdamW(model.parameters(), lr=4e-3)
    for _ in range(8):
        model.train()
        for xb, yb in data.loader(x, y):
            F.smooth_l1_loss(model(xb).squeeze(-1), yb).backward()
            optimizer.step()
            optimizer.zero_grad()
        if not bug:
            model.eval()
        with torch.no_grad():
            val_loss = F.smooth_l1_loss(model(x_val).squeeze(-1), y_val)
    return val_loss.item()


@faulty("replicas-differ", ranks=2)
def forward_goes_around_the_ddp_wrapper(bug):
    """The loop calls model.module, so DistributedDataParallel never averages the gradients."""
    x, y, _, _ = data.digits((1, 8, 8))
    model = nn.parallel.DistributedDataParallel(ConvNet())
    sampler = torch.utils.data.DistributedSampler(range(len(x)), dist.get_world_size(), dist.get_rank())
    train_loader = data.loader(x, y, batch_size=24, shuffle=False, sampler=sampler)
    optimizer = optim.Adam(model.parameters(), lr=4e-3)
    for epoch in range(5):
        sampler.set_epoch(epoch)
        for images, labels in train_loader:
            optimizer.zero_grad()
            logits = model.module(images) if bug else model(images)
            loss = F.cross_entropy(logits, labels)
            loss.backward()
            optimizer.step()
    return loss.item()


@faulty("gradients-not-cleared", "loss-input")
def first_attempt_at_wine(bug):
    """zero_grad is called once an epoch, and the model ends in a softmax though the loss wants logits."""
    x, y, x_val, y_val = data.wine()
    model = nn.Sequential(nn.Linear(13, 20), nn.Tanh(), nn.Linear(20, 3))
    if bug:
        model.append(nn.Softmax(dim=1))
    criterion = nn.CrossEntropyLoss()
    optimizer = optim.SGD(model.parameters(), lr=0.05)
    for _ in range(8):
        optimizer.zero_grad()
        for features, labels in data.loader(x, y, batch_size=4):
            if not bug:
                optimizer.zero_grad()
            criterion(model(features), labels).backward()
            optimizer.step()
    with torch.no_grad():
        return criterion(model(x_val), y_val).item()
