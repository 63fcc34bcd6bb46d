"""Programs with two unrelated bugs each."""

from torch import nn, optim
from torch.utils.data import DataLoader, Subset

from benchmarks.faults.first import datasets
from benchmarks.faults.first.epochs import fit, validate
from benchmarks.faults.first.networks import MLP, SequenceReader
from benchmarks.faults.program import faulty


@faulty("loss-input", "unshuffled")
def softmax_and_sorted_classes(bug):
    """The model ends in a softmax before the cross-entropy, and the loader goes through the classes in order."""
    train_set, validation_set = datasets.digits()
    by_class = Subset(train_set, train_set.tensors[1].argsort(stable=True).tolist())
    train, validation = DataLoader(by_class, 32, shuffle=not bug), DataLoader(validation_set, 128)
    model = nn.Sequential(MLP(64, 10), nn.Softmax(dim=1) if bug else nn.Identity())
    optimizer = optim.Adam(model.parameters(), lr=2e-3)
    return fit(model, train, validation, nn.CrossEntropyLoss(), optimizer, epochs=6)


@faulty("gradients-not-cleared", "loss-broadcast")
def no_zero_grad_and_flat_targets(bug):
    """The loop never clears the gradients, and flattened targets broadcast against a column of predictions."""
    train, validation = datasets.loaders(datasets.waves())
    model = SequenceReader(3, 1, cell=nn.GRU)
    criterion = nn.L1Loss()
    optimizer = optim.AdamW(model.parameters(), lr=3e-3)
    history = []
    for _ in range(7):
        model.train()
        for windows, following in train:
            if not bug:
                optimizer.zero_grad()
            criterion(model(windows), following.flatten() if bug else following).backward()
            optimizer.step()
        history.append(validate(model, validation, criterion))
    return history
