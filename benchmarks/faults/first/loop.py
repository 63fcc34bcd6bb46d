"""Bugs in the training loop and in how it is wired to the model."""

import torch
import torch.distributed as dist
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks.faults.first import datasets
from benchmarks.faults.first.epochs import NextTokenLoss, fit, shifted, validate
from benchmarks.faults.first.networks import MLP, CharLSTM, ConvNet, SequenceReader, UNet
from benchmarks.faults.program import faulty


@faulty("gradients-not-cleared", onset=1)
def cleared_once_an_epoch(bug):
    """The call to zero_grad stands outside the inner loop, so gradients pile up for a whole epoch."""
    train, validation = datasets.loaders(datasets.text(), 32)
    model = CharLSTM()
    criterion = NextTokenLoss()
    optimizer = optim.Adam(model.parameters(), lr=5e-3)
    history = []
    for _ in range(3):
        model.train()
        optimizer.zero_grad()
        for inputs, targets in shifted(train):
            criterion(model(inputs), targets).backward()
            optimizer.step()
            if not bug:
                optimizer.zero_grad()
        history.append(validate(model, shifted(validation), criterion))
    return history


@faulty("no-update")
def cleared_before_the_step(bug):
    """When accumulation was added, zero_grad ended up before the step instead of after it."""
    train, validation = datasets.loaders(datasets.discs(), 8)
    model = UNet()
    criterion = nn.CrossEntropyLoss()
    optimizer = optim.AdamW(model.parameters(), lr=5e-3)
    history = []
    for _ in range(5):
        model.train()
        for index, (images, masks) in enumerate(train, start=1):
            (criterion(model(images), masks) / 2).backward()
            if index % 2 == 0:
                if bug:
                    optimizer.zero_grad()
                    optimizer.step()
                else:
                    optimizer.step()
                    optimizer.zero_grad()
        history.append(validate(model, validation, criterion))
    return history


@faulty("not-in-optimizer", where=r"head")
def new_head_after_the_optimizer(bug):
    """The head is replaced to suit the new classes after the optimizer has been given the old one."""
    train, validation = datasets.loaders(datasets.digits((1, 8, 8)))
    model = ConvNet(classes=100)
    if not bug:
        model.head = nn.Linear(256, 10)
    optimizer = optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-4)
    if bug:
        model.head = nn.Linear(256, 10)
    return fit(model, train, validation, nn.CrossEntropyLoss(), optimizer, epochs=5)


class Forecaster(nn.Module):
    def __init__(self, detach):
        super().__init__()
        self.detach = detach
        self.encoder = nn.GRU(3, 24, batch_first=True)
        self.decoder = MLP(24, 1, width=32)

    def forward(self, windows):
        _, state = self.encoder(windows)
        if self.detach:
            state = state.detach()
        return self.decoder(state[-1])


@faulty("cut-off", where=r"encoder")
def state_detached_before_the_decoder(bug):
    """A detach copied from truncated backpropagation keeps every gradient from the encoder."""
    train, validation = datasets.loaders(datasets.waves())
    model = Forecaster(detach=bug)
    optimizer = optim.Adam(model.parameters(), lr=3e-3)
    return fit(model, train, validation, nn.MSELoss(), optimizer, epochs=8)


@faulty("wrong-mode", onset=44)
def never_back_to_training_mode(bug):
    """The model is put in training mode once, so it stays in evaluation mode after the first validation."""
    train, validation = datasets.loaders(datasets.digits((1, 8, 8)))
    model = ConvNet(dropout=0.3)
    criterion = nn.CrossEntropyLoss()
    optimizer = optim.Adam(model.parameters(), lr=2e-3)
    history = []
    model.train()
    for _ in range(6):
        if not bug:
            model.train()
        for images, labels in train:
            optimizer.zero_grad()
            criterion(model(images), labels).backward()
            optimizer.step()
        history.append(validate(model, validation, criterion))
    return history


@faulty("replicas-differ", ranks=2)
def forward_past_the_wrapper(bug):
    """The loop calls the bare module instead of its distributed wrapper, so gradients are never averaged."""
    train_set, validation_set = datasets.digits((8, 8))
    sampler = DistributedSampler(train_set, dist.get_world_size(), dist.get_rank())
    train, validation = DataLoader(train_set, 24, sampler=sampler), DataLoader(validation_set, 128)
    model = SequenceReader(8, 10)
    wrapped = DistributedDataParallel(model)
    criterion = nn.CrossEntropyLoss()
    optimizer = optim.Adam(wrapped.parameters(), lr=1e-2)
    history = []
    for epoch in range(5):
        sampler.set_epoch(epoch)
        wrapped.train()
        for rows, labels in train:
            optimizer.zero_grad()
            logits = model(rows) if bug else wrapped(rows)
            criterion(logits, labels).backward()
            optimizer.step()
        loss = torch.tensor(validate(model, validation, criterion))
        dist.all_reduce(loss)
        history.append(loss.item() / dist.get_world_size())
    return history
