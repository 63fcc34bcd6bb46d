"""Bugs in the training loop."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from benchmarks.faults.program import faulty

from .datasets import accuracy, cancer, digits, discs, draw, friedman, split, text, waves, windows
from .networks import MLP, CharRNN, ConvNet, Recurrent, UNet


@faulty("gradients-not-cleared")
def char_lstm_without_zero_grad(bug):
    """The gradients are never cleared, so each update follows the sum of all of them so far."""
    tokens, _ = text()
    model = CharRNN()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(300):
        inputs, targets = windows(tokens, 16, 20)
        loss = F.cross_entropy(model(inputs).transpose(1, 2), targets)
        if not bug:
            optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


@faulty("no-update")
def cleared_between_backward_and_step(bug):
    """The gradients are cleared after the backward pass and before the step."""
    images, masks, val_images, val_masks = split(*discs(500))
    model = UNet()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    history = []
    for step in range(200):
        x, y = draw(16, images, masks)
        F.binary_cross_entropy_with_logits(model(x), y).backward()
        if bug:
            optimizer.zero_grad()
            optimizer.step()
        else:
            optimizer.step()
            optimizer.zero_grad()
        if step % 40 == 39:
            with torch.no_grad():
                history.append(F.binary_cross_entropy_with_logits(model(val_images), val_masks).item())
    return history


@faulty("no-update")
def new_scaler_for_every_step(bug):
    """Each step makes a new scaler, whose first scale overflows float16, so every step is skipped."""
    features, targets = friedman()
    ratings = 3 + 0.7 * targets
    model = MLP(10, 48, 48, 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

    def train_step(x, y, scaler=None):
        scaler = scaler or torch.amp.GradScaler("cpu")
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = F.mse_loss(model(x).squeeze(1), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    scaler = None if bug else torch.amp.GradScaler("cpu")
    for _ in range(300):
        train_step(*draw(32, features, ratings), scaler)
    return model


@faulty("not-in-optimizer", where=r"fc")
def layer_replaced_for_larger_images(bug):
    """The dense layer is replaced to fit larger images after the optimizer was built."""
    images, labels = digits(1, 8, 8)
    images, labels, val_images, val_labels = split(F.interpolate(images, size=12, mode="bilinear"), labels)
    model = ConvNet()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    model.fc = nn.Linear(16 * 6 * 6, 48)
    if not bug:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    history = []
    for step in range(250):
        x, y = draw(32, images, labels)
        loss = F.cross_entropy(model(x), y)
        model.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 49:
            with torch.no_grad():
                history.append(accuracy(model(val_images), val_labels))
    return history


@faulty("cut-off", where=r"encoder")
def states_pooled_in_numpy(bug):
    """The encoder's states are pooled in NumPy, so no gradient reaches the encoder."""

    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.GRU(8, 32, batch_first=True)
            self.classifier = MLP(32, 32, 10)

        def forward(self, rows, labels):
            states, _ = self.encoder(rows)
            pooled = torch.from_numpy(states.detach().numpy().mean(1)) if bug else states.mean(1)
            return F.cross_entropy(self.classifier(pooled), labels)

    data = digits(8, 8)
    model = Reader()
    optimizer = torch.optim.Adam(model.parameters(), lr=8e-3)
    for _ in range(350):
        loss = model(*draw(32, *data))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


@faulty("wrong-mode", onset=50)
def validated_with_dropout_on(bug):
    """Validation runs in training mode, so dropout is still on."""
    features, labels, val_features, val_labels = split(*digits())
    model = MLP(64, 96, 64, 10, dropout=0.4)
    optimizer = torch.optim.RMSprop(model.parameters(), lr=2e-3)

    @torch.no_grad()
    def validate():
        if not bug:
            model.eval()
        loss = F.cross_entropy(model(val_features), val_labels)
        model.train()
        return loss.item()

    history = []
    for step in range(1, 401):
        x, y = draw(64, features, labels)
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            history.append(validate())
    return history


@faulty("replicas-differ", ranks=2)
def all_reduce_on_a_copy(bug):
    """The gradients are averaged in a flat copy that is never written back, so the replicas drift apart."""
    rank, world = dist.get_rank(), dist.get_world_size()
    features, labels = (part[rank::world] for part in cancer())
    model = MLP(30, 32, 16, 1, activation=F.silu)
    parameters = list(model.parameters())
    for parameter in parameters:
        dist.broadcast(parameter.data, src=0)
    optimizer = torch.optim.SGD(parameters, lr=0.02, momentum=0.9)
    for _ in range(150):
        x, y = draw(24, features, labels)
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(model(x).squeeze(1), y).backward()
        flat = torch.cat([parameter.grad.flatten() for parameter in parameters]) / world
        dist.all_reduce(flat)
        if not bug:
            for parameter, mean in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
                parameter.grad.copy_(mean.view_as(parameter))
        optimizer.step()
    return model


@faulty("gradients-not-cleared", "loss-broadcast")
def forecaster_with_two_slips(bug):
    """The gradients are never cleared, and predictions of shape (N, 1) meet targets of shape (N,)."""
    model = Recurrent(1, 24, 1, cell=nn.LSTM)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for _ in range(250):
        past, following = waves(32)
        predicted = model(past) if bug else model(past).squeeze(1)
        (predicted - following).abs().mean().backward()
        optimizer.step()
        if not bug:
            optimizer.zero_grad()
    return model
