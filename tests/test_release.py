"""A program written against the first release. It uses only what the manual promises, and is never edited to pass."""

import csv
import dataclasses
import inspect
import os
import sys

import numpy as np
import pytest
import torch
from streamlit.testing.v1 import AppTest

import tensorlib
from tests.support.app import ROOT, answers, app, free_port, running
from tests.support.files import save_all

RULES = """non-finite dead-channels dead-units saturated vanishing-gradient exploding-gradient frozen update-ratio
loss-diverged loss-stalled overfit input-scale all-zero precision outliers low-rank duplicate-channels""".split()
THRESHOLDS = """dead_weight dead_weight_ratio dead_layer_share dead_variance active_share dead_units_share
saturation_margin saturated_share vanishing_gradient vanishing_ratio exploding_growth frozen_steps update_ratio_high
update_ratio_low diverged_growth stalled_fall overfit_rise input_scale_high input_scale_low flushed_share outlier_ratio
outlier_loss_db low_rank_share duplicate_cosine""".split()
FINDING = set("rule severity name step channels message advice mode worker cause".split())
COMPARISON = set("first_divergence only_in_a only_in_b steps_only_in_a steps_only_in_b skipped pairs".split())
PAIR = set(
    """name other_name step other_step close max_abs max_abs_at max_rel max_rel_at cosine sqnr_db non_finite_in_a
    non_finite_in_b axes note""".split()
)
ROW = set("name step shape dtype count nan posinf neginf zeros min max mean std role mode worker".split())
PLACE = ["--step", 200, "--mode", "train", "--worker", "worker_0"]
WEIGHT = np.arange(6, dtype="f4").reshape(2, 3)


def test_the_names_of_the_package():
    released = {"Recorder", "TensorlibError", "check", "compare", "open", "summarize", "summarize_channels"}
    assert released <= set(tensorlib.__all__)
    assert all(callable(getattr(tensorlib, name)) for name in released)


def test_a_run():
    run = tensorlib.open(path="demo:faulty")
    assert run.names(regex=r"^stem\.conv\.weight") == ["stem.conv.weight"]
    assert run.steps(name="loss", mode="eval") == list(range(0, 1401, 200))
    assert (run.steps()[-2:], run.modes(), run.workers(), run.skipped) == (
        [1290, 1400],
        ["train", "eval"],
        ["worker_0"],
        [],
    )
    info = run.info(name="stem.conv.weight", step=200)
    assert (info.name, info.shape, info.dtype, info.role) == ("stem.conv.weight", (8, 3, 3, 3), "float32", "weight")
    assert run.read(name="stem.conv.weight", step=200, mode="train", worker="worker_0").shape == info.shape
    assert [run.info(f"samples/{name}").role for name in ("input", "target/depth", "prediction/depth")] == [
        "input",
        "target",
        "prediction",
    ]
    np.testing.assert_array_equal(tensorlib.open({"w": torch.tensor(WEIGHT)}).read("w"), WEIGHT, strict=True)
    with pytest.raises(tensorlib.TensorlibError):
        run.read("absent")


def test_summaries():
    summary = tensorlib.summarize(array=np.array([0, 1, 2, np.nan, np.inf, -np.inf]), bins=2)
    assert (summary.count, summary.nan, summary.posinf, summary.neginf, summary.zeros) == (6, 1, 1, 1, 1)
    assert (summary.min, summary.max, summary.mean, summary.std) == (0, 2, 1, pytest.approx(np.std([0, 1, 2])))
    assert (summary.counts.tolist(), summary.edges.tolist()) == ([1, 2], [0, 1, 2])
    assert [one.max for one in tensorlib.summarize_channels(array=WEIGHT, axis=0, bins=4)] == [2, 5]


def test_check_in_python():
    findings = tensorlib.check(run=tensorlib.open("demo:faulty"), thresholds={"frozen_steps": 4}, mute=["outliers"])
    assert isinstance(findings, list)
    assert dataclasses.asdict(findings[0]).keys() >= FINDING
    assert (findings[0].rule, findings[0].severity, findings[0].step) == ("non-finite", "error", 1290)
    with pytest.raises(dataclasses.FrozenInstanceError):
        findings[0].rule = ""


def test_every_rule_id_and_threshold_name(cli):
    run = tensorlib.open({"w": WEIGHT})
    assert tensorlib.check(run, thresholds=dict.fromkeys(THRESHOLDS, 2), mute=RULES) == []
    result = cli("check", "demo:healthy", "--json").json
    assert {*result["checked"], *result["unchecked"]} >= set(RULES)


def test_compare_in_python():
    a, b = tensorlib.open({"old.w": WEIGHT, "x": [1.0]}), tensorlib.open({"new.w": WEIGHT.T, "y": [1.0]})
    options = {"match": ".", "rename": {"old": "new"}, "by_order": True, "rtol": 0, "atol": 0, "ignore_layout": True}
    result = tensorlib.compare(run_a=a, run_b=b, steps=(None, None), workers=(None, None), **options)
    assert dataclasses.asdict(result).keys() >= COMPARISON
    assert dataclasses.asdict(result.pairs[0]).keys() >= PAIR
    paired = {pair.other_name: (pair.close, pair.axes) for pair in result.pairs}
    assert paired == {"new.w": (True, [1, 0]), "y": (True, None)}


def test_the_recorder(tmp_path):
    model = torch.nn.Linear(2, 2)
    options = {"every": 2, "include": ".", "exclude": "bias", "summary_only": "^gradients", "layer_samples": 1}
    options |= {"dataset": [(torch.ones(2), 1)] * 3, "samples": [0, 2], "predict": lambda m, b: (*b, m(b[0]))}
    options |= {"mean": 0, "std": 1, "classes": ["a", "b"], "task": "classification"}
    with tensorlib.Recorder(path=tmp_path, model=model, vocabulary=["x"], oov_buckets=1, **options) as recorder:
        for step in range(3):
            (loss := model(torch.ones(3, 2)).sum()).backward()
            recorder.step(tensors={"rate": 0.5}, loss=loss, step=step, mode="train")
        recorder.step(loss=1.0, mode="eval")
    recorder.close()

    run = tensorlib.open(tmp_path)
    saved = {"input", "output", "weight", "gradients/weight", "loss", "rate"}
    assert set(run.names()) >= saved | {"samples/input", "samples/target", "samples/prediction"}
    assert (run.steps(), run.steps("loss", mode="eval"), run.read("rate")) == ([0, 2], [2], 0.5)
    defaults = {name: option.default for name, option in inspect.signature(tensorlib.Recorder).parameters.items()}
    assert defaults.items() >= {"every": 100, "layer_samples": 4, "samples": 8, "oov_buckets": 0}.items()


def test_stats(cli, tmp_path):
    result = cli("stats", "demo:healthy", "--json", "--match", "^stem.conv.weight", *PLACE, "--per-channel", 0)
    assert (result.status, len(result.json["tensors"]), result.json["skipped"]) == (0, 8, [])
    assert result.json["tensors"][0].keys() >= ROW | {"channel"}
    (save_all(tmp_path, {"a": WEIGHT}) / "cut.npy").write_bytes(b"\x93NUMPY\1\0")
    assert cli("stats", tmp_path, "--json").json["skipped"][0].keys() >= {"path", "reason"}
    assert cli("stats", tmp_path / "absent").status == 2


def test_check(cli):
    result = cli("check", "demo:faulty", "--json")
    assert (result.status, result.json["findings"][0].keys() >= FINDING) == (1, True)
    assert result.json.keys() >= {"findings", "checked", "unchecked", "skipped"}
    muted = ["check", "demo:faulty", "--mute", "non-finite", "--set", "frozen_steps=5", "--fail-on"]
    assert [cli(*muted, severity).status for severity in ("error", "warning", "note")] == [0, 1, 1]
    assert cli("check", "demo:faulty", "--mute", "typo").status == 2


def test_compare(cli):
    result = cli("compare", "demo:healthy", "demo:faulty", "--json", "--match", "weight", "--step", 400)
    assert (result.status, result.json["first_divergence"]) == (1, "block1.conv.weight")
    assert (result.json.keys() >= COMPARISON, result.json["pairs"][0].keys() >= PAIR) == (True, True)
    flags = ["--step-a", 200, "--step-b", 200, "--worker-a", "worker_0", "--worker-b", "worker_0", "--rename", "a=a"]
    flags += ["--by-order", "--rtol", 0, "--atol", 0, "--ignore-layout", *PLACE]
    assert cli("compare", "demo:healthy", "demo:healthy", *flags).status == 0


@pytest.mark.parametrize(
    ("task", "target", "metrics"),
    [
        ("classification", np.array([0, 1]), {"accuracy": 1}),
        ("segmentation", np.array([[[0, 1], [1, 1]]]), {"miou": 1, "pixel_accuracy": 1, "iou": [1, 1]}),
        ("depth", np.ones((1, 2, 2)), {"abs_rel": 0, "rmse": 0, "delta1": 1}),
        ("image", np.ones((1, 3, 2, 2)), {"mae": 0, "psnr": None, "data_range": 1}),
    ],
)
def test_score(task, target, metrics, cli, tmp_path):
    np.savez(tmp_path / "a.npz", t=target, p=target)
    flags = ["--task", task, "--target", "t", "--prediction", "p", "--classes", 2, "--ignore", "none"]
    result = cli("score", tmp_path / "a.npz", "--json", *flags).json
    assert result["metrics"].items() >= metrics.items()
    assert [result[key] for key in ("task", "target", "prediction", "step")] == [task, "t", "p", None]
    assert cli("score", "demo:healthy", *PLACE, "--ignore", 255).status == 0


def test_neighbours(cli, tmp_path):
    (tmp_path / "words.txt").write_text("\n".join(f"w{at}" for at in range(3)))
    np.save(tmp_path / "e.npy", [[1.0, 0], [0, 1], [2, 0]])
    flags = ["--tensor", "e", "--of", "w0", "--vocab", tmp_path / "words.txt", "-k", 1, "--metric", "distance"]
    (nearest,) = cli("neighbours", tmp_path / "e.npy", "--json", *flags).json["neighbours"]
    assert nearest.items() >= {"label": "w2", "index": 2, "cosine": 1, "distance": 1}.items()
    assert cli("neighbours", "demo:healthy", "--of", "red", *PLACE).status == 0


@pytest.mark.parametrize(
    ("flags", "match", "written"),
    [
        (["--bins", 9, "--log"], "^stem.conv.weight", "train/step_200/stem.conv.weight.png"),
        (["--format", "png", "--per-channel", 0], "^stem.conv.w", "train/step_200/stem.conv.weight.channels/0007.png"),
        (["--format", "grid", "--sample", 1], "^samples/input$", "train/step_200/*.grid_0000.png"),
        (["--format", "triplets"], "samples/prediction/depth", "train/step_200/*.samples/0008.png"),
        (["--format", "tensorboard"], "samples/prediction/depth", "events.out.tfevents.*"),
        (["--format", "projector", "--vocab", ROOT / "tensorlib/demo/healthy/vocab.json"], "^embedding", "*.pbtxt"),
        (["--format", "csv"], "^loss", "statistics.csv"),
        (["--format", "npy", "--dtype", "int16", "--scale", 256, "--clip"], "^loss", "train/step_200/loss.npy"),
        (["--format", "html"], "^loss", "report.html"),
    ],
)
def test_export(flags, match, written, cli, tmp_path):
    command = ["export", "demo:healthy", "--json", "--out", tmp_path, "--match", match, *PLACE, *flags]
    result = cli(*command)
    assert (result.status, result.json["written"] > 0, result.json["skipped"]) == (0, True, [])
    (file,) = tmp_path.glob(written)
    assert file.suffix != ".csv" or next(csv.DictReader(file.read_text().splitlines())).keys() >= ROW
    assert cli(*command).status == 2
    assert file.suffix == ".html" or cli(*command, "--overwrite").status == 0


def test_index(cli, capsys):
    assert cli("index", "demo:healthy", "--json").json.keys() >= {"computed", "already_stored", "skipped"}
    with pytest.raises(SystemExit) as end:
        cli("index", "--help")
    assert (end.value.code, "--scheduler" in capsys.readouterr().out) == (0, True)


def test_a_wrong_call_exits_with_2(cli):
    with pytest.raises(SystemExit) as end:
        cli("stats", "demo:healthy", "--no-such-flag")
    assert end.value.code == 2


@pytest.mark.slow
def test_the_apps_flags_and_variables(tmp_path):
    url = f"http://127.0.0.1:{(port := free_port())}/loupe"
    flags = ["--host", "127.0.0.1", "--port", port, "--root", tmp_path, "--no-browser", "--public-url", url]
    flags += ["--no-token", "--shared-uploads", tmp_path / "shared"]
    with running([sys.executable, "-m", "tensorlib.cli", tmp_path, *flags], f"{url}/_stcore/health"):
        assert answers(f"{url}/histograms")
    variables = {"TOKEN": "secret", "ROOTS": tmp_path, "SHARED_UPLOADS": tmp_path / "shared", "CACHE": tmp_path}
    variables |= {"PUBLIC_URL": "http://localhost", "NO_TOKEN": ""}
    with app(env={f"TENSORLOUPE_{name}": os.fspath(value) for name, value in variables.items()}) as server:
        assert not answers(server.url)
        assert "http://localhost/?token=secret" in server.output()


@pytest.mark.parametrize(
    "page", ["overview", "histograms", "activations", "weight_health", "predictions", "embeddings", "compare"]
)
def test_the_promised_url_parameters(page, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["app.py"])
    link = {"run": "demo:healthy", "tensor": "block2.conv.weight", "step": "400", "match": "weight"}
    link |= {"mode": "train", "worker": "worker_0"}
    shown = AppTest.from_string("import app; app.main()", default_timeout=120)
    shown.run().switch_page(str(ROOT / "pages" / f"{page}.py"))
    shown.query_params.update(link)
    shown.run()

    controls = [*shown.selectbox, *shown.select_slider, *shown.text_input]
    values = {control.label: str(control.value) for control in controls}
    assert not [*shown.exception, *shown.error]
    assert [values[label] for label in ("Run", "Step", "Filter", "Mode")] == ["demo:healthy", "400", "weight", "train"]
    assert page not in ("histograms", "activations") or values["Tensor"] == "block2.conv.weight"
