"""Curves, settings and findings of several runs."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

import tensorlib
from tensorlib.analysis.sweeps import members, scalars
from tensorlib.figures.catalogue import sweep_runs_in
from tensorlib.sources.discovery.settings import settings_of
from tensorlib.sources.formats import recording_log
from tests.support import sweeps
from tests.support.files import save_all


def test_check_names_the_odd_tensorboard_log_and_its_setting(tmp_path, cli):
    (finding,) = [
        finding
        for finding in cli("check", sweeps.sweep(tmp_path), "--json").json["findings"]
        if finding["cause"] is None
    ]
    assert (finding["rule"], finding["run"], finding["name"]) == ("odd-run", "noisy", "noisy/Loss/train")
    assert finding["advice"] == "It differs in noise (0.3, where the others have 0)."


def test_a_folder_s_name_doesnt_make_its_loss_an_evaluation_loss(tmp_path):
    for seed in range(5):
        values = sweeps.losses(seed, 20, 3 if seed == 4 else 0.1)
        save_all(tmp_path / f"test_{'abcde'[seed]}", {f"step_{10 * at}/loss": value for at, value in enumerate(values)})
    (finding,) = [finding for finding in tensorlib.check(tensorlib.open(tmp_path)) if finding.rule == "odd-run"]
    assert finding.message.startswith("In test_e: Its loss departs")


def test_an_all_clear_says_when_the_runs_werent_compared(tmp_path, cli):
    for seed in range(2):
        sweeps.board(tmp_path / f"seed{seed}", sweeps.losses(seed), seed=seed)
    assert "weren't compared with each other" in cli("check", tmp_path).out


def test_smoothing_is_tensorboard_s_and_a_nan_spoils_nothing():
    values = np.random.default_rng(0).normal(size=50)
    values[[7, 20]] = np.nan, np.inf
    expected, last, count = [], 0.0, 0
    for value in values:
        if np.isfinite(value):
            last, count = 0.9 * last + 0.1 * value, count + 1
        expected.append(last / (1 - 0.9**count) if np.isfinite(value) else value)
    assert_allclose(scalars.smoothed(values, 0.9), expected)


@pytest.mark.parametrize("log_steps", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_thinning_keeps_spikes_and_nan(seed, log_steps):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=100_000)
    places = rng.choice(len(values), 3, replace=False)
    values[places] = 50, -50, np.nan
    kept = scalars.extremes(np.arange(len(values)), values, 200, log_steps)
    assert {0, len(values) - 1, *places} <= set(kept)
    assert len(kept) < 250


def test_a_group_s_mean_and_band_cover_the_runs_that_reach_each_step():
    curves = [(np.array([0, 10, 20]), np.array([0.0, 2, 4])), (np.array([0, 5, 10]), np.array([2.0, 5, 8]))]
    assert_array_equal(scalars.mean_and_range(curves), [[0, 5, 10, 20], [1, 3, 5, 4], [0, 1, 2, 4], [2, 5, 8, 4]])


def test_seeds_are_grouped_by_their_other_settings(tmp_path):
    groups = members.groups_of(sweep_runs_in(tensorlib.open(sweeps.sweep(tmp_path))))
    assert {title: len(members) for title, members in groups.items()} == {"noisy": 1, "noise=0 (5 runs)": 5}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config.json", '{"optim": {"lr": 0.001}, "sizes": [1, 2]}'),
        ("hparams.yaml", "optim:\n  lr: 1e-3\nsizes: !!python/tuple [1, 2]\n"),
        (".hydra/config.yaml", "\ufeffoptim: {lr: 0.001}\r\nsizes: [1, 2]\r\n"),
    ],
)
def test_settings_are_read_from_beside_a_run(name, text, tmp_path):
    save_all(tmp_path, {"step_1/w": [1.0]})
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(text.encode())
    assert settings_of(tensorlib.open(tmp_path)) == ({"optim.lr": 0.001, "sizes": "[1, 2]"}, [])
    (tmp_path / name).write_text("{[")
    settings, (failure,) = settings_of(tensorlib.open(tmp_path))
    assert (settings, name in failure) == ({}, True)


@pytest.mark.parametrize("seed", range(3))
def test_a_log_read_in_bulk_equals_one_read_line_by_line(seed):
    rng = np.random.default_rng(seed)
    lines = [{"note": "A note.", "step": 0}]
    for step in rng.integers(300, size=500).tolist():
        choices = [rng.normal(), int(rng.integers(9)), "nan", "inf", "-inf"]
        values = {name: choices[rng.integers(5)] for name in ("loss", 'a "b"', "é") if rng.random() < 0.7}
        facts = {"facts": {"audit": [[1, "x"]] * 99}} if rng.random() < 0.1 else {}
        lines.append({"step": step, "mode": ["train", "eval"][step % 2], "values": values, **facts})
    content = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines).encode()
    found, expected = recording_log._parse_with_arrow(content), recording_log._parse_by_line(content)[0]
    assert found.keys() == expected.keys()
    for key, curve in expected.items():
        assert_array_equal((found[key].steps, found[key].values), (curve.steps, curve.values))


@pytest.mark.parametrize("seed", range(3))
def test_scalars_gathered_in_bulk_equal_tensorboard_s(seed, tmp_path):
    rng, tags = np.random.default_rng(seed), ["loss", "lost", "a/longer/tag"]
    with SummaryWriter(tmp_path, max_queue=10_000) as writer:
        for step in np.unique(np.geomspace(1, 2**40, 400).astype(int) - 1).tolist():
            for tag in rng.permutation(tags)[: rng.integers(1, 4)]:
                writer.add_scalar(str(tag), rng.choice([rng.normal(), 0.0, np.nan]), step)
            if rng.random() < 0.02:
                writer.add_text("said", "something", step)
    reference, run = EventAccumulator(str(tmp_path), {"scalars": 0}).Reload(), tensorlib.open(tmp_path)
    for tag in tags:
        assert_array_equal(run.curve(tag), np.array([(event.step, event.value) for event in reference.Scalars(tag)]).T)


def test_a_nan_loss_counts_even_if_its_step_was_never_saved(tmp_path):
    sweeps.recording(tmp_path, [*sweeps.losses(0), np.nan])
    finding = tensorlib.check(tensorlib.open(tmp_path))[0]
    assert (finding.rule, finding.severity, finding.name, finding.step) == ("non-finite", "error", "loss", 200)


@pytest.mark.parametrize("steps", [50, 40_000])
@pytest.mark.parametrize("line", ['{"step":7,"mo{"step":8}', '{"step":7,"mode":"train","values":{"loss":"x"}}', "\0\0"])
def test_a_garbled_line_of_a_log_is_listed(steps, line, tmp_path):
    sweeps.recording(tmp_path, sweeps.losses(0, 5))
    lines = [f'{{"step":{step},"mode":"train","values":{{"loss":{1 + 1 / (step + 1)}}}}}' for step in range(steps)]
    lines[7] = line
    (tmp_path / "log/worker_0.jsonl").write_text("\n".join(lines) + "\n")
    run = tensorlib.open(tmp_path)
    assert "damaged at line 8" in run.skipped[0].reason
    assert run.curve("loss")[0].tolist() == [step for step in range(steps) if step != 7]


def test_a_setting_that_an_ordinary_run_shares_is_not_blamed(tmp_path):
    for at in range(6):
        values = sweeps.losses(at, floor=0.9 if at == 3 else 0.1)
        sweeps.board(tmp_path / f"run{at}", values, lr=at // 2, decay=float(at == 3))
    (finding,) = tensorlib.check(tensorlib.open(tmp_path))
    assert finding.advice == "It differs in decay (1, where the others have 0)."


def test_curves_alone_have_no_suspect(tmp_path):
    for seed in range(2):
        sweeps.board(tmp_path / str(seed), sweeps.losses(seed), seed=seed)
    found = tensorlib.compare(*(tensorlib.open(tmp_path / side) for side in "01"))
    assert (found.verdict, found.suspect, found.only_in_a) == ("differs", None, [])
    assert found.summary == ["They hold only curves, which differ from step 0 on: Loss/train."]


def test_a_final_metric_is_named_without_the_time_it_was_written_at(tmp_path):
    for side, accuracy in enumerate([0.5, 0.9]):
        with SummaryWriter(tmp_path / str(side)) as writer:
            writer.add_scalar("loss", 1.0, 0)
            writer.add_hparams({"seed": side}, {"hparam/accuracy": accuracy})
    found = tensorlib.compare(*(tensorlib.open(tmp_path / side) for side in "01"))
    assert found.summary[0] == "They hold only curves, which differ from step 0 on: hparam/accuracy."


def test_a_loss_that_has_not_fallen_gets_no_all_clear(tmp_path, cli):
    sweeps.board(tmp_path, np.full(60, 0.69))
    assert cli("check", tmp_path).out.startswith("No warning, but the loss hasn't fallen so far.")
