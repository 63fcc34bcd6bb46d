"""Small data sets that need no download. Those that are split come as a training part and a validation part."""

from pydoc_data.topics import topics

import torch
from sklearn import datasets as bundled
from torch.utils.data import DataLoader, TensorDataset

PAD = 0
VOCABULARY = 128  # Text is encoded as ASCII.


def split(*tensors):
    """Hold out a fifth of the rows, the same ones every time."""
    order = torch.randperm(len(tensors[0]), generator=torch.Generator().manual_seed(0))
    return [TensorDataset(*(tensor[rows] for tensor in tensors)) for rows in order.tensor_split([len(order) * 4 // 5])]


def loaders(parts, batch_size=32):
    train, validation = parts
    return DataLoader(train, batch_size, shuffle=True, drop_last=True), DataLoader(validation, 128)


def standardised(values):
    return (values - values.mean(0)) / values.std(0)


def table(load):
    features, targets = load(return_X_y=True)
    return torch.tensor(features, dtype=torch.float32), torch.tensor(targets)


def digits(shape=(64,)):
    """Handwritten digits of 8 by 8 pixels between 0 and 1."""
    pixels, labels = table(bundled.load_digits)
    return split(pixels.reshape(-1, *shape) / 16, labels)


def digit_bytes():
    """The digits as an image file would hold them, in bytes."""
    pixels, labels = table(bundled.load_digits)
    return split((pixels.reshape(-1, 1, 8, 8) * 255 / 16).to(torch.uint8), labels)


def wine():
    features, labels = table(bundled.load_wine)
    return split(standardised(features), labels)


def tumours(raw=False):
    features, labels = table(bundled.load_breast_cancer)
    return split(features if raw else standardised(features), labels.float())


def diabetes():
    """Standardised features, and the progression of the disease in its own units."""
    features, progression = table(bundled.load_diabetes)
    return split(standardised(features), progression.float())


def friedman(rows=2000):
    """Friedman's first regression problem, with ten features of which five matter."""
    arrays = bundled.make_friedman1(rows, noise=0.5, random_state=0)
    return split(*(standardised(torch.tensor(array, dtype=torch.float32)) for array in arrays))


def moons(rows=2000):
    points, _ = bundled.make_moons(rows, noise=0.06, random_state=0)
    return split(standardised(torch.tensor(points, dtype=torch.float32)))


def discs(images=500, size=16):
    """Noisy pictures of one bright disc each, and the masks of the discs."""
    centres = 3 + (size - 6) * torch.rand(2, images, 1, 1)
    radii = 2 + 3 * torch.rand(images, 1, 1)
    axis = torch.arange(size)
    masks = torch.hypot(axis[:, None] - centres[0], axis - centres[1]) < radii
    return split((masks + 0.6 * torch.randn(masks.shape)).unsqueeze(1), masks.long())


def waves(rows=1200, length=16):
    """Windows of three noisy periodic sensors, as (time, sensor), and the next reading of the first sensor."""
    phase = 2 * torch.pi * torch.rand(rows, 1, 3)
    frequency = 0.2 + 0.6 * torch.rand(rows, 1, 3)
    readings = torch.sin(frequency * torch.arange(length + 1)[:, None] + phase)
    readings += 0.1 * torch.randn_like(readings)
    return split(readings[:, :-1], readings[:, -1, :1])


def manual():
    return " ".join(" ".join(topics[name] for name in sorted(topics)).split()).encode("ascii", "ignore")


def text(length=24, rows=4000):
    """Passages of Python's manual, each one character longer than `length` so that it holds its own targets."""
    return split(torch.tensor(list(manual()[: rows * (length + 1)])).view(rows, length + 1))


def words(rows=2000, length=12):
    """Padded words of Python's manual, labelled 1 if they are spelt backwards."""
    found = sorted({word for word in manual().lower().split() if word.isalpha() and 4 <= len(word) <= length})[:rows]
    labels = torch.randint(2, (len(found),))
    tokens = torch.full((len(found), length), PAD)
    for row, word in enumerate(found):
        tokens[row, : len(word)] = torch.tensor(list(word[::-1] if labels[row] else word))
    return split(tokens, labels)
