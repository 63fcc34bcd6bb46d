"""One set of samples, in many layouts, gives one score."""

import csv
import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import jaccard_score

import tensorlib
from tensorlib.analysis.predictions.scoring_inputs import ScoringOptions
from tensorlib.figures import prediction_figures
from tensorlib.figures.panels import DisplayOptions, ScoredBatch
from tensorlib.figures.render import plain_text
from tensorlib.semantics.fields import fields_among
from tensorlib.semantics.triplets import triplets_among

rng = np.random.default_rng(0)
TARGETS = rng.integers(4, size=(12, 3, 4)).repeat(8, 1).repeat(8, 2).astype("u1")
PREDICTIONS = np.where(rng.random(TARGETS.shape) < np.linspace(0, 0.5, 12)[:, None, None], 0, TARGETS).astype("u1")
INPUTS = np.broadcast_to(np.arange(12, dtype="u1")[:, None, None, None] * 20, (12, 24, 32, 3))

WORDS = [
    ["target", "targets", "gt", "label", "labels", "mask", "masks", "ground_truth", "y_true", "gtFine_labelIds"],
    ["pred", "preds", "prediction", "predictions", "y_pred", "pred_mask", "predicted_labels", "output"],
    ["image", "images", "input", "img", "rgb"],
]
IDS = [
    [str(number) for number in range(12)],
    [f"{3 * number + number % 2:06}" for number in range(12)],
    [f"frankfurt_000000_{number:06}" for number in range(12)],
    [f"{city}_{number}" for city in ("bremen", "cranky", "ulm") for number in range(4)],
    "ant bee cow dog eel fox gnu hen ibis jay kiwi lynx".split(),
    [rng.bytes(5).hex() for _ in range(12)],
]
LAYOUTS = [
    "{word}/{id}",
    "{word}_{id}",
    "{id}_{word}",
    "{id}/{word}",
    "case_{id}/{word}",
    "{id}/{id}-{word}",
    "out/{word}/{word}.{id}",
    "{word}/img_{id}",
]


def write(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array).save(path) if path.suffix == ".png" else np.save(path, array)


def write_all(folder, names, arrays, suffix=".npy"):
    for name, array in zip(names, arrays, strict=False):
        write(folder / f"{name}{suffix}", array)


def miou(kept=slice(None)):
    return pytest.approx(jaccard_score(TARGETS[kept].ravel(), PREDICTIONS[kept].ravel(), average="macro"))


@pytest.mark.parametrize("seed", range(120))
def test_any_layout(seed, cli, tmp_path):
    rng = np.random.default_rng(seed)
    layout, ids = LAYOUTS[seed % len(LAYOUTS)], IDS[rng.integers(len(IDS))]
    for words, arrays in zip(WORDS, (TARGETS, PREDICTIONS, INPUTS), strict=True):
        word, suffix = rng.choice(words), rng.choice([".npy", ".png"])
        write_all(tmp_path / "run", [layout.format(word=word, id=sample) for sample in ids], arrays, suffix)
    result = cli("score", tmp_path / "run", "--json")
    assert result.status == 0, (result.err, *sorted(path.name for path in tmp_path.rglob(f"*{ids[1]}*")))
    assert (result.json["samples"], result.json["metrics"]["miou"]) == (12, miou())

    run = tensorlib.open(tmp_path / "run")
    fields = fields_among(run, run.tensors())
    triplet = triplets_among(fields)[0]
    resolved = ScoredBatch(run, triplet, fields[triplet.prediction].listed, ScoringOptions(), DisplayOptions()).resolved
    inputs = [file.data.read() for file in resolved.input.files]
    for sample, given in enumerate(inputs):
        original = int(given[0, 0, 0]) // 20
        assert ids[original] in resolved.sample_name(sample)
        assert (resolved.target.read_sample(sample) == TARGETS[original]).all()


def test_a_file_without_a_partner_is_named(cli, tmp_path):
    write_all(tmp_path, [f"gt_{number}" for number in range(12)], TARGETS)
    write_all(tmp_path, [f"pred_{number}" for number in range(10)], PREDICTIONS)
    (tmp_path / "pred_11.npy").write_bytes(b"")
    found = cli("score", tmp_path, "--json").json
    assert found["metrics"]["miou"] == miou(slice(10))
    assert found["notes"][1:] == [
        "Left out, for lack of a partner: 2 files of gt_* (gt_10, gt_11).",
        "Couldn't be read: pred_11.npy.",
    ]


def test_numbers_that_are_off_by_one_are_a_question(cli, tmp_path):
    write_all(tmp_path, [f"gt_{number + 1}" for number in range(12)], TARGETS)
    write_all(tmp_path, [f"pred_{number}" for number in range(12)], PREDICTIONS)
    assert "--pair-by name or --pair-by order" in cli("score", tmp_path).err
    assert cli("score", tmp_path, "--pair-by", "order", "--json").json["metrics"]["miou"] == miou()


def test_two_models_are_two_predictions_and_a_pattern_gathers_what_no_word_does(cli, tmp_path):
    for name, arrays in {
        "gt/{}": TARGETS,
        "pred/fcn_{}": PREDICTIONS,
        "pred/unet_{}": TARGETS,
        "b{}x": PREDICTIONS,
    }.items():
        write_all(tmp_path, map(name.format, range(12)), arrays)
    found = cli("score", tmp_path, "--json").json
    assert (found["prediction"], found["metrics"]["miou"], "pred/unet_*" in found["notes"][-1]) == (
        "pred/fcn_*",
        miou(),
        True,
    )
    assert cli("score", tmp_path, "--prediction", "b*", "--json").json["metrics"]["miou"] == miou()
    assert cli("score", tmp_path, "--prediction", "pred/fcn_3", "--json").json["metrics"]["miou"] == miou(3)


def test_a_depth_is_never_scored_against_a_mask(cli, tmp_path):
    depth = rng.uniform(1, 9, TARGETS.shape)
    write_all(tmp_path, ["gt_masks", "pred_masks", "pred_depth"], [TARGETS, PREDICTIONS, depth * 1.1])
    assert cli("score", tmp_path, "--prediction", "pred_depth").status == 2
    write(tmp_path / "depth.npy", depth)
    assert cli("score", tmp_path, "--prediction", "pred_depth", "--json").json["metrics"]["abs_rel"] == pytest.approx(
        0.1
    )


def test_files_of_two_quantities_are_a_question(cli, tmp_path):
    ages, heights = rng.normal(size=(2, 50))
    write_all(tmp_path, ["true_age", "true_height", "pred_age", "pred_height"], [ages, heights, ages + 1, heights + 2])
    assert "or separate predictions" in cli("score", tmp_path).err
    assert cli("score", tmp_path, "--prediction", "pred_height", "--json").json["metrics"]["mae"] == pytest.approx(2)


TRUE, GUESSED = np.arange(20) % 3, np.where(np.arange(20) < 16, np.arange(20) % 3, np.arange(1, 21) % 3)
ANIMALS = np.array(["owl", "cat", "dog"])


@pytest.mark.parametrize("file", ["results.csv", "predictions.csv", "labels.csv", "output.jsonl"])
@pytest.mark.parametrize(
    "columns",
    [
        {"y_true": TRUE, "y_pred": GUESSED},
        {"predicted_label": GUESSED, "label": TRUE, "confidence": 0.9, "probability": np.linspace(0, 1, 20)},
        {"Actual": ANIMALS[TRUE], "Predicted": ANIMALS[GUESSED]},
        {"label": ANIMALS[TRUE]} | {f"prob_{name}": 0.1 + 0.7 * (at == GUESSED) for at, name in enumerate(ANIMALS)},
    ],
)
def test_a_table_is_its_columns(file, columns, cli, tmp_path):
    table = pd.DataFrame({"file": [f"={number}.png" for number in range(20)], **columns})
    table.to_csv(tmp_path / file, index=False) if file.endswith("csv") else table.to_json(
        tmp_path / file, orient="records", lines=True
    )
    assert [cli("score", path, "--json").json["metrics"] for path in (tmp_path, tmp_path / file)] == [
        {"accuracy": 0.8}
    ] * 2

    run = tensorlib.open(tmp_path)
    fields = fields_among(run, run.tensors())
    triplet = triplets_among(fields)[0]
    found = prediction_figures.scored(run, triplet, fields[triplet.prediction].listed, ScoringOptions())
    saved = plain_text.as_csv(list(prediction_figures.sample_scores(found, found.scores).rows())).decode("utf-8-sig")
    assert [row["name"] for row in csv.DictReader(io.StringIO(saved))] == [f"'{name}" for name in table["file"]]


def test_lists_of_tags_are_several_labels(cli, tmp_path):
    rows = {"true_tags": [["a", "b"], ["c"], []], "pred_tags": [["b", "a"], ["a", "c"], []]}
    pd.DataFrame(rows).to_json(tmp_path / "out.jsonl", orient="records", lines=True)
    metrics = cli("score", tmp_path, "--json").json["metrics"]
    assert (metrics["accuracy"], metrics["f1_micro"]) == pytest.approx((2 / 3, 6 / 7))


def test_masks_that_were_saved_as_colour_pictures(cli, tmp_path):
    for name, masks in {"{}": TARGETS, "pred_{}": PREDICTIONS}.items():
        pictures = np.repeat(255 * (masks[..., None] > 0).astype("u1"), 3, -1)
        write_all(tmp_path / "saved_images", map(name.format, range(12)), pictures, ".png")
    expected = jaccard_score(TARGETS.ravel() > 0, PREDICTIONS.ravel() > 0, average="macro")
    assert cli("score", tmp_path / "saved_images", "--json").json["metrics"]["miou"] == pytest.approx(expected)


LABELS = rng.integers(4, size=40)
LOGITS = rng.normal(size=(40, 4)) + 1.5 * np.eye(4)[LABELS]
ANSWERS, SHUFFLED, ROWS = LOGITS.argmax(1), rng.permutation(40), np.arange(40)
ACCURACY = np.mean(ANSWERS == LABELS)
ANIMALS = np.array(["dog", "None", "bird", "ant"])


@pytest.mark.parametrize(
    "ids",
    [
        {"patient": [f"p{row}" for row in ROWS]},
        {"subject": ROWS + 100},
        {"id": ROWS + 1234567890123456789},
        {"user_id": ROWS // 5, "item_id": ROWS % 5},
    ],
    ids=lambda ids: next(iter(ids)),
)
def test_two_tables_are_joined_on_what_tells_their_rows_apart(cli, tmp_path, ids):
    pd.DataFrame(ids | {"label": LABELS}).to_csv(tmp_path / "labels.csv", index=False)
    pd.DataFrame(ids | {"pred": ANSWERS}).iloc[SHUFFLED].to_csv(tmp_path / "predictions.csv", index=False)
    assert cli("score", tmp_path, "--json").json["metrics"]["accuracy"] == ACCURACY


def test_an_index_in_another_order_is_asked_about(cli, tmp_path):
    pd.DataFrame({"label": LABELS}).to_csv(tmp_path / "labels.csv")
    pd.DataFrame({"pred": ANSWERS}).iloc[SHUFFLED].to_csv(tmp_path / "predictions.csv")
    assert "index in different orders" in cli("score", tmp_path).err
    assert cli("score", tmp_path, "--pair-by", "name", "--json").json["metrics"]["accuracy"] == ACCURACY


@pytest.mark.parametrize(
    "columns",
    [
        {"label": LABELS, **{f"prob_{at}": LOGITS[:, at] for at in (3, 1, 0, 2)}},
        {"label": 2 * LABELS + 3, **{f"prob_{2 * at + 3}": LOGITS[:, at] for at in range(4)}},
        {"label": ANIMALS[LABELS], **dict(zip(ANIMALS, LOGITS.T, strict=True))},
        {"y_true": LABELS, "pred_1": ANSWERS, "pred_2": LABELS[::-1]},
        {"y_true": ANIMALS[LABELS], "y_pred": ANIMALS[ANSWERS]},
        {"true": LABELS, "label": ANSWERS, "score": LOGITS.max(1)},
        {"label": LABELS, "logits": LOGITS.tolist()},
    ],
    ids=["unsorted", "gaps", "named by class", "two models", "a class called None", "a pipeline's", "lists in cells"],
)
def test_columns_of_predictions_as_people_name_them(cli, tmp_path, columns):
    pd.DataFrame(columns).to_csv(tmp_path / "results.csv", index=False)
    assert cli("score", tmp_path / "results.csv", "--json").json["metrics"]["accuracy"] == ACCURACY


def test_splits_in_one_table_are_not_scored_together_unasked(cli, tmp_path):
    table = {"split": ["train"] * 40 + ["test"] * 40, "y_true": [*LABELS] * 2, "y_pred": [*LABELS, *ANSWERS]}
    pd.DataFrame(table).to_csv(path := tmp_path / "results.csv", index=False)
    assert "--where split=train or --where split=test or --where split=all" in cli("score", path).err
    for where, expected in {"split=test": ACCURACY, "split=all": (1 + ACCURACY) / 2}.items():
        assert cli("score", path, "--where", where, "--json").json["metrics"]["accuracy"] == pytest.approx(expected)


@pytest.mark.parametrize("summaries", [{"": np.sum}, {"": np.mean}, {"mean": np.mean, "std": np.std}])
def test_prices_with_summaries_beneath_them(cli, tmp_path, summaries):
    actual, predicted = (5000 + 900 * LOGITS.T[:2]).round(2)
    table = {"id": [*(f"house {row}" for row in ROWS), *summaries]}
    for name, prices in {"actual": actual, "predicted": predicted}.items():
        table[name] = [f"${price:,.2f}" for price in (*prices, *(summary(prices) for summary in summaries.values()))]
    pd.DataFrame(table).to_csv(path := tmp_path / "results.csv", index=False)
    assert cli("score", path, "--json").json["metrics"]["mae"] == pytest.approx(np.abs(actual - predicted).mean())


@pytest.mark.parametrize("orient", ["columns", "split", "records"])
def test_a_table_in_each_of_pandas_forms_of_json(cli, tmp_path, orient):
    pd.DataFrame({"label": LABELS, "pred": ANSWERS}).to_json(tmp_path / "p.json", orient=orient)
    assert cli("score", tmp_path / "p.json", "--json").json["metrics"]["accuracy"] == ACCURACY


def test_batches_beside_one_stack_of_labels(cli, tmp_path):
    np.save(tmp_path / "labels.npy", LABELS)
    for at, batch in enumerate(np.array_split(LOGITS, 12)):
        np.save(tmp_path / f"logits_batch{at}.npy", batch)
    assert cli("score", tmp_path, "--json").json["metrics"]["accuracy"] == ACCURACY


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("y_true,y_pred\n", "holds no table"),
        ("id,y_true,y_pred\na,1,oops\nb,2,2\nc,3,1\nd,1,1\n", "Line 2 of"),
        ("y_true,y_pred\ncat,Cat\ndog,Dog\n", "no label in common"),
    ],
)
def test_a_table_that_is_refused_with_its_cause(cli, tmp_path, text, cause):
    (tmp_path / "results.csv").write_text(text)
    assert cause in cli("score", tmp_path / "results.csv").err


def test_too_few_class_names_are_refused():
    run = tensorlib.open({"logits": LOGITS, "labels": LABELS})
    triplet = triplets_among(fields_among(run, run.tensors()))[0]
    with pytest.raises(tensorlib.TensorlibError, match="3 class names for 4 classes"):
        prediction_figures.scored(run, triplet, run.tensor("logits"), ScoringOptions(class_names=("a", "b", "c")))
