"""The tables of samples, against what the script itself knows."""

import re
import warnings

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

import tensorlib
from tensorlib.analysis.samples import hashing, review
from tensorlib.analysis.samples.collecting import Collector, Contents, Identities, SampleBatch
from tensorlib.core.samples import SplitInfo
from tensorlib.sources.formats import recording_samples
from tests.support.files import save_all
from tests.support.training import mlp, pretend_a_slow_device, recording


def table_of(count, seed=0):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x[:, :3].argmax(1))


def train(model, batches, epochs=1, rate=0.1, each=lambda x, y, logits: None):
    optimizer = torch.optim.SGD(model.parameters(), rate)
    for _ in range(epochs):
        for x, y in batches:
            optimizer.zero_grad()
            each(x, y, logits := model(x.float() * 1))
            functional.cross_entropy(logits, y).backward()
            optimizer.step()


def splits_at(folder):
    return {split.name: split for split in review.splits_of(tensorlib.open(folder))}


@pytest.mark.parametrize(("workers", "is_late"), [(0, False), (0, True), (2, False)])
def test_each_sample_has_its_index_its_label_and_its_losses(workers, is_late, tmp_path, monkeypatch):
    data, chosen, losses = table_of(90), list(range(89, 9, -1)), {}
    if is_late:
        pretend_a_slow_device(monkeypatch)

    def note(x, y, logits):
        for row, loss in zip(x, functional.cross_entropy(logits, y, reduction="none").tolist(), strict=True):
            losses.setdefault(int((data.tensors[0] == row).all(1).nonzero()), []).append(loss)

    with recording(tmp_path), warnings.catch_warnings(action="ignore"):
        train(mlp(), DataLoader(Subset(data, chosen), 16, shuffle=True, num_workers=workers), 2, each=note)
    split = splits_at(tmp_path)["train"]

    indices = split.samples["index"]
    assert (sorted(indices), set(split.samples["visits"]), split.samples["changes"].any()) == (chosen[::-1], {2}, False)
    assert split.samples["label"].tolist() == data.tensors[1][indices.tolist()].tolist()
    for row, index in enumerate(indices):
        assert_allclose(split.visits["loss"][split.visits["row"] == row], losses[index], rtol=1e-5)
    assert all(
        np.array_equal(example.arrays["input"], data.tensors[0][indices[example.row]]) for example in split.examples
    )


def test_batches_that_are_drawn_ahead_or_passed_over_keep_their_indices(tmp_path):
    data = table_of(96)
    with recording(tmp_path):
        drawn = list(DataLoader(data, 8, shuffle=True))
        train(mlp(), [batch for number, batch in enumerate(drawn) if number % 3])
    split = splits_at(tmp_path)["train"]

    assert len(split) == 64
    assert_allclose(
        split.samples["first_moments"][:, 0], data.tensors[0][split.samples["index"].tolist()].mean(1), atol=1e-6
    )


def test_a_data_set_gives_paths_and_class_names_and_is_never_called(tmp_path):
    class Folder(Dataset):
        def __init__(self):
            self.classes, self.calls = ["cat", "dog", "eel"], 0
            self.samples = [(f"s3://me:secret@pets/{index}.png", index % 3) for index in range(12)]

        def __len__(self):
            return 12

        def __getitem__(self, index):
            self.calls += 1
            return torch.rand(4), self.samples[index][1]

    with recording(tmp_path):
        train(mlp(), DataLoader(data := Folder(), 4), 3)
    split = splits_at(tmp_path)["train"]

    assert (split.paths[5], split.label_text(split.samples["label"][5]), data.calls) == ("s3://pets/5.png", "eel", 36)
    assert split.samples["changes"].tolist() == [2] * 12


def test_without_a_loader_a_sample_is_its_content(tmp_path):
    x, y = table_of(40).tensors
    with recording(tmp_path):
        train(mlp(), [(x[rows], y[rows]) for _ in range(3) for rows in torch.randperm(40).split(8)])
    samples = splits_at(tmp_path)["train"].samples
    assert (len(samples), set(samples["visits"]), set(samples["index"])) == (40, {3}, {-1})


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "epochs"), [(0, 5), (1, 30)])
def test_most_flipped_labels_rank_at_the_top(seed, epochs, tmp_path):
    x, y = load_digits(return_X_y=True)
    rng = np.random.default_rng(seed)
    flipped = rng.choice(len(y), round(0.02 * len(y)), replace=False)
    y[flipped] = (y[flipped] + rng.integers(1, 10, len(flipped))) % 10
    with recording(tmp_path, every=10**6):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
        train(model, DataLoader(TensorDataset(torch.tensor(x / 16), torch.tensor(y)), 64, shuffle=True), epochs, 0.5)
    split = splits_at(tmp_path)["train"]

    top = split.samples["index"][review.suspects(split)[: round(0.03 * len(y))]]
    assert np.isin(flipped, top).mean() >= 0.8
    assert all(split.example_of(row) for row in review.suspects(split)[:10])
    (note,) = [finding for finding in tensorlib.check(tensorlib.open(tmp_path)) if finding.rule == "wrong-labels"]
    assert (note.severity, note.samples[:10]) == ("note", top[:10].tolist())


def test_a_wrong_label_of_a_held_out_sample_is_noted(tmp_path):
    torch.manual_seed(0)
    x = torch.randn(384, 4)
    y, plainest = (x[:, 0] > 0).long(), int(x[256:, 0].argmax())
    y[256 + plainest] = 0
    with recording(tmp_path):
        train(model := mlp(), DataLoader(TensorDataset(x[:256], y[:256]), 16), 8, 0.5)
        with torch.no_grad():
            assert sum((model(x).argmax(1) == y).sum() for x, y in DataLoader(TensorDataset(x[256:], y[256:]), 32))
    notes = [(note.split, note.samples) for note in tensorlib.check(tmp_path) if note.rule == "wrong-labels"]
    assert notes == [("evaluation", [plainest])]


def test_copies_are_found_within_and_across_splits(tmp_path):
    trained, held_out = table_of(64), table_of(32, 1)
    trained.tensors[0][50], held_out.tensors[0][7] = trained.tensors[0][3], trained.tensors[0][20]
    with recording(tmp_path):
        train(model := mlp(), DataLoader(trained, 16))
        with torch.no_grad():
            assert sum((model(x).argmax(1) == y).sum() for x, y in DataLoader(held_out, 10))
    found = review.all_copies(list(splits_at(tmp_path).values()))

    pairs = [(c.split.name, *c.split.samples["index"][c.rows], *c.other.samples["index"][c.other_rows]) for c in found]
    assert pairs == [("evaluation", 7, 20), ("train", 50, 3)]


def test_a_resumed_training_adds_to_its_samples(tmp_path):
    data, state = table_of(32), None
    for _ in range(2):
        with recording(tmp_path), warnings.catch_warnings(action="ignore"):
            model = mlp()
            model.load_state_dict(state or model.state_dict())
            train(model, DataLoader(data, 8), 2)
            state = model.state_dict()
    split = splits_at(tmp_path)["train"]
    assert (len(split), set(split.samples["visits"])) == (32, {4})
    assert split.visits["step"][split.visits["row"] == split.samples["index"].argmin()].tolist() == [0, 4, 8, 12]


def test_a_million_samples_take_bounded_room():
    collector, rng = (
        Collector(SplitInfo("train", "features", [2], True), 2**14, 2**20, Contents()),
        np.random.default_rng(0),
    )
    for step, indices in enumerate(np.arange(10**6).reshape(100, -1)):
        points = rng.random((len(indices), 2, 1), np.float32)
        identities = Identities(1, indices, hashing.mixed(indices))
        collector.add(SampleBatch(step, hashing.of_values(points[..., 0]), lambda _: dict, identities, points))
    split = collector.split()
    assert (len(split), split.info.unfollowed_visits) == (2**14, 10**6 - 2**14)
    assert len(recording_samples.encoded([split], 0)) < 2**20


def test_the_samples_stay_within_max_bytes_and_the_run_says_so(tmp_path):
    with recording(tmp_path, max_bytes=400_000):
        train(mlp(), DataLoader(table_of(4000), 100))
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.*")) < 400_000
    assert (
        f"Of train, only the first {len(splits_at(tmp_path)['train'])} samples are followed."
        in tensorlib.open(tmp_path).notes
    )


def test_a_damaged_table_is_named_and_is_no_all_clear(cli, tmp_path):
    with recording(tmp_path):
        train(mlp(), DataLoader(table_of(32), 8))
    (path,) = tmp_path.glob("samples/*")
    path.write_bytes(path.read_bytes()[:-40])
    answer = cli("check", tmp_path, "--json").json
    assert "Nothing wrong" not in answer["verdict"] and path.name in answer["passed_over"][0]


@pytest.mark.parametrize("seed", range(5))
def test_a_text_has_one_hash_however_it_is_padded(seed):
    rng = np.random.default_rng(seed)
    texts = [rng.integers(0, 3, rng.integers(1, 6)) for _ in range(200)]
    hashes = []
    for width in 6, 11:
        ids, is_real = rng.integers(0, 9, (200, width)), np.zeros((200, width), bool)
        for row, text in enumerate(texts):
            start = rng.integers(width - len(text))
            ids[row, start : start + len(text)], is_real[row, start : start + len(text)] = text, True
        hashes.append(hashing.of_tokens(ids, is_real).tolist())
    assert hashes[0] == hashes[1]
    assert len(set(hashes[0])) == len({tuple(text) for text in texts})


def test_folders_of_pictures_and_arrays_are_samples_too(tmp_path):
    pictures = np.random.default_rng(0).integers(0, 255, (5, 9, 12, 3), np.uint8)
    for name, picture in {"train/cat/a": 0, "train/cat/b": 1, "train/dog/c": 2, "val/cat/d": 3, "val/dog/e": 1}.items():
        (path := tmp_path / "pets" / f"{name}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pictures[picture]).save(path)
    (copies,) = review.all_copies(list(splits_at(tmp_path / "pets").values()))
    named = copies.split.path_of(copies.rows[0]), copies.other.path_of(copies.other_rows[0])
    assert (named, copies.have_other_labels.tolist()) == (("val/dog/e.png", "train/cat/b.png"), [True])

    x, y = (tensor.numpy() for tensor in table_of(30).tensors)
    logits, y[11] = 9 * np.eye(3)[y], (y[11] + 1) % 3
    save_all(tmp_path / "table", {"x_test": x, "y_test": y, "logits_test": logits})
    split = splits_at(tmp_path / "table")["test"]
    assert (split.index_of(review.suspects(split)[0]), split.samples["label"].tolist()) == (11, y.tolist())


def test_a_copied_file_is_found_under_augmentation_and_in_its_folder_alone(tmp_path):
    class Folder(Dataset):
        def __init__(self, name):
            self.paths = sorted(map(str, tmp_path.glob(f"pets/{name}/*/*.png")))

        def __len__(self):
            return len(self.paths)

        def __getitem__(self, index):
            return torch.from_numpy(np.array(Image.open(self.paths[index])).ravel()[:4] / 255).float() + torch.randn(
                4
            ), 0

    pictures = np.random.default_rng(0).integers(256, size=(60, 8, 8, 3), dtype="u1")
    pictures[[41, 44, 50]] = pictures[:3]
    for index, picture in enumerate(pictures):
        path = tmp_path / "pets" / ("train" if index < 40 else "val") / ("cat", "dog")[index // 10 % 2] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(path)
    with recording(tmp_path / "run"):
        train(model := mlp(), DataLoader(Folder("train"), 8), 2)
        with torch.no_grad():
            [model(x).argmax(1) == y for x, y in DataLoader(Folder("val"), 8)]

    for run in "run", "pets":
        (leak,) = [finding for finding in tensorlib.check(tmp_path / run) if finding.rule == "split-leak"]
        assert (leak.severity, leak.samples) == ("warning", [1, 4, 10])
        assert re.search(r"val/cat/41\.png is \S*train/cat/0\.png", leak.message)
