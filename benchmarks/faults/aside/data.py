"""Data sets that the programs share. Each is bundled with a library or is synthetic."""

import functools
import warnings
from pydoc_data.topics import topics

import torch
from sklearn import datasets
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from torch.utils.data import DataLoader, TensorDataset

VOCAB = 96  # Text is printable ASCII, counted from 1, which leaves 0 free for padding.


def _split(x, y, standardise=False):
    x, x_val, y, y_val = (torch.tensor(part) for part in train_test_split(x, y, test_size=0.2, random_state=7))
    if standardise:
        mean, std = x.mean(0), x.std(0)
        x, x_val = (x - mean) / std, (x_val - mean) / std
    return x.float(), y, x_val.float(), y_val


def digits(shape=(64,)):
    """Return training and validation inputs and labels, with pixels between 0 and 1."""
    x, y = datasets.load_digits(return_X_y=True)
    return _split(x.reshape(-1, *shape) / 16, y)


def wine(standardise=True):
    return _split(*datasets.load_wine(return_X_y=True), standardise)


def cancer(standardise=True):
    x, y = datasets.load_breast_cancer(return_X_y=True)
    return _split(x, y.astype("float32"), standardise)


def diabetes(raw_targets=False):
    x, y = datasets.load_diabetes(return_X_y=True)
    return _split(x, (y if raw_targets else (y - y.mean()) / y.std()).astype("float32"), standardise=True)


def friedman(n=2000):
    """Return a smooth, non-linear regression problem with ten features and standardised targets."""
    x, y = datasets.make_friedman1(n, noise=0.5, random_state=3)
    return _split(x, ((y - y.mean()) / y.std()).astype("float32"), standardise=True)


def moons(n=2000):
    x, _ = datasets.make_moons(n, noise=0.06, random_state=3)
    return torch.tensor((x - x.mean(0)) / x.std(0)).float()


@functools.cache
def _prose():
    return " ".join(" ".join(topics[name] for name in sorted(topics)).split()).encode("ascii", "ignore")[:120_000]


def text():
    """Return Python's reference manual as one row of character ids."""
    return torch.tensor(list(_prose())) - 31


def words(n):
    """Return the manual's first n words, each as a row of character ids."""
    return [torch.tensor(list(word)) - 31 for word in _prose().split() if word.isalpha() and len(word) <= 12][:n]


def windows(sequence, batch_size, length):
    starts = torch.randint(len(sequence) - length, (batch_size, 1))
    return sequence[starts + torch.arange(length)]


def reviews(n, length=12):
    """Return rows of ids below 60. Ids 1 to 5 praise, 6 to 10 complain, and the label says which kind a row has."""
    labels = torch.randint(2, (n,))
    tokens = torch.randint(11, 60, (n, length))
    opinions = torch.randint(1, 6, (n, 2)) + 5 * (1 - labels[:, None])
    return tokens.scatter(1, torch.randint(length, (n, 2)), opinions), labels


def waves(n, length=16):
    """Return noisy sine waves of shape (n, length, 1), and the value that follows each."""
    angles = torch.rand(n, 1) * 6.28 + (0.2 + 0.6 * torch.rand(n, 1)) * torch.arange(length + 1)
    series = angles.sin() + 0.05 * torch.randn(n, length + 1)
    return series[:, :-1, None], series[:, -1]


def discs(n, size=16):
    """Return noisy images of one disc each, and the discs' masks. Both have the shape (n, 1, size, size)."""
    axis = torch.arange(size)
    row, column = 3 + (size - 6) * torch.rand(2, n, 1, 1, 1)
    radius = 2 + 3 * torch.rand(n, 1, 1, 1)
    masks = ((axis[:, None] - row) ** 2 + (axis - column) ** 2 < radius**2).float()
    return masks + 0.6 * torch.randn_like(masks), masks


def photo_patches(n, size=8):
    """Return uint8 crops of two photographs, channels first, labelled by the photograph they come from."""
    photos = torch.stack([torch.tensor(image) for image in datasets.load_sample_images().images]).permute(0, 3, 1, 2)
    labels = torch.randint(2, (n,))
    tops, lefts = torch.randint(427 - size, (n,)), torch.randint(640 - size, (n,))
    crops = [photos[k, :, i : i + size, j : j + size] for k, i, j in zip(labels, tops, lefts, strict=True)]
    return torch.stack(crops), labels


@functools.cache
def _fitted_mlp():
    x, y, _, _ = digits()
    mlp = MLPClassifier((64, 32), learning_rate_init=0.01, max_iter=40, random_state=0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        return mlp.fit(x.numpy(), y.numpy())


def digits_checkpoint():
    """Return trained weights for a Sequential of three Linear layers, 64-64-32-10, with a ReLU between each pair."""
    mlp, state = _fitted_mlp(), {}
    for index, weight, bias in zip((0, 2, 4), mlp.coefs_, mlp.intercepts_, strict=True):
        state[f"{index}.weight"], state[f"{index}.bias"] = torch.tensor(weight.T), torch.tensor(bias)
    return state


def loader(*tensors, batch_size=32, shuffle=True, **options):
    return DataLoader(TensorDataset(*tensors), batch_size=batch_size, shuffle=shuffle, **options)


def batches(*tensors, steps, batch_size=32):
    """Yield so many batches, drawn with replacement."""
    for _ in range(steps):
        rows = torch.randint(len(tensors[0]), (batch_size,))
        yield [tensor[rows] for tensor in tensors]


def accuracy(scores, labels):
    return (scores.argmax(-1) == labels).float().mean().item()
