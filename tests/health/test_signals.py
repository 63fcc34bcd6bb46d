"""Rules go by what they measure, and not by a layer's name, a batch's size or a lack of other findings."""

import numpy as np
import pytest
import scipy.stats
import torch
from sklearn.metrics import r2_score
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import tensorlib
from tensorlib.analysis import batches
from tensorlib.health.measurement import Measurement, first_fault
from tensorlib.health.rule import warning
from tests.support.training import recording


def severities(folder, model, batch_at, steps=40, rate=1e-2, held_out=None):
    optimizer = torch.optim.Adam(model.parameters(), rate)
    with recording(folder):
        for step in range(steps):
            inputs, labels = batch_at(step)
            optimizer.zero_grad()
            functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            if held_out is not None and step % 10 == 9:
                with torch.no_grad():
                    model.eval()(held_out)
                model.train()
    return {finding.rule: finding.severity for finding in reversed(tensorlib.check(tensorlib.open(folder)))}


def batch(size=32):
    labels = torch.randint(4, (size,))
    return torch.randn(size, 8) + 3 * functional.one_hot(labels, 8), labels


class Detaching(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name, self.head = name, nn.Linear(16, 4)
        self.add_module(name, nn.Linear(8, 16))

    def forward(self, inputs):
        return self.head(getattr(self, self.name)(inputs).detach())


@pytest.mark.parametrize(("name", "severity"), [("encoder", "warning"), ("aux_encoder", "warning"), ("pooler", "note")])
def test_a_detached_layer_is_reported_whatever_its_name(name, severity, tmp_path):
    torch.manual_seed(0)
    assert severities(tmp_path, Detaching(name), lambda step: batch())["cut-off"] == severity


@pytest.mark.parametrize("size", [32, 50, 100])
@pytest.mark.parametrize(("held_out", "severity"), [(400, "warning"), (10, "note")])
def test_a_repeated_batch_is_judged_alike_at_any_size(size, held_out, severity, tmp_path):
    torch.manual_seed(0)
    inputs, labels = batch(size)
    found = severities(tmp_path, nn.Linear(8, 4), lambda step: (inputs.clone(), labels), held_out=batch(held_out)[0])
    assert found["same-batch"] == severity


class Scrambling(nn.Linear):
    def forward(self, inputs):
        return super().forward(torch.sin(1000 * inputs))


@pytest.mark.parametrize("is_shuffled", [True, False])
def test_labels_are_blamed_only_if_they_are_unrelated_to_the_inputs(is_shuffled, tmp_path):
    """Both trainings stall, but one because its model destroys the inputs."""
    torch.manual_seed(0)

    def batch_at(step):
        inputs, labels = batch(64)
        return inputs, labels[torch.randperm(64)] if is_shuffled else labels

    found = severities(tmp_path, (nn.Linear if is_shuffled else Scrambling)(8, 4), batch_at, steps=210)
    assert (found["loss-stalled"], "bad-labels" in found) == ("warning", is_shuffled)


@pytest.mark.parametrize(("kind", "shares"), [("binary", [0.5, 0.5]), ("binary", [0.8, 0.2]), ("classes", [0.25] * 4)])
def test_chance_is_the_labels_entropy_on_average_over_batches(kind, shares):
    labels = np.random.default_rng(0).choice(len(shares), (1000, 32), p=shares)
    chances = [batches.of_target(kind, batch, 1.0, len(shares)).chance for batch in labels]
    assert np.mean(chances) == pytest.approx(scipy.stats.entropy(shares), abs=0.006)


@pytest.mark.parametrize(
    ("measured", "judgement"),
    [
        ([(0.02, "warning", 0), (0.3, "warning", 0)], [(1, "warning")]),
        ([(0.3, "note", 0), (0.02, "warning", 0)], [(0, "note")]),
        ([(0.02, "warning", 0)], [(0, "note")]),
        ([(0.02, "error", 0)], [(0, "error")]),
        ([(0, "warning", 0), (0.3, "warning", 0.5)], []),
    ],
)
def test_one_limit_judges_every_measurement_of_a_signal(measured, judgement):
    measurements = [
        Measurement(value, warning("loss", step, "", "", severity), least)
        for step, (value, severity, least) in enumerate(measured)
    ]
    faults = first_fault([None, *measurements], 0.05)
    assert [(fault.finding.step, fault.finding.severity) for fault in faults] == judgement
    assert [fault.value for fault in faults] == [measured[step][0] for step, _ in judgement]


@pytest.mark.parametrize(
    ("warm_up", "limit", "expected"), [(100, 0.3, [0.6]), (100, 0.7, []), (50, 0.3, []), (50, 0.1, [0.2])]
)
def test_one_threshold_says_how_much_of_a_plan_may_go_unreached(warm_up, limit, expected, tmp_path):
    model = nn.Linear(8, 4)
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, 2 * warm_up, pct_start=0.5)
    with recording(tmp_path):
        for inputs, labels in (batch() for _ in range(40)):
            optimizer.zero_grad()
            functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            scheduler.step()
    findings = tensorlib.check(tmp_path, thresholds={"off_plan_share": limit})
    shares = [finding.evidence["off_plan_share"] for finding in findings if finding.rule == "schedule"]
    assert shares == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(("every", "severity"), [(1, "warning"), (5, "note")])
def test_batches_without_a_label_are_a_note_unless_they_are_most(every, severity, tmp_path):
    torch.manual_seed(0)
    model = nn.Linear(8, 4)
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    with recording(tmp_path):
        for step, (inputs, labels) in enumerate(batch() for _ in range(40)):
            optimizer.zero_grad()
            labels = labels if step % every else torch.full_like(labels, -100)
            functional.cross_entropy(model(inputs), labels, reduction="sum").backward()
            optimizer.step()
    assert [finding.severity for finding in tensorlib.check(tmp_path) if finding.rule == "bad-labels"] == [severity]


def test_a_loose_fit_in_other_units_is_a_mapping_of_labels(tmp_path):
    torch.manual_seed(0)
    model, inputs = nn.Linear(8, 1), torch.randn(81, 32, 8)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    with recording(tmp_path):
        for part in inputs[:72]:
            optimizer.zero_grad()
            functional.mse_loss(model(part), part[:, :1]).backward()
            optimizer.step()
        held_out = inputs[72:].flatten(0, 1)
        targets = 2.5 * held_out[:, :1] + 2 * torch.randn(len(held_out), 1)
        with torch.no_grad():
            functional.mse_loss(predictions := model.eval()(held_out), targets)
    (finding,) = [finding for finding in tensorlib.check(tmp_path) if finding.rule == "label-mapping"]
    attainable = scipy.stats.pearsonr(targets[:, 0], predictions[:, 0]).statistic ** 2
    assert finding.evidence["misread_share"] == pytest.approx(1 - r2_score(targets, predictions) / attainable, rel=1e-4)


def test_inputs_that_drift_to_a_constant_have_a_finite_signal(tmp_path):
    class Shrinking(TensorDataset):
        def __getitem__(self, index):
            inputs, label = super().__getitem__(index)
            return inputs.sub_(inputs.mean()).mul_(0.1).round_(decimals=2), label

    torch.manual_seed(0)
    loader = DataLoader(Shrinking(*batch(64)), 16, shuffle=True)
    batches_of_epochs = (pair for _ in range(4) for pair in loader)
    severities(tmp_path, nn.Linear(8, 4), lambda step: next(batches_of_epochs), steps=16)
    (finding,) = [finding for finding in tensorlib.check(tmp_path) if finding.rule == "data-drift"]
    assert finding.evidence["last"] == 0 < 1e6 < finding.evidence["drift_ratio"]
