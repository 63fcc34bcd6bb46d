"""What recording costs a training step."""

import statistics

import torch
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import tensorlib
from benchmarks.timing import medians, seconds


def training():
    torch.manual_seed(0)
    layers = []
    for inputs, outputs in (3, 32), (32, 64), (64, 128), (128, 256):
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, 10))
    optimizer, x, y = torch.optim.SGD(model.parameters(), 1e-3), torch.randn(32, 3, 32, 32), torch.randint(10, (32,))

    def step(recorder=None):
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        if recorder:
            recorder.step(loss=loss)
        optimizer.step()
        optimizer.zero_grad()

    return model, step


def measure(folder):
    (_, plain), (model, recorded) = training(), training()
    with tensorlib.Recorder(folder / "quiet", model, every=10**9) as recorder:
        pairs = [(seconds(plain), seconds(lambda: recorded(recorder))) for _ in range(1500)]
    usual, extra = statistics.median(a for a, _ in pairs), statistics.median(b - a for a, b in pairs)
    yield "a step that isn't saved", f"{extra / usual:+.1%} ({extra * 1e6:.0f} µs on {usual * 1e3:.1f} ms)"

    def twenty_saved():  # With the wait for the disk at the end.
        with tensorlib.Recorder(folder / "busy", model, every=1) as recorder:
            for _ in range(20):
                recorded(recorder)

    run = tensorlib.open(folder / "quiet")
    tensors = {name: torch.from_numpy(run.read(name)) for name in run.names()}

    def twenty_logged():
        with SummaryWriter(folder / "board") as writer:
            for step in range(20):
                plain()
                for name, tensor in tensors.items():
                    writer.add_histogram(name, tensor, step)

    bare, ours, theirs = medians(lambda: [plain() for _ in range(20)], twenty_saved, twenty_logged)
    ours, theirs = (ours - bare) * 50, (theirs - bare) * 50
    yield (
        f"a saved step of {len(tensors)} tensors",
        f"{theirs / ours:.1f}× cheaper than add_histogram ({ours:.1f} and {theirs:.1f} ms)",
    )
