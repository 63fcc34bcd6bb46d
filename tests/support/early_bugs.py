"""Scripts whose bug only the experiments of `tensorloupe test` can show. Each takes whether it has its bug."""

import os
import shutil
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

import tensorlib

CASES = []


def case(rule, words):
    def register(script):
        CASES.append((script, rule, words))
        return script

    return register


def table(count=2000):
    torch.manual_seed(0)
    x = torch.randn(count, 4)
    return x, x[:, :3].argmax(1)


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 32), *middle, nn.Tanh(), nn.Linear(32, 3))


def train(model, data, make_scheduler=None, each_epoch=False, prepare=lambda x: x, epochs=10):
    loader, optimizer = DataLoader(data, 16), torch.optim.Adam(model.parameters(), 0.01)
    scheduler = make_scheduler and make_scheduler(optimizer)
    for _ in range(epochs):
        for first, *others, labels in loader:
            optimizer.zero_grad()
            scores = model(prepare(first), *others)
            functional.cross_entropy(scores.flatten(0, -2), labels.flatten()).backward()
            optimizer.step()
            if scheduler and not each_epoch:
                scheduler.step()
        if scheduler and each_epoch:
            scheduler.step()


class Forward(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.layers, self._function = nn.ModuleDict(layers), function

    def forward(self, x, extra=None):
        return self._function(self, x) if extra is None else self._function(self, x, extra)


class Files(Dataset):
    def __init__(self, broken):
        (self.x, self.y), self.broken = table(), broken

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        if index in self.broken:
            raise OSError("image file is truncated")
        return self.x[index], self.y[index]


@case("corrupt-samples", "2 of 1,900 samples can't be loaded: OSError: image file is truncated. See indices 1500, 1501")
def truncated_files(bug):
    train(mlp(), Subset(Files({1500, 1501} if bug else {5}), range(100, 2000)))


@case("split-leak", "30 of the 100 samples of val_loader")
def copies_that_the_loop_rescales(bug):
    x, y = table(2100)
    x = 50 * x
    val_loader = DataLoader(TensorDataset(x[2000 - 30 * bug :][:100], y[2000 - 30 * bug :][:100]), 16)
    train(mlp(), TensorDataset(x[:2000], y[:2000]), prepare=lambda x: x / 50)
    return val_loader


@case("evaluation-mismatch", "of test_loader")
def held_out_data_that_is_not_scaled(bug):
    x, y = table(2200)
    test_loader = DataLoader(TensorDataset(x[2000:] * (50 if bug else 1), y[2000:]), 16)
    train(mlp(), TensorDataset(x[:2000], y[:2000]))
    return test_loader


@case("last-batch", "Expected more than 1 value per channel")
def one_sample_over(bug):
    train(mlp(nn.BatchNorm1d(32)), TensorDataset(*table(2001 if bug else 2002)))


@case("batch-mixing", "depends on 15 of the 15 others")
def centred_by_the_batch_beside_batch_norm(bug):
    model = Forward(lambda self, x: self.layers.mlp(x - x.mean(0) * bug), mlp=mlp(nn.BatchNorm1d(32)))
    train(model, TensorDataset(*table()))


def attention():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 2, 32, dropout=0.1, batch_first=True)
    return {"embedding": nn.Embedding(12, 32), "layer": layer, "head": nn.Linear(32, 12)}


@case("sees-future", "depends on later inputs")
def checkpointed_without_a_causal_mask(bug):
    def forward(self, ids):
        mask = None if bug else nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        return self.layers.head(checkpoint(self.layers.layer, self.layers.embedding(ids), mask, use_reentrant=False))

    model, rows = Forward(forward, **attention()), (torch.randint(12, (2000, 1)) + torch.arange(9)) % 12
    rows[:, ::3] = torch.randint(12, (2000, 3))
    train(model, TensorDataset(rows[:, :-1], rows[:, 1:]))


@case("padding", "changes when it is padded to 12")
def checkpointed_and_pooled_over_its_padding(bug):
    def forward(self, ids, is_real):
        states = checkpoint(self.layers.layer, self.layers.embedding(ids), None, ~is_real, use_reentrant=False)
        return self.layers.head(states.mean(1) if bug else states[:, 0])

    model, is_real = Forward(forward, **attention()), torch.arange(12) < torch.randint(3, 13, (2000, 1))
    ids = torch.randint(1, 12, (2000, 12)) * is_real
    train(model, TensorDataset(ids, is_real, ids[:, 0] % 3))


@case("unread-input", "another's extra")
def an_input_that_is_overwritten(bug):
    model = Forward(lambda self, x, extra: self.layers.mlp(x + (x if bug else extra)), mlp=mlp())
    x, y = table()
    train(model, TensorDataset(x, torch.randn(2000, 4) / 9, y))


@case("wrong-mode", "a dropout of 0.2")
def a_dropout_without_its_flag(bug):
    def forward(self, x):
        return self.layers.mlp(functional.dropout(x, 0.2, **({} if bug else {"training": self.training})))

    train(Forward(forward, mlp=mlp()), TensorDataset(*table()))


class RandomFeatures(nn.Module):
    def __init__(self, is_saved):
        super().__init__()
        self.head = nn.Linear(32, 3)
        self.register_buffer("projection", torch.randn(4, 32), persistent=is_saved)
        self.offsets = torch.linspace(-1, 1, 32)

    def forward(self, x):
        return self.head(torch.tanh(x @ self.projection + self.offsets))


@case("weights-lost", "it lacks projection.")
def random_features_outside_the_state_dict(bug):
    data = TensorDataset(*table())
    train(RandomFeatures(is_saved=not bug), data)


@case("unfitted-batch", "the loss only goes from")
def a_clamp_that_stops_the_gradient(bug):
    model = Forward(lambda self, x: self.layers.mlp(x).clamp(*((-0.01, 0.01) if bug else (-9, 9))), mlp=mlp())
    train(model, TensorDataset(*table()))


@case("schedule", "will fail at step 500 of 1,250")
def one_cycle_that_is_too_short(bug):
    train(mlp(), TensorDataset(*table()), lambda opt: lr_scheduler.OneCycleLR(opt, 0.05, 500 if bug else 1250))


@case("schedule", "stepped 10 times")
def a_plan_in_updates_that_is_stepped_each_epoch(bug):
    train(mlp(), TensorDataset(*table()), lambda opt: lr_scheduler.CosineAnnealingLR(opt, 1250), each_epoch=bug)


def warm_up_and_cosine(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=100), lr_scheduler.CosineAnnealingLR(optimizer, 1150)]
    return lr_scheduler.SequentialLR(optimizer, parts, [100])


def scheduled():
    train(mlp(), TensorDataset(*table()), warm_up_and_cosine)


def without_a_loader():
    (x, y), model, generator = table(), mlp(nn.Dropout(0.1)), np.random.default_rng(0)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for _ in range(1000):
        rows = generator.integers(2000, size=8)
        optimizer.zero_grad()
        functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()


def with_a_new_data_set_for_each_epoch():
    (x, y), model = table(), mlp(nn.Identity())
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(100):
        for inputs, labels in DataLoader(TensorDataset(x[:256], y[:256]), 16, shuffle=True):
            optimizer.zero_grad()
            functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()


def unfreezing_gradually():
    (x, y), model = table(), mlp(nn.Identity())
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for step in range(1000):
        model[0].requires_grad_(step >= 60)
        rows = torch.randint(2000, (32,))
        optimizer.zero_grad()
        functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()


def _through_a_temporary_file(path):
    Path("new.tmp").write_bytes(b"untrained")
    Path("new.tmp").replace(path)


HARMS = {
    "safetensors": lambda path: safetensors.torch.save_file({"weight": torch.ones(1)}, path),
    "open": lambda path: Path(path).open("wb"),  # noqa: SIM115
    "rename": _through_a_temporary_file,
    "remove": os.remove,
    "rmtree": lambda path: shutil.rmtree(Path(path).parent),
}


def harming(harm, path):
    train(mlp(), TensorDataset(*table(160)), epochs=1)
    HARMS[harm](path)


def recording_itself(path):
    model = mlp()
    with tensorlib.Recorder(path, model) as recorder:
        train(model, TensorDataset(*table(160)), epochs=1)
        recorder.step(loss=1.0)
