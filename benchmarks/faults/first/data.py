"""Bugs in the data and in how they are prepared and loaded."""

import torch
from torch import nn, optim
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

from benchmarks.faults.first import datasets
from benchmarks.faults.first.epochs import NextTokenLoss, fit, train_epoch, validate
from benchmarks.faults.first.networks import MLP, CharLSTM, ConvNet, SequenceReader, UNet
from benchmarks.faults.program import faulty


@faulty("same-batch", onset=1)
def iterator_rebuilt_every_step(bug):
    """The loop takes next(iter(loader)) from a loader that doesn't shuffle, and so always gets the first batch."""
    train_set, validation_set = datasets.waves()
    train, validation = DataLoader(train_set, 32), DataLoader(validation_set, 128)
    model = SequenceReader(3, 1)
    criterion = nn.SmoothL1Loss()
    optimizer = optim.Adam(model.parameters(), lr=5e-3)
    history = []
    for _ in range(8):
        model.train()
        batches = iter(train)
        for _ in range(len(train)):
            windows, following = next(iter(train) if bug else batches)
            optimizer.zero_grad()
            criterion(model(windows), following).backward()
            optimizer.step()
        history.append(validate(model, validation, criterion))
    return history


@faulty("unshuffled")
def one_folder_after_another(bug):
    """The images are listed class by class, as folders give them, and the loader isn't told to shuffle."""
    train_set, validation_set = datasets.digits((1, 8, 8))
    by_class = Subset(train_set, train_set.tensors[1].argsort(stable=True).tolist())
    train, validation = DataLoader(by_class, 32, shuffle=not bug), DataLoader(validation_set, 128)
    model = ConvNet()
    optimizer = optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    return fit(model, train, validation, nn.CrossEntropyLoss(), optimizer, epochs=5)


class Passages(Dataset):
    def __init__(self, part, shift):
        (self.passages,) = part.tensors
        self.shift = shift

    def __len__(self):
        return len(self.passages)

    def __getitem__(self, index):
        passage = self.passages[index]
        return passage[:-1], passage[1:] if self.shift else passage[:-1].clone()


@faulty("label-leak")
def labels_are_a_copy_of_the_inputs(bug):
    """The data set leaves the shifting of the labels to the model, and this model doesn't shift them."""
    train, validation = datasets.loaders([Passages(part, shift=not bug) for part in datasets.text()])
    model = CharLSTM()
    optimizer = optim.RMSprop(model.parameters(), lr=3e-3)
    return fit(model, train, validation, NextTokenLoss(), optimizer, epochs=2)


@faulty("bad-labels")
def features_shuffled_without_their_labels(bug):
    """The training images are permuted and their labels are not."""
    train_set, validation_set = datasets.digits()
    images, labels = train_set.tensors
    order = torch.randperm(len(images))
    train, validation = datasets.loaders(
        [TensorDataset(images[order], labels if bug else labels[order]), validation_set]
    )
    model = MLP(64, 10, activation=nn.GELU)
    optimizer = optim.AdamW(model.parameters(), lr=2e-3)
    return fit(model, train, validation, nn.CrossEntropyLoss(), optimizer, epochs=8)


@faulty("bad-labels")
def masks_scaled_like_images(bug):
    """Masks of 0 and 1 are divided by 255 like images, and the cast to integers makes every pixel background."""

    def prepare(part):
        images, masks = part.tensors
        return TensorDataset(images, (masks / 255).long() if bug else masks)

    train, validation = datasets.loaders([prepare(part) for part in datasets.discs()], 16)
    model = UNet()
    optimizer = optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    return fit(model, train, validation, nn.CrossEntropyLoss(), optimizer, epochs=6)


@faulty("input-scale")
def scaler_fitted_but_not_applied(bug):
    """The result of standardising is thrown away, so areas in the thousands stand beside ratios in the hundredths."""
    parts = datasets.tumours(raw=True)
    mean, std = parts[0].tensors[0].mean(0), parts[0].tensors[0].std(0)

    def prepare(part):
        features, labels = part.tensors
        scaled = (features - mean) / std
        return TensorDataset(features if bug else scaled, labels[:, None])

    train, validation = datasets.loaders([prepare(part) for part in parts])
    model = MLP(30, 1)
    optimizer = optim.SGD(model.parameters(), lr=0.005, momentum=0.9)
    return fit(model, train, validation, nn.BCEWithLogitsLoss(), optimizer, epochs=15)


class Images(Dataset):
    def __init__(self, part, *transforms):
        self.part = part
        self.transforms = transforms

    def __len__(self):
        return len(self.part)

    def __getitem__(self, index):
        image, label = self.part[index]
        for transform in self.transforms:
            image = transform(image)
        return image, label


def to_float(image):
    return image / 255


def add_noise(image):
    return image + 0.03 * torch.randn_like(image)


def normalise(image):
    return (image - 0.305) / 0.376


@faulty("evaluation-mismatch")
def normalisation_dropped_with_the_augmentation(bug):
    """The validation pipeline leaves out the augmentation, and with it the normalisation that follows."""
    train_set, validation_set = datasets.digit_bytes()
    evaluation = [to_float] if bug else [to_float, normalise]
    train, validation = datasets.loaders(
        [Images(train_set, to_float, add_noise, normalise), Images(validation_set, *evaluation)]
    )
    model = ConvNet()
    optimizer = optim.Adam(model.parameters(), lr=2e-3)
    return fit(model, train, validation, nn.CrossEntropyLoss(), optimizer, epochs=5)


@faulty("bad-batch", onset=137)
def sentinel_values_in_one_shard(bug):
    """One batch of a stream that is read once marks the readings of a failed sensor with -999."""
    train_set, validation_set = datasets.friedman(rows=10_000)
    features, targets = (tensor.clone() for tensor in train_set.tensors)
    if bug:
        features[137 * 32 : 138 * 32, 3] = -999
    model = nn.Sequential(MLP(10, 1), nn.Flatten(0))
    criterion = nn.MSELoss()
    optimizer = optim.Adam(model.parameters(), lr=3e-3)
    history = []
    for shard in zip(features.split(1600), targets.split(1600), strict=True):
        train_epoch(model, DataLoader(TensorDataset(*shard), 32), criterion, optimizer)
        history.append(validate(model, DataLoader(validation_set, 500), criterion))
    return history
