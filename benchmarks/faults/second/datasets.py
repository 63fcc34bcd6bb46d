"""The small data sets that the programs share. Nothing here is downloaded."""

from functools import cache
from pydoc_data.topics import topics

import torch
from sklearn import datasets

VOCAB = 96  # The printable ASCII characters, and one spare id for padding or masking.
SPARE = VOCAB - 1


def draw(size, *tensors):
    """Draws the same random rows from each tensor."""
    rows = torch.randint(len(tensors[0]), (size,))
    drawn = [tensor[rows] for tensor in tensors]
    return drawn if len(drawn) > 1 else drawn[0]


def split(x, y, held_out=0.2):
    """Returns the training inputs and targets, then the validation inputs and targets."""
    validation, training = torch.randperm(len(x)).tensor_split([int(held_out * len(x))])
    return x[training], y[training], x[validation], y[validation]


def standardise(x):
    return (x - x.mean(0)) / x.std(0)


def accuracy(logits, labels):
    return (logits.argmax(-1) == labels).float().mean().item()


def _table(load, **options):
    x, y = load(return_X_y=True, **options)
    return torch.tensor(x, dtype=torch.float32), torch.tensor(y)


def digits(*shape):
    """Handwritten digits with pixels in [0, 1], flat unless the shape of an image is given."""
    x, y = _table(datasets.load_digits)
    return x.view(len(x), *(shape or [64])) / 16, y


def wine():
    x, y = _table(datasets.load_wine)
    return standardise(x), y


def cancer():
    x, y = _table(datasets.load_breast_cancer)
    return standardise(x), y.float()


def diabetes(raw_targets=False):
    x, y = _table(datasets.load_diabetes)
    return standardise(x), y.float() if raw_targets else standardise(y.float())


def friedman(count=4000):
    """Friedman's first regression problem, with ten standardised features and a standardised target."""
    x, y = (torch.tensor(part, dtype=torch.float32) for part in datasets.make_friedman1(count, noise=0.5))
    return standardise(x), standardise(y)


def ring(count):
    """Points from eight Gaussians that lie on a circle."""
    angle = torch.randint(8, (count,)) * torch.pi / 4
    return 1.5 * torch.stack([angle.cos(), angle.sin()], 1) + 0.1 * torch.randn(count, 2)


def waves(count, length=16):
    """Noisy sine waves of shape (count, length, 1), and the value that comes next in each."""
    phase = (0.2 + 0.6 * torch.rand(count, 1)) * torch.arange(length + 1) + 2 * torch.pi * torch.rand(count, 1)
    signal = phase.sin() + 0.1 * torch.randn(count, length + 1)
    return signal[:, :-1, None], signal[:, -1]


def discs(count, size=12):
    """Noisy pictures of one bright disc each, and the masks of the discs."""
    row, column = (2 + (size - 4) * torch.rand(count, 1, 1, 1) for _ in range(2))
    grid = torch.arange(size)
    masks = ((grid[:, None] - row).hypot(grid - column) < 2 + 2 * torch.rand(count, 1, 1, 1)).float()
    return masks + 0.6 * torch.randn_like(masks), masks


@cache
def _photographs():
    return [torch.tensor(image) for image in datasets.load_sample_images().images]


def patches(size=8):
    """Byte patches of shape (3, size, size) from two photographs, labelled by the one they came from."""
    tiles = [image.unfold(0, size, size).unfold(1, size, size).flatten(0, 1) for image in _photographs()]
    return torch.cat(tiles), torch.cat([torch.full((len(of_class),), label) for label, of_class in enumerate(tiles)])


def encode(string):
    return torch.tensor(list(string.encode("ascii", "ignore"))) - 32


@cache
def prose():
    """The start of Python's reference manual, as one line."""
    return " ".join(" ".join(topics[name] for name in sorted(topics)).split())[:120_000]


def text():
    """Returns the character ids for training and for validation."""
    return encode(prose()).tensor_split([108_000])


def windows(tokens, count, length):
    """Draws stretches of text, and the same stretches one character later."""
    stretch = tokens[torch.randint(len(tokens) - length, (count, 1)) + torch.arange(length + 1)]
    return stretch[:, :-1], stretch[:, 1:]
