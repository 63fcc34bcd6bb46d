"""Boxes in every form that people keep them in, scored against pycocotools."""

import contextlib
import io
import json

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import nn
from torch.utils.data import DataLoader

import tensorlib
from tensorlib.analysis.detection import scenes
from tensorlib.core.selection import Selection
from tensorlib.figures import colours, finding_figures
from tests.support.files import save_all
from tests.support.pages import opened, text_of
from tests.support.training import recording

WIDTH, HEIGHT = 120, 80


def scene(seed, pictures=12, crowds=0.0):
    """Boxes in COCO's form. Their numbers are coarse, so that overlaps and scores tie."""
    random, truths, results = np.random.default_rng(seed), [], []
    for image in range(pictures):
        for _ in range(random.integers(0, 5)):
            box = np.append(random.integers(2, 12, 2) * 4, random.integers(2, 7, 2) * 4)
            place = {"image_id": image, "category_id": int(random.integers(3))}
            truths.append(place | {"bbox": box.tolist(), "iscrowd": int(random.random() < crowds)})
            for _ in range(random.integers(0, 4)):
                label = place["category_id"] if random.random() < 0.8 else int(random.integers(4))
                moved = (box + random.integers(-1, 2, 4) * 2).tolist()
                results.append(place | {"category_id": label, "bbox": moved, "score": int(random.integers(1, 20)) / 20})
    annotations = {
        "images": [{"id": i, "file_name": f"scan_{i}x.png", "width": WIDTH, "height": HEIGHT} for i in range(pictures)],
        "annotations": [row | {"id": i + 1, "area": row["bbox"][2] * row["bbox"][3]} for i, row in enumerate(truths)],
        "categories": [{"id": label, "name": name} for label, name in enumerate(["cat", "dog", "owl", "elk"])],
    }
    return annotations, results


def reference(annotations, results):
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = {"info": {}} | annotations
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes([dict(row) for row in results]), "bbox")
        evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    return pytest.approx(dict(zip(["map", "map50", "map75"], evaluation.stats, strict=False)), abs=1e-9)


def as_coco(folder, annotations, results, encoding="utf-8"):
    (folder / "truth.json").write_text(json.dumps(annotations), encoding)
    (folder / "found.json").write_text(json.dumps(results, indent=2), encoding, newline="\r\n")


def with_pictures(folder, annotations):
    (folder / "images").mkdir()
    for image in annotations["images"]:
        Image.new("RGB", (WIDTH, HEIGHT), "navy").save(folder / "images" / image["file_name"])


def in_form(rows, form, scale=1):
    x, y, w, h = np.array([row["bbox"] for row in rows], float).reshape(-1, 4).T
    return (
        np.stack({"xyxy": (x, y, x + w, y + h), "xywh": (x, y, w, h), "cxcywh": (x + w / 2, y + h / 2, w, h)}[form], 1)
        / scale
    )


def column(rows, key):
    return np.array([row[key] for row in rows])


@pytest.mark.parametrize(("seed", "encoding"), [(0, "utf-8"), (1, "utf-8-sig"), (2, "utf-16"), (3, "utf-8")])
def test_coco_s_files_get_pycocotools_scores(seed, encoding, cli, tmp_path):
    annotations, results = scene(seed, 40, crowds=0.15)
    results += [
        results[0] | {"score": 1 - index / 1000, "bbox": [index, 0, 9, 9]} for index in range(110 * (seed == 3))
    ]
    as_coco(tmp_path, annotations, results, encoding)
    named = cli(
        "score", tmp_path, "--task", "detection", "--target", "truth.json", "--prediction", "found.json", "--json"
    )

    assert named.json["metrics"] == reference(annotations, results)
    assert cli("score", tmp_path, "--json").json == named.json
    assert tensorlib.check(tmp_path) == []
    cli("export", tmp_path, "--format", "html", "--out", tmp_path / "out")
    assert f"The mAP is {named.json['metrics']['map']:.4g}." in next(tmp_path.glob("out/*.html")).read_text()


@pytest.mark.parametrize("form", ["xyxy", "xywh", "cxcywh"])
@pytest.mark.parametrize("layout", ["flat", "padded", "files"])
@pytest.mark.parametrize("scale", [1, 128])
def test_arrays_in_any_form_score_alike(form, layout, scale, cli, tmp_path):
    annotations, results = scene(5, 30)
    for row in (*annotations["annotations"], *results):  # Some touch the edge, as centres with that size couldn't.
        row["bbox"][0] *= row["image_id"] % 2
    arrays = {}
    for side, rows in ("gt", annotations["annotations"]), ("pred", results):
        columns = {"boxes": in_form(rows, form, scale), "labels": column(rows, "category_id")}
        columns |= {"scores": column(rows, "score")} if side == "pred" else {}
        ids = column(rows, "image_id")
        for name, values in columns.items():
            padded = np.full((30, 16, *values.shape[1:]), -1.0)
            for image in range(30):
                padded[image, : np.sum(ids == image)] = values[ids == image]
            arrays |= {
                "flat": {f"{side}_{name}": values, f"{side}_image_ids": ids},
                "padded": {f"{side}_{name}": padded},
                "files": {f"{side}/{image}/{name}": values[ids == image] for image in range(30)},
            }[layout]
    np.savez(tmp_path / "boxes.npz", **arrays)
    assert cli("score", tmp_path / "boxes.npz", "--json").json["metrics"] == reference(annotations, results)


def test_yolo_s_files_beside_their_pictures(cli, tmp_path):
    annotations, results = scene(6)
    for row in results:
        row["bbox"] = [
            number + 0.3 for number in row["bbox"]
        ]  # Rounding to shares would decide an overlap of one half.
    with_pictures(tmp_path, annotations)
    (tmp_path / "data.yaml").write_text("names: [cat, dog, owl, elk]")
    for folder, rows in ("labels", annotations["annotations"]), ("runs/detect/labels", results):
        (tmp_path / folder).mkdir(parents=True)
        for image in range(12):
            of_image = [row for row in rows if row["image_id"] == image]
            shares = in_form(of_image, "cxcywh", (WIDTH, HEIGHT) * 2)
            lines = [
                [row["category_id"], *box, *filter(None, [row.get("score")])]
                for row, box in zip(of_image, shares, strict=True)
            ]
            (tmp_path / folder / f"scan_{image}x.txt").write_text(
                "".join(" ".join(map(str, line)) + "\n" for line in lines)
            )

    assert cli("score", tmp_path, "--json").json["metrics"] == reference(annotations, results)
    assert tensorlib.check(tmp_path) == []


def test_an_open_form_is_asked_about_and_unknown_pictures_are_refused(cli, tmp_path):
    save_all(
        tmp_path / "arrays", {"gt_boxes": np.array([[20.0, 20, 30, 30]]), "pred_boxes": np.array([[20.0, 20, 30, 27]])}
    )
    annotations, results = scene(0)
    as_coco(tmp_path, annotations, [results[0] | {"image_id": 99}])

    assert "Pass --boxes xyxy or --boxes xywh or --boxes cxcywh" in cli("score", tmp_path / "arrays").err
    # The boxes overlap by 0.7 as corners and by 0.9 with sizes.
    assert [
        cli("score", tmp_path / "arrays", "--boxes", form, "--json").json["metrics"]["map75"]
        for form in ("xyxy", "xywh")
    ] == pytest.approx([0, 1])
    assert (
        "the pictures 99, which truth/boxes lacks"
        in cli("score", tmp_path, "--target", "truth.json", "--prediction", "found.json").err
    )


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda x, y, w, h: [x, y, -w, h], "inverted or empty"),
        (lambda x, y, w, h: [3 * x, 3 * y, 3 * w, 3 * h], "outside the picture"),
        (lambda x, y, w, h: [x, y, x + w, y + h], "They would fit as two corners"),
        (lambda x, y, w, h: [x / WIDTH, y / HEIGHT, w / WIDTH, h / HEIGHT], "where pixels are expected"),
    ],
)
def test_faulty_boxes_are_bad_labels(spoil, words, tmp_path):
    annotations, results = scene(1, 30)
    for row in annotations["annotations"]:
        row["bbox"] = spoil(*row["bbox"])
    as_coco(tmp_path, annotations, results)
    (finding,) = tensorlib.check(run := tensorlib.open(tmp_path))

    assert (finding.rule, finding.severity, words in f"{finding.message} {finding.advice}") == (
        "bad-labels",
        "warning",
        True,
    )
    assert len(finding_figures.proof_figure(Selection(run), finding).cards) == 6


@pytest.mark.slow
@pytest.mark.usefixtures("started_plainly")
def test_the_page_marks_each_kind_of_mistake_worst_first(tmp_path):
    annotations, _ = scene(0, 3)
    boxes = [[4, 20, 20, 20], [40, 20, 20, 20], [80, 20, 20, 20], [4, 55, 20, 20]]
    annotations["annotations"] = [{"image_id": 2, "category_id": 0, "bbox": box} for box in boxes[:3]]
    given = [(0, 0, 0.9), (1, 1, 0.8), (3, 0, 0.7), (2, 0, 0.3)]
    results = [{"image_id": 2, "category_id": label, "bbox": boxes[at], "score": score} for at, label, score in given]
    as_coco(tmp_path, annotations, results)
    with_pictures(tmp_path, annotations)
    app, lenient = opened("predictions", run=tmp_path), opened("predictions", run=tmp_path, confidence=25)
    worst, cat = app.figures["boxes"].cards[0], app.figures["by_class"].cells[0]

    assert (worst.name, worst.scores) == ("scan_2x", {"right": 1, "missed": 1, "wrong class": 1, "false": 1})
    assert (cat["class"], cat["precision"], cat["recall"]) == ("cat", 1 / 2, 1 / 3)
    assert lenient.figures["boxes"].cards[0].scores["missed"] == 0
    picture = worst.panels["boxes"]
    assert (picture[70, 187].tolist(), picture[70, 210].tolist()) == (list(colours.rgb("#f0e442")), [0, 0, 128])
    assert "a corner and the size" in text_of(opened("data", run=tmp_path))


class Detector(nn.Module):
    """It has torchvision's calling convention, and finds what is written into a picture's first pixels."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Linear(1, 4)

    def forward(self, images, targets=None):
        found = [image[0, 0, :4][None] + self.shift(torch.ones(1, 1)) for image in images]
        if self.training:
            return {
                "loss_box_reg": sum(
                    (boxes - true["boxes"]).abs().mean() for boxes, true in zip(found, targets, strict=True)
                )
            }
        return [{"boxes": boxes, "labels": torch.ones(1).long(), "scores": boxes[:, 0] / 50} for boxes in found]


def test_a_recorded_evaluation_takes_its_targets_from_the_loader(cli, tmp_path):
    torch.manual_seed(0)
    rows = [
        {"image_id": i, "category_id": 1, "bbox": [i + 2, 9, 12, 14], "id": i + 1, "area": 9, "iscrowd": 0}
        for i in range(10)
    ]
    samples = [
        (
            torch.rand(3, 40, 40 + i),
            {"boxes": torch.tensor(in_form([row], "xyxy")).float(), "labels": torch.ones(1).long()},
        )
        for i, row in enumerate(rows)
    ]
    for image, target in samples:
        image[0, 0, :4] = target["boxes"][0] + 2 * torch.randn(4)
    model, loader = Detector(), DataLoader(samples, 4, collate_fn=lambda batch: tuple(zip(*batch, strict=True)))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with recording(tmp_path):
        for images, targets in loader:
            model(list(images), list(targets))["loss_box_reg"].backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            found = [result for images, _ in loader for result in model.eval()(list(images))]
    corners = torch.cat([result["boxes"] for result in found]).double()
    sized = torch.cat([corners[:, :2], corners[:, 2:] - corners[:, :2]], 1).tolist()
    results = [{"image_id": i, "category_id": 1, "bbox": box, "score": box[0]} for i, box in enumerate(sized)]
    scored = cli("score", tmp_path, "--json").json

    assert (scored["metrics"], scored["samples"]) == (reference(scene(0, 10)[0] | {"annotations": rows}, results), 10)
    assert "bad-labels" not in [finding.rule for finding in tensorlib.check(tmp_path)]


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1, 32], ids=["shares", "pixels"])
def test_a_hugging_face_detector(unit, cli, tmp_path):
    from transformers import YolosConfig, YolosForObjectDetection

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = YolosForObjectDetection(YolosConfig(image_size=[32, 32], num_detection_tokens=5, num_labels=2, **sizes))
    labels = [
        {"class_labels": torch.tensor([i % 2]), "boxes": torch.tensor([[0.5, 0.5, 0.5, 0.4 + i / 20]]) * unit}
        for i in range(4)
    ]
    batch, optimizer = (
        {"pixel_values": torch.randn(4, 3, 32, 32), "labels": labels},
        torch.optim.SGD(model.parameters(), 1e-4),
    )
    with recording(tmp_path):
        model(**batch).loss.backward()
        optimizer.step()
        with torch.no_grad():
            output = model.eval()(**batch)
    messages = [finding.message for finding in tensorlib.check(tmp_path) if finding.rule == "bad-labels"]

    assert ["are in pixels" in message for message in messages] == [True] * (unit > 1)
    scores = output.logits.softmax(2)[..., :-1].amax(2).ravel()
    assert tensorlib.open(tmp_path).read("output/scores") == pytest.approx(scores.numpy(), rel=1e-5)
    assert [cli("score", tmp_path, "--mode", mode, "--json").json["samples"] for mode in ("train", "eval")] == [4, 4]


@pytest.mark.parametrize("frame", [(32, 32), (16, 24)], ids=["padded by the processor", "padded afterwards"])
def test_shares_are_of_the_frame_that_the_processor_states(frame, tmp_path):
    from transformers import YolosConfig, YolosForObjectDetection

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = YolosForObjectDetection(YolosConfig(image_size=[32, 32], num_detection_tokens=5, num_labels=2, **sizes))
    (height, width), mask = frame, torch.zeros(2, 32, 32, dtype=torch.long)
    mask[:, :16, :24] = 1
    box = torch.tensor([[8 / width, 6 / height, 8 / width, 4 / height]])
    labels = [{"class_labels": torch.tensor([1]), "boxes": box, "size": torch.tensor(frame)} for _ in range(2)]
    batch = {"pixel_values": torch.randn(2, 3, 32, 32), "pixel_mask": mask, "labels": labels}
    with recording(tmp_path):
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)
        model(**batch).loss.backward()
        optimizer.step()
        with torch.no_grad():
            model.eval()(**batch)

    for mode in "train", "eval":
        targets = scenes.scenes_in(Selection(tensorlib.open(tmp_path), mode=mode), scenes.Choice()).targets
        assert targets.corners == pytest.approx(np.array([[4, 4, 12, 8]] * 2))


@pytest.mark.parametrize(("spoilt", "words"), [([0], "1 of the 6 boxes"), (range(6), "are in pixels")])
def test_yolo_s_labels_in_pixels_are_found_in_any_file(spoilt, words, tmp_path):
    with_pictures(tmp_path, scene(0, 6)[0])
    (tmp_path / "labels").mkdir()
    for image in range(6):
        (tmp_path / f"labels/scan_{image}x.txt").write_text("0 60 40 20 20" if image in spoilt else "0 .5 .5 .2 .2")
    assert [words in finding.message for finding in tensorlib.check(tmp_path)] == [True]


def test_a_list_of_batches_is_scored_whole(cli, tmp_path):
    annotations, results = scene(2)

    def listed(rows, **columns):
        by_image = [[row for row in rows if row["image_id"] == image] for image in range(12)]
        return [
            {"boxes": torch.tensor(in_form(part, "xyxy"))}
            | {name: torch.tensor(column(part, key)) for name, key in columns.items()}
            for part in by_image
        ]

    predictions = listed(results, labels="category_id", scores="score")
    batches = [predictions[start : start + 5] for start in (0, 5, 10)]
    torch.save(
        {"targets": listed(annotations["annotations"], labels="category_id"), "predictions": batches}, tmp_path / "a.pt"
    )
    assert cli("score", tmp_path / "a.pt", "--json").json["metrics"] == reference(annotations, results)


def test_results_with_corners_are_doubted_and_can_be_read_so(cli, tmp_path):
    annotations, results = scene(2, 30)
    corners = in_form(results, "xyxy").tolist()
    as_coco(tmp_path, annotations, [row | {"bbox": box} for row, box in zip(results, corners, strict=True)])
    assert "would fit as two corners" in cli("score", tmp_path).out
    assert cli("score", tmp_path, "--boxes", "xyxy", "--json").json["metrics"] == reference(annotations, results)
