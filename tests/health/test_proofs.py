"""The figure of a finding holds what was measured."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import tensorlib
from tensorlib.core.selection import Selection
from tensorlib.figures import finding_figures
from tests.support.training import batch, fit, mlp, recording


def proof_of(rule, folder):
    run = tensorlib.open(folder)
    (finding,) = [finding for finding in tensorlib.check(run) if finding.rule == rule]
    return finding_figures.proof_figure(Selection(run), finding)


def train_on(batches, model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in batches:
        optimizer.zero_grad()
        functional.cross_entropy(model(x), y).backward()
        optimizer.step()


def test_the_mode_of_each_pass_in_a_script_s_second_training(tmp_path):
    with recording(tmp_path):
        train_on([batch() for _ in range(4)], mlp())
        train_on([batch() for _ in range(4)], nn.Sequential(mlp(1), nn.Dropout(0.1)).eval())
    (row,) = proof_of("wrong-mode", tmp_path).rows()
    assert (row["from step"], row["pass"], row["mode"], row["layers in the wrong mode"]) == (
        0,
        "training",
        "eval()",
        "1",
    )


def test_the_samples_that_reach_another_s_output(tmp_path):
    with recording(tmp_path):
        train_on([batch() for _ in range(3)], nn.Sequential(mlp(), nn.Softmax(0)))
    row = next(proof_of("batch-mixing", tmp_path).rows())
    assert row["other samples tried"] == row["that reach its output"] == 15


def test_an_eps_that_half_precision_loses(tmp_path):
    with recording(tmp_path):
        optimizer = torch.optim.Adam((model := mlp().half()).parameters())
        model(batch()[0].half()).sum().backward()
        optimizer.step()
    (row,) = proof_of("optimizer-eps", tmp_path).rows()
    assert (row["type"], row["eps"], row["eps in that type"]) == ("float16", 1e-8, 0)


def test_batches_that_stop_changing(tmp_path):
    with recording(tmp_path):
        train_on([batch() for _ in range(4)] + [batch()] * 16, mlp())
    assert [line.ys[-1] for line in proof_of("same-batch", tmp_path).lines] == [20, 5]


def test_the_labels_of_sorted_batches(tmp_path):
    with recording(tmp_path):
        train_on([(batch()[0], torch.full((16,), step // 8)) for step in range(24)], mlp())
    means, spreads = proof_of("unshuffled", tmp_path).lines
    assert (means.ys.tolist(), spreads.ys.max()) == ([step // 8 for step in range(24)], 0)


def test_the_size_of_the_updates(tmp_path):
    with recording(tmp_path):
        fit(model := mlp(), torch.optim.Adam(model.parameters(), 30), 40)
    largest = proof_of("learning-rate", tmp_path).lines[1].ys[0]
    # Adam's first update moves every value by the rate.
    assert largest == pytest.approx(max(30 / layer.weight.square().mean().sqrt().item() for layer in mlp()[::2]), 0.01)
