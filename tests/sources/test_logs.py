"""Logs as training scripts write them, with a loss that turns to NaN."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from torch.utils.tensorboard import SummaryWriter

import tensorlib
from tensorlib.core.selection import Thresholds
from tensorlib.health.loss_curve import LossCurve
from tensorlib.sources.opening import runs_in
from tests.support.files import save_all

LOSSES = np.append(np.arange(20, 0, -1) / 8, [np.nan] * 10)
TABLE = pd.DataFrame({"epoch": range(30), "loss": LOSSES, "lr": 0.1})
RECORDS = TABLE.to_dict("records")
LOGS = {
    "history.csv": TABLE.to_csv(index=False),
    "tensors.csv": TABLE.assign(loss=[f"tensor({loss}, grad_fn=<Mean>)" for loss in LOSSES]).to_csv(index=False),
    "history.json": json.dumps({"loss": LOSSES.tolist(), "lr": [0.1] * 30}),
    "metrics.json": json.dumps(RECORDS, indent=1),
    "log.jsonl": "".join(json.dumps(record) + "\n" for record in RECORDS),
    "log.txt": "".join(json.dumps(record) + "\n" for record in RECORDS) + '{"epoch": 30, "lo',
}


@pytest.mark.parametrize("name", LOGS)
def test_a_log_is_a_curve_and_its_nan_is_found(name, tmp_path):
    (tmp_path / name).write_text(LOGS[name])
    for run in tensorlib.open(tmp_path), tensorlib.open(tmp_path / name):
        assert_array_equal(run.curve("loss"), (range(30), LOSSES))
        assert [(finding.rule, finding.step) for finding in tensorlib.check(run)] == [("non-finite", 20)]


@pytest.mark.parametrize(
    "rows",
    [
        "0,2,,\n1,1.5,,\n2,1,,\n3,,,0.9\n",  # A last row of another kind.
        "0,2,.1,\n1,,.1,\n2,1.5,.1,\n3,,.1,\n4,1,.1,\n",  # The loss at every other step.
        "0,2,.1,\n1,1.5,.1,\n2,1,.1,\n2,,.1,\n",  # A second row for one step.
    ],
)
def test_an_empty_cell_of_a_sparse_log_is_no_nan(rows, tmp_path):
    (tmp_path / "log.csv").write_text("step,loss,lr,test_acc\n" + rows)
    assert tensorlib.open(tmp_path).curve("loss")[1].tolist() == [2, 1.5, 1]


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("predictions.csv", lambda path: TABLE.set_axis(["id", "pred", "x"], axis=1).to_csv(path, na_rep="nan")),
        ("by_epoch.pkl", lambda path: path.write_bytes(pickle.dumps(dict(enumerate(LOSSES.tolist()))))),
        ("out.json", lambda path: path.write_text(json.dumps(LOSSES.reshape(5, 6).tolist()))),
        ("out.txt", lambda path: path.write_text(str(LOSSES.reshape(5, 6) + 0.01))),
        ("depth.tiff", lambda path: Image.fromarray(LOSSES.reshape(5, 6).astype("f4")).save(path)),
    ],
)
def test_numbers_beside_a_model_are_read_or_warned_of(name, write, tmp_path):
    np.savez(tmp_path / "model.npz", weight=np.eye(4))
    write(tmp_path / name)
    assert tensorlib.check(tensorlib.open(tmp_path))[0].rule in ("non-finite", "unreadable")


def falling(count, seed=0, start=2.0):
    return (0.2 + start * 0.95 ** np.arange(count)) * np.random.default_rng(seed).lognormal(0, 0.02, count)


def write_events(path, table):
    with SummaryWriter(path) as writer:
        for record in table.to_dict("records"):
            for name in (name for name in record if name not in ("step", "epoch") and record[name] is not None):
                writer.add_scalar(name, record[name], record["step"])


WRITERS = {
    "log.csv": lambda path, table: table.to_csv(path, index=False),
    "log.jsonl": lambda path, table: table.to_json(path, orient="records", lines=True, double_precision=15),
    "history.json": lambda path, table: table.reset_index(drop=True).to_json(path, double_precision=15),
    "events": write_events,
}


def written(name, folder, *tables):
    WRITERS[name](folder / name, pd.concat(tables))
    return tensorlib.open(folder)


def alarms(run):
    return [(finding.rule, finding.step) for finding in tensorlib.check(run) if finding.severity != "note"]


@pytest.mark.parametrize("name", WRITERS)
def test_a_null_is_the_nan_that_pandas_wrote(name, tmp_path):
    assert alarms(written(name, tmp_path, TABLE.rename(columns={"epoch": "step"}))) == [("non-finite", 20)]


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("seed", range(4))
def test_a_curve_is_what_the_latest_training_had(name, seed, tmp_path):
    """Each attempt resumes from a step of the one before, or starts afresh, and may end in NaN."""
    rng, attempts, expected = np.random.default_rng(seed), [], np.zeros(0)
    for attempt in range(4):
        start = int(rng.integers(5, len(expected) - 8)) if attempt and rng.random() < 0.6 else 0
        losses = falling(start + int(rng.integers(20, 40)), attempt)[start:]
        losses[-3:] = np.nan if attempt < 3 and rng.random() < 0.5 else losses[-3:]
        attempts.append(pd.DataFrame({"step": start + np.arange(len(losses)), "mark": attempt + 1.0, "loss": losses}))
        expected = np.append(expected[:start], losses)
    run = written(name, tmp_path, *attempts)

    assert_allclose(run.curve("loss"), [np.arange(len(expected)), expected], rtol=1e-6)
    assert run.curve("mark")[0].tolist() == list(range(len(expected)))
    kept = sum(len(run.curve(name)[0]) for name in run.logged_names() if name.endswith("mark"))
    assert (kept, alarms(run), "goes back to steps" in run.notes[0]) == (sum(map(len, attempts)), [], True)


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("columns", [["epoch", "step", "loss"], ["step", "loss"]])
def test_steps_that_restart_in_each_epoch_are_numbered_through(name, columns, tmp_path):
    table = pd.DataFrame({"epoch": np.arange(60) // 20, "step": np.arange(60) % 20, "loss": falling(60)})
    assert_allclose(written(name, tmp_path, table[columns]).curve("loss"), [np.arange(60), table["loss"]], rtol=1e-6)


OVERFITTING = {"train": falling(60), "val": falling(60) + 0.03 * np.arange(-20, 40).clip(0)}
LONG = pd.concat(
    pd.DataFrame({"epoch": range(60), "split": split, "loss": losses}) for split, losses in OVERFITTING.items()
)


def in_a_file_each(folder):
    for split, rows in LONG.groupby("split"):
        rows[["epoch", "loss"]].to_csv(folder / f"{split}_log.csv", index=False)


def by_add_scalars(folder):
    with SummaryWriter(folder) as writer:
        for step in range(60):
            writer.add_scalars("data/loss", {split: losses[step] for split, losses in OVERFITTING.items()}, step)


def as_keras_does(folder):
    for split, losses in zip(("train", "validation"), OVERFITTING.values(), strict=True):
        write_events(folder / split, pd.DataFrame({"step": range(60), "epoch_loss": losses}))


@pytest.mark.parametrize(
    "write",
    [
        lambda folder: LONG.to_csv(folder / "log.csv", index=False),
        lambda folder: LONG.sort_values("epoch").to_json(folder / "log.jsonl", orient="records", lines=True),
        lambda folder: LONG.assign(metric="loss").rename(columns={"loss": "value"}).to_csv(folder / "metrics.csv"),
        lambda folder: pd.DataFrame(OVERFITTING).add_suffix("_loss").to_csv(folder / "history.csv"),
        in_a_file_each,
        by_add_scalars,
        as_keras_does,
    ],
)
def test_splits_are_curves_of_one_run(write, tmp_path):
    write(tmp_path)
    run = tensorlib.open(tmp_path)
    assert_allclose([run.curve("loss", mode)[1] for mode in ("train", "eval")], [*OVERFITTING.values()], rtol=1e-6)
    assert ([rule for rule, _ in alarms(run)], runs_in(str(tmp_path))) == (["overfit"], [])


def test_folds_in_one_table_are_judged_apart(tmp_path):
    folds = [
        pd.DataFrame({"fold": fold, "epoch": range(30), "loss": LOSSES if fold == 1 else falling(30)})
        for fold in range(3)
    ]
    (finding,) = tensorlib.check(written("log.csv", tmp_path, *folds))
    assert (finding.rule, finding.run, finding.name, finding.step) == ("non-finite", "fold=1", "fold=1/loss", 20)


@pytest.mark.parametrize(("missing", "found"), [("NA", []), ("", []), ("nan", []), ("inf", ["non-finite"])])
def test_an_epoch_without_validation_is_a_gap(missing, found, tmp_path):
    rows = (f"{at},{loss},{loss if at % 3 == 2 else missing}\n" for at, loss in enumerate(falling(12)))
    (tmp_path / "log.csv").write_text("epoch,loss,val_loss\n" + "".join(rows))
    assert [rule for rule, _ in alarms(tmp_path)] == found


def noisy(level, count):
    return level * np.random.default_rng(count).lognormal(0, 0.05, count)


@pytest.mark.parametrize(
    ("columns", "found"),
    [
        ({"loss": [1.4, 36.8, 20, 12, *noisy(7.5, 50)]}, [("loss-diverged", 1)]),
        ({"loss": [*noisy(1.5, 6), 4, 9, 13, *noisy(7.5, 50)]}, [("loss-diverged", 6)]),
        ({"loss": [*falling(60, start=9), 9, 8, *noisy(6, 30)]}, [("loss-diverged", 60)]),
        ({"loss": [*falling(60), 0.9, 0.7, *noisy(0.5, 30)]}, []),  # A warm restart.
        ({"loss": np.linspace(0.1, 0.9, 60), "reward": np.arange(60.0)}, []),
        ({"running_loss": np.cumsum(noisy(1.5, 60) * np.linspace(1, 0.8, 60))}, []),
        ({"loss": np.cumsum(falling(60))}, []),
        ({"loss": np.reshape(falling(120), (3, 40)).cumsum(1).ravel()}, []),
        ({"running_loss": np.cumsum([*falling(30), *noisy(40, 30)])}, [("loss-diverged", 30)]),
        ({"loss": 2 + 2 * np.arange(60.0)}, [("loss-diverged", 9)]),
        ({"loss": [*falling(20), *[0] * 20]}, [("loss-zero", 20)]),
        ({"loss": falling(20), "val_loss": 0.0}, [("loss-zero", 0)]),
        ({"loss": np.round(0.7 ** np.arange(50), 4)}, []),
        ({"loss": noisy(1.5, 60), "learning_rate": 0.0}, [("learning-rate", 0)]),
        ({"loss": falling(60), "lr": 0.0}, []),  # The rate was rounded.
        ({"loss": falling(60), "grad_norm": [1, *[np.inf] * 59]}, []),
        ({"loss": noisy(1.5, 60), "grad_norm": [1, *[np.inf] * 59], "loss_scale": 1024.0}, []),
        ({"loss": noisy(1.5, 60), "grad_norm": [1, *[np.inf] * 59]}, [("non-finite", 1)]),
    ],
)
def test_what_a_log_alone_shows(columns, found, tmp_path):
    assert alarms(written("log.csv", tmp_path, pd.DataFrame(columns).rename_axis("step").reset_index())) == found


@pytest.mark.parametrize("spread", [0.1, 0.5, 1])
def test_noise_is_no_relapse(spread):
    curves = np.random.default_rng(0).lognormal(0, spread, (300, 80))
    courses = [LossCurve("loss", None, None, np.arange(80), values, Thresholds()) for values in curves]
    assert [course.values[0] for course in courses if course._relapse()] == []


def test_stats_and_the_report_work_on_a_log(cli, tmp_path):
    written("log.csv", tmp_path, TABLE)
    loss, _ = cli("stats", tmp_path, "--json").json["curves"]
    assert [loss[key] for key in ("name", "count", "non_finite", "first", "min")] == ["loss", 30, 10, 2.5, 0.125]
    assert len(cli("stats", tmp_path).out.splitlines()) == 3
    assert cli("export", tmp_path / "log.csv", "--format", "html", "--out", tmp_path / "out").status == 0
    assert (tmp_path / "out/report.html").read_text().count('<img alt="loss') == 2


def test_checkpoints_of_an_earlier_training_are_left_out(tmp_path):
    for seed, steps in enumerate([(10, 25), (20, 30)]):
        history = [{"step": step, "loss": loss} for step, loss in enumerate(falling(30, seed))]
        for step in steps:
            save_all(tmp_path, {f"checkpoint-{step}/w": np.ones(2)})
            (tmp_path / f"checkpoint-{step}/trainer_state.json").write_text(json.dumps({"log_history": history[:step]}))
    run = tensorlib.open(tmp_path)
    assert (run.steps(), "checkpoint-10, checkpoint-25 disagrees" in run.notes[0]) == ([20, 30], True)


def test_reruns_and_better_runs_are_not_odd(tmp_path):
    levels = [1.15, 1.4, 0.8, 1, 1, 1, 0.1]
    for number, level in enumerate(levels):
        (tmp_path / f"run_{number}").mkdir()
        written("log.csv", tmp_path / f"run_{number}", pd.DataFrame({"step": range(60), "loss": level * falling(60)}))
    findings = tensorlib.check(tmp_path)
    assert (findings, "odd-run" in findings.report.checked) == ([], True)


def test_a_run_is_odd_only_among_those_of_its_model(tmp_path):
    def odd_runs(model):
        for seed in range(5):
            (folder := tmp_path / f"run_{seed}").mkdir(exist_ok=True)
            written("log.csv", folder, pd.DataFrame({"step": range(60), "loss": falling(60, seed) + (seed == 4)}))
            (folder / "config.json").write_text(json.dumps({"model": model if seed == 4 else "large"}))
        return [finding.run for finding in tensorlib.check(tmp_path)]

    assert (odd_runs("large"), odd_runs("small")) == (["run_4"], [])


STEPS = np.arange(300)
FALLING = (0.3 + 2 * np.exp(-STEPS / 60)) * np.random.default_rng(0).normal(1, 0.03, 300)
RELAPSING = np.concatenate([FALLING[:150], [36.8], 7.5 + FALLING[151:]])
EXPLODING = np.concatenate([FALLING[:150], 10 ** (STEPS[:150] / 15)])
DIVERGING_LOGS = {
    "one player of a GAN": {"loss_D": FALLING, "loss_G": EXPLODING},
    "preferences": {"loss": RELAPSING, "rewards/chosen": -STEPS / 9, "rewards/rejected": -STEPS / 8},
    "an evaluation alone": {"val_loss": RELAPSING},
    "another name": {"train_nll": RELAPSING},
    "steps within each epoch": {"step": STEPS % 50, "loss": RELAPSING},
    "one of three rates": {
        "step": STEPS % 100,
        "lr": np.repeat([0.1, 0.01, 0.001], 100),
        "loss": np.concatenate([RELAPSING[::3], FALLING[::3], FALLING[1::3]]),
    },
}
HEALTHY_LOGS = {
    "a KL term that rises": {"recon_loss": FALLING, "kl_loss": 0.1 + STEPS / 15},
    "two stages": {"stage": np.repeat(["pretrain", "tune"], 150), "loss": np.append(FALLING[::2] / 9, FALLING[::2])},
    "Q-learning": {"loss": 0.02 + STEPS / 300, "avg_q": STEPS / 9},
    "a GAN's total": {"D_loss": FALLING, "G_loss": 0.7 + STEPS / 30, "loss": 2 + STEPS / 30},
}


@pytest.mark.parametrize("name", [*DIVERGING_LOGS, *HEALTHY_LOGS])
def test_a_log_is_judged_by_what_its_curves_are(name, tmp_path):
    pd.DataFrame({"step": STEPS} | (DIVERGING_LOGS | HEALTHY_LOGS)[name]).to_csv(tmp_path / "log.csv", index=False)
    warned = {found.rule for found in tensorlib.check(tensorlib.open(tmp_path)) if found.severity != "note"}
    assert warned - {"odd-run"} == ({"loss-diverged"} if name in DIVERGING_LOGS else set())
