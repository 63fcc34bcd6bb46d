"""Files as people save them, scored without any flag, against scikit-learn."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter
from sklearn import metrics as reference

import tensorlib
from tests.support.files import save_all

rng = np.random.default_rng(0)


def field(*shape, axes=(-2, -1)):
    """Smooth along those axes, as pictures are."""
    values = gaussian_filter(rng.normal(size=shape), 3, axes=axes)
    return (values / values.std()).astype("f4")


def noisy(values, by=0.5):
    return (values + by * rng.normal(size=values.shape)).astype("f4")


def of_classes(wanted, predicted):
    return {"accuracy": reference.accuracy_score(wanted, predicted)}


def of_masks(wanted, predicted):
    wanted, predicted = np.ravel(wanted).astype(int), np.ravel(predicted).astype(int)
    miou = reference.jaccard_score(wanted, predicted, average="macro")
    return {"miou": miou, "pixel_accuracy": reference.accuracy_score(wanted, predicted)}


def of_depths(wanted, predicted):
    return {"abs_rel": reference.mean_absolute_percentage_error(wanted.ravel(), predicted.ravel())}


def of_numbers(wanted, predicted):
    functions = reference.mean_absolute_error, reference.root_mean_squared_error, reference.r2_score
    return {
        key: metric(wanted, predicted.astype("f8"))
        for key, metric in zip(("mae", "rmse", "r2"), functions, strict=True)
    }


def of_labels(wanted, predicted):
    f1 = {
        f"f1_{kind}": reference.f1_score(wanted, predicted, average=kind, zero_division=0)
        for kind in ("micro", "macro")
    }
    return of_classes(wanted, predicted) | f1


def of_tokens(logits, labels):
    loss = torch.nn.functional.cross_entropy(torch.tensor(logits).double().transpose(1, 2), torch.tensor(labels)).item()
    known = labels >= 0
    return of_classes(labels[known], logits.argmax(-1)[known]) | {"loss": loss, "perplexity": np.exp(loss)}


IDS = rng.integers(5, size=300)
LOGITS = noisy(2 * np.eye(5)[IDS], 1)
RIGHT = of_classes(IDS, LOGITS.argmax(1))
WORDS = np.array(["ant", "bee", "cow", "dog", "eel"])
HOT = (rng.random((300, 6)) < 0.3) * np.array([1, 1, 1, 1, 1, 0])
HOT_LOGITS = noisy(3.0 * HOT - 1.5, 1)
MAPS = field(6, 4, 48, 64)
MASKS, MAP_LOGITS = MAPS.argmax(1), noisy(MAPS)
FIGURES, GUESSED = MAPS[:, 0] > 0.5, MAP_LOGITS[:, 0] > 0.5
SMALL = MAPS[:, :, ::4, ::4]
ENLARGED = torch.nn.functional.interpolate(torch.tensor(SMALL), (48, 64), mode="bilinear").argmax(1).numpy()
VOLUMES = field(2, 3, 12, 24, 24, axes=(2, 3, 4))
VOXELS, VOXEL_LOGITS = VOLUMES.argmax(1), noisy(VOLUMES)
OF_VOXELS = of_masks(VOXELS, VOXEL_LOGITS.argmax(1))
MILLIMETRES = (3000 + 500 * MAPS[:, 0]).astype("u2")
DEPTHS, METRES = MILLIMETRES / 1000, noisy(MILLIMETRES / 1000, 0.1)
NUMBERS = rng.normal(50, 10, (300, 3)) * [1, 5, 0.1]
ESTIMATES = noisy(NUMBERS, 2)
TOKENS = rng.integers(50, size=(8, 20))
NEXT = noisy(4 * np.eye(50)[np.roll(TOKENS, -1, 1)], 1)
PADDED = np.where(np.arange(20) < 17, TOKENS, -100)
MASKED = np.where(np.arange(20) % 5 == 2, TOKENS, -100)
KNOWN = rng.random(HOT.shape) < 0.8
OF_KNOWN = {"f1_micro": reference.f1_score(HOT[KNOWN], HOT_LOGITS[KNOWN] > 0)}
POINTS = rng.uniform(10, 200, (50, 17, 3))
SERIES = rng.uniform(10, 60, (8, 96, 70))

CASES = {
    "from one": ({"labels": IDS + 1, "logits": LOGITS}, "classification", RIGHT),
    "ids from one": ({"y_true": IDS + 1, "y_pred": LOGITS.argmax(1)}, "classification", RIGHT),
    "words": ({"labels": WORDS[IDS], "logits": LOGITS}, "classification", RIGHT),
    "words on both sides": ({"y_true": WORDS[IDS], "y_pred": WORDS[LOGITS.argmax(1)]}, "classification", RIGHT),
    "words from pandas": ({"labels": WORDS[IDS].astype(object), "logits": LOGITS}, "classification", RIGHT),
    "one-hot": ({"y_test": np.eye(5)[IDS], "y_pred": LOGITS, "X_test": NUMBERS}, "classification", RIGHT),
    "smoothed": ({"labels": np.eye(5)[IDS] * 0.9 + 0.02, "logits": LOGITS}, "classification", RIGHT),
    "minus one and one": (
        {"y_test": np.where(IDS, -1, 1), "y_pred": np.where(LOGITS.argmax(1), -1, 1)},
        "classification",
        of_classes(IDS > 0, LOGITS.argmax(1) > 0),
    ),
    "small logits": (
        {"labels": np.ones(4), "logits": np.array([0.1, 0.2, 0.7, 0.9])},
        "classification",
        {"accuracy": 1},
    ),
    "two sets": (
        {"test_logits": LOGITS, "val_labels": IDS[::-1], "test_labels": IDS, "val_logits": -LOGITS},
        "classification",
        RIGHT,
    ),
    "beside the training set": ({"y_train": IDS[::-1], "y_test": IDS, "y_pred": LOGITS}, "classification", RIGHT),
    "logarithms": (
        {"y_true": HOT[:, 0], "log_probs": -np.logaddexp(0, -HOT_LOGITS[:, 0])},
        "classification",
        of_classes(HOT[:, 0], HOT_LOGITS[:, 0] > 0),
    ),
    "percentages": (
        {"y_true": HOT[:, 0], "y_prob": 100 / (1 + np.exp(-HOT_LOGITS[:, 0]))},
        "classification",
        of_classes(HOT[:, 0], HOT_LOGITS[:, 0] > 0),
    ),
    "multi-label of ±1": ({"y_true": 2 * HOT - 1, "y_pred": HOT_LOGITS}, "multilabel", of_labels(HOT, HOT_LOGITS > 0)),
    "missing labels": ({"labels": np.where(KNOWN, HOT, np.nan), "logits": HOT_LOGITS}, "multilabel", OF_KNOWN),
    "greys against ids": (
        {"gt_masks": (85 * MASKS).astype("u1"), "pred_masks": MAP_LOGITS.argmax(1)},
        "segmentation",
        of_masks(MASKS, MAP_LOGITS.argmax(1)),
    ),
    "a JPEG's blur": (
        {"gt_masks": np.abs(255 * FIGURES - np.abs(8 * MAPS[:, 1])).astype("u1"), "pred_masks": GUESSED.astype("u1")},
        "segmentation",
        of_masks(FIGURES, GUESSED),
    ),
    "multi-label": ({"labels": HOT, "logits": HOT_LOGITS}, "multilabel", of_labels(HOT, HOT_LOGITS > 0)),
    "multi-label chances": (
        {"y_true": HOT.astype("f4"), "y_pred": 1 / (1 + np.exp(-HOT_LOGITS))},
        "multilabel",
        of_labels(HOT, HOT_LOGITS > 0),
    ),
    "one number": (
        {"y_test": NUMBERS[:, 0], "y_pred": ESTIMATES[:, :1]},
        "regression",
        of_numbers(NUMBERS[:, 0], ESTIMATES[:, 0]),
    ),
    "ages": (
        {"target": NUMBERS[:, 0].astype(int), "preds": ESTIMATES[:, 0]},
        "regression",
        of_numbers(NUMBERS[:, 0].astype(int), ESTIMATES[:, 0]),
    ),
    "three numbers": ({"target": NUMBERS, "prediction": ESTIMATES}, "regression", of_numbers(NUMBERS, ESTIMATES)),
    "one mask": (
        {"target": MASKS[0], "prediction": MAP_LOGITS[0].argmax(0)},
        "segmentation",
        of_masks(MASKS[0], MAP_LOGITS[0].argmax(0)),
    ),
    "one mask's logits": (
        {"mask": MASKS[0], "logits": MAP_LOGITS[0]},
        "segmentation",
        of_masks(MASKS[0], MAP_LOGITS[0].argmax(0)),
    ),
    "one binary mask": (
        {"target": FIGURES[0], "prediction": GUESSED[0]},
        "segmentation",
        of_masks(FIGURES[0], GUESSED[0]),
    ),
    "0 and 255": (
        {"gt_masks": 255 * FIGURES.astype("u1"), "pred_masks": 255 * GUESSED.astype("u1")},
        "segmentation",
        of_masks(FIGURES, GUESSED),
    ),
    "255 against logits": (
        {"masks": 255 * FIGURES.astype("u1"), "logits": MAP_LOGITS[:, :1] - 0.5},
        "segmentation",
        of_masks(FIGURES, GUESSED),
    ),
    "float masks": (
        {"target": FIGURES.astype("f4"), "prediction": GUESSED[:, None].astype("f4")},
        "segmentation",
        of_masks(FIGURES, GUESSED),
    ),
    "small scores": ({"labels": MASKS, "logits": SMALL}, "segmentation", of_masks(MASKS, ENLARGED)),
    "small scores last": (
        {"labels": MASKS, "logits": SMALL.transpose(0, 2, 3, 1)},
        "segmentation",
        of_masks(MASKS, ENLARGED),
    ),
    "zero for unlabelled": (
        {"labels": np.where(FIGURES, 0, MASKS + 1), "logits": MAP_LOGITS},
        "segmentation",
        of_masks(MASKS[~FIGURES], MAP_LOGITS.argmax(1)[~FIGURES]),
    ),
    "volumes": ({"labels": VOXELS, "preds": VOXEL_LOGITS.argmax(1)}, "segmentation", OF_VOXELS),
    "volumes' logits": ({"labels": VOXELS[:, None], "logits": VOXEL_LOGITS}, "segmentation", OF_VOXELS),
    "one volume": (
        {"labels": VOXELS[0], "logits": VOXEL_LOGITS[0]},
        "segmentation",
        of_masks(VOXELS[0], VOXEL_LOGITS[0].argmax(0)),
    ),
    "one depth map": ({"target": DEPTHS[0], "prediction": METRES[0]}, "depth", of_depths(DEPTHS[0], METRES[0])),
    "millimetres": ({"depth": MILLIMETRES, "pred": METRES, "rgb": MAPS[:, :3]}, "depth", of_depths(DEPTHS, METRES)),
    "pictures": ({"target": MAPS[:, :3], "output": MAPS[:, :3] + 1}, "image", {"mae": 1}),
    "three sentiments": (
        {"y_true": IDS % 3 - 1, "y_pred": LOGITS.argmax(1) % 3 - 1},
        "classification",
        of_classes(IDS % 3, LOGITS.argmax(1) % 3),
    ),
    "digits as text": (
        {"labels": (3 * IDS).astype(str), "logits": np.eye(13)[3 * IDS] * 9},
        "classification",
        {"accuracy": 1},
    ),
    "greys": (
        {"gt_masks": (MASKS * 85).astype("u1"), "pred_masks": (MASKS.clip(0, 2) * 85).astype("u1")},
        "segmentation",
        of_masks(MASKS, MASKS.clip(0, 2)),
    ),
    "bytes and shares": (
        {"target": (MAPS[:, :3] * 9 + 99).astype("u1"), "output": (MAPS[:, :3] * 9 + 99).astype("u1") / 255},
        "image",
        {"mae": 0},
    ),
    "numbered batches": (
        {f"{end}_{at}": values[at::3] for end, values in (("pred", LOGITS), ("gt", IDS)) for at in range(3)},
        "classification",
        RIGHT,
    ),
    "padded tags": (
        {"labels": TOKENS * (PADDED >= 0), "attention_mask": PADDED >= 0, "logits": 9 * np.eye(50)[TOKENS]},
        "tokens",
        {"accuracy": 1},
    ),
    "causal": ({"labels": PADDED, "logits": NEXT}, "tokens", of_tokens(NEXT[:, :-1], PADDED[:, 1:])),
    "already shifted": (
        {"labels": PADDED[:, 1:], "logits": NEXT[:, :-1]},
        "tokens",
        of_tokens(NEXT[:, :-1], PADDED[:, 1:]),
    ),
    "untrained": (
        {"labels": PADDED, "input_ids": TOKENS, "logits": NEXT[::-1]},
        "tokens",
        of_tokens(NEXT[::-1, :-1].copy(), PADDED[:, 1:]),
    ),
    "masked": ({"labels": MASKED, "logits": NEXT}, "tokens", of_tokens(NEXT, MASKED)),
}


def assert_scored(result, task, expected):
    assert result.status == 0, result.err
    assert result.json["task"] == task
    assert {key: result.json["metrics"][key] for key in expected} == pytest.approx(expected, rel=1e-5, abs=1e-9)


@pytest.mark.parametrize("case", CASES)
def test_without_flags(case, cli, tmp_path):
    arrays, task, expected = CASES[case]
    for name, array in arrays.items():
        np.save(tmp_path / name, array)
    assert_scored(cli("score", tmp_path, "--json"), task, expected)


@pytest.mark.parametrize(
    ("arrays", "flags", "task", "expected"),
    [
        (
            {"labels": np.ones(3), "output": np.array([0.1, 0.3, 0.6])},
            ["--scores", "logits"],
            "classification",
            {"accuracy": 1},
        ),
        ({"y_val": IDS[::-1], "y_test": IDS, "y_pred": LOGITS}, ["--target", "y_test"], "classification", RIGHT),
        (
            {"labels": IDS + 1, "logits": np.pad(LOGITS, ((0, 0), (0, 1)), constant_values=-9)},
            ["--first-label", "1"],
            "classification",
            RIGHT,
        ),
        (
            {"labels": PADDED, "logits": NEXT[::-1]},
            ["--shift", "1"],
            "tokens",
            of_tokens(NEXT[::-1, :-1].copy(), PADDED[:, 1:]),
        ),
        (
            {"depth": (DEPTHS * 256).astype("u2"), "pred": METRES},
            ["--depth-scale", "256"],
            "depth",
            of_depths((DEPTHS * 256).astype("u2") / 256, METRES),
        ),
        (
            {"y_true": IDS * 40, "y_pred": IDS * 40 + 1 + IDS % 2},
            ["--task", "regression"],
            "regression",
            of_numbers(IDS * 40, IDS * 40 + 1 + IDS % 2),
        ),
        ({"labels": np.where(KNOWN, HOT, -1), "logits": HOT_LOGITS}, ["--task", "multilabel"], "multilabel", OF_KNOWN),
        ({"targets": POINTS, "preds": POINTS + 1}, ["--task", "regression"], "regression", {"mae": 1}),
        ({"true": SERIES, "pred": SERIES + 1}, ["--task", "regression"], "regression", {"mae": 1}),
        (
            {"labels": HOT[:, 0], "output": 100 / (1 + np.exp(-HOT_LOGITS[:, 0]))},
            ["--scores", "probabilities"],
            "classification",
            of_classes(HOT[:, 0], HOT_LOGITS[:, 0] > 0),
        ),
        ({"target": DEPTHS / 9, "prediction": METRES / 9}, ["--task", "depth"], "depth", of_depths(DEPTHS, METRES)),
    ],
)
def test_what_nothing_decides_is_asked(arrays, flags, task, expected, cli, tmp_path):
    result = cli("score", save_all(tmp_path, arrays))
    assert (result.status, result.out, " ".join(flags) in result.err) == (2, "", True)
    assert_scored(cli("score", tmp_path, "--json", *flags), task, expected)


def test_the_score_says_what_it_is_of(cli, tmp_path):
    save_all(tmp_path, {"labels": np.where(FIGURES, 255, MASKS), "logits": SMALL})
    lines = cli("score", tmp_path).out.splitlines()
    assert lines[0] == "logits against labels, as segmentation: 6 samples; the label 255 is ignored."
    assert "enlarged" in lines[1]


def test_a_file_of_classes_numbers_the_words(cli, tmp_path):
    np.savez(tmp_path / "test.npz", labels=WORDS[::-1][IDS], logits=LOGITS)
    (tmp_path / "classes.txt").write_text("\n".join(WORDS[::-1]))
    assert_scored(cli("score", tmp_path, "--json"), "classification", RIGHT)


def test_words_that_cant_be_numbered_are_refused(cli, tmp_path):
    np.savez(tmp_path / "test.npz", labels=WORDS[IDS.clip(1)], logits=LOGITS)
    assert "classes.txt" in cli("score", tmp_path).err


@pytest.mark.parametrize("names", [WORDS, np.arange(5)])
def test_columns_of_a_table(names, cli, tmp_path):
    pd.DataFrame({"y_true": names[IDS], "y_pred": names[LOGITS.argmax(1)]}).to_csv(tmp_path / "out.csv", index=False)
    assert_scored(cli("score", tmp_path, "--json"), "classification", RIGHT)


@pytest.mark.parametrize("stem", ["{:04}", "{}", "case_{}"])
def test_a_file_for_each_sample(stem, cli, tmp_path):
    ends = {"images": MAPS[:, :3], "labels": MASKS, "preds": MAP_LOGITS}
    save_all(
        tmp_path, {f"{end}/{stem.format(at)}": array for end, parts in ends.items() for at, array in enumerate(parts)}
    )
    assert tensorlib.open(tmp_path).steps() == []
    assert_scored(cli("score", tmp_path, "--json"), "segmentation", of_masks(MASKS, MAP_LOGITS.argmax(1)))

    (tmp_path / f"preds/{stem.format(2)}.npy").rename(tmp_path / f"preds/{stem.format(9)}.npy")
    assert "--pair-by name or --pair-by order" in cli("score", tmp_path).err


def test_masks_of_different_sizes(cli, tmp_path):
    ends = {"masks": FIGURES, "predictions": GUESSED}
    cut = {end: [array[: 30 + at] for at, array in enumerate(parts)] for end, parts in ends.items()}
    for end, parts in cut.items():
        (tmp_path / end).mkdir()
        for at, array in enumerate(parts):
            Image.fromarray(255 * array.astype("u1")).save(tmp_path / end / f"{at:03}.png")
    assert_scored(cli("score", tmp_path, "--json"), "segmentation", of_masks(*map(np.concatenate, cut.values())))


@pytest.mark.parametrize("steps", [(0, 1, 2), (100, 200, 300)])
def test_numbered_batches_are_still_steps(steps, tmp_path):
    save_all(
        tmp_path, {f"{end}/{step:06}": array for end, array in (("logits", LOGITS), ("labels", IDS)) for step in steps}
    )
    assert tensorlib.open(tmp_path).steps() == list(steps)


def test_a_large_set_is_scored_in_pieces(cli, tmp_path):
    labels, logits = rng.integers(1000, size=5000), rng.standard_normal((5000, 1000), np.float32)
    logits[np.arange(5000), labels] += 3
    save_all(tmp_path, {"labels": labels, "logits": np.asfortranarray(logits)})
    assert_scored(cli("score", tmp_path, "--json"), "classification", of_classes(labels, logits.argmax(1)))


def test_an_archive_for_each_sample(cli, tmp_path):
    for at, (mask, logits) in enumerate(zip(MASKS, MAP_LOGITS, strict=True)):
        np.savez(tmp_path / f"{at:04}.npz", mask=mask, pred=logits.argmax(0))
    assert_scored(cli("score", tmp_path, "--json"), "segmentation", of_masks(MASKS, MAP_LOGITS.argmax(1)))


@pytest.mark.parametrize("form", [lambda values: list(torch.tensor(values).split(64)), lambda values: values.tolist()])
def test_lists_in_a_checkpoint(form, cli, tmp_path):
    torch.save({"logits": form(LOGITS), "labels": form(IDS)}, tmp_path / "out.pt")
    assert_scored(cli("score", tmp_path / "out.pt", "--json"), "classification", RIGHT)


def test_ids_that_would_give_a_plausible_score_are_refused(cli, tmp_path):
    colours = np.array([[0, 0, 0], [128, 0, 0], [0, 128, 0], [128, 128, 0]], "u1")
    assert (
        "colours"
        in cli("score", save_all(tmp_path / "a", {"gt_masks": colours[MASKS], "pred_masks": colours[MASKS]})).err
    )
    assert "top 5" in cli("score", save_all(tmp_path / "b", {"labels": IDS, "preds": np.argsort(-LOGITS)})).err


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"labels": 0.05 + 0.9 * HOT[:, 0], "logits": HOT_LOGITS[:, 0]}, "smoothed labels"),
        ({"y_test": IDS % 3 + 1.0, "y_pred": noisy(IDS % 3 + 1.0)[:, None] + [-1, 0, 1]}, "quantiles"),
    ],
)
def test_what_only_looks_like_a_task_is_refused(arrays, cause, cli, tmp_path):
    result = cli("score", save_all(tmp_path, arrays))
    assert (result.status, cause in result.err) == (2, True)


@pytest.mark.parametrize("ids", [np.arange(300), [f"{at}.png" for at in range(300)]])
def test_tables_are_joined_by_their_ids(ids, cli, tmp_path):
    pd.DataFrame({"id": ids, "y_true": IDS}).to_csv(tmp_path / "solution.csv", index=False)
    guesses = pd.DataFrame({"id": ids, "y_pred": LOGITS.argmax(1)})
    guesses.to_csv(tmp_path / "submission.csv", index=False)
    flags = ["--json", "--target", "solution/y_true", "--prediction", "submission/y_pred"]
    assert_scored(cli("score", tmp_path, *flags), "classification", RIGHT)
    guesses[::-1].to_csv(tmp_path / "submission.csv", index=False)
    assert_scored(cli("score", tmp_path, "--json"), "classification", RIGHT)
    guesses[:7:-1].to_csv(tmp_path / "submission.csv", index=False)
    result = cli("score", tmp_path, "--json")
    assert_scored(result, "classification", of_classes(IDS[8:], LOGITS.argmax(1)[8:]))
    assert "8 rows of solution/y_true" in " ".join(result.json["notes"])
