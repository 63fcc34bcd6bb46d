"""Logs as training scripts write them, with a loss that turns to NaN."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

import tensorlib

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
        assert [(one.rule, one.step) for one in tensorlib.check(run)] == [("non-finite", 20)]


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
