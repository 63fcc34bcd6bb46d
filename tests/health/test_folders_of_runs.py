import pytest
import torch
from torch.nn import functional

import tensorlib
from tensorlib.core.selection import Selection
from tensorlib.figures import finding_figures
from tests.support.training import batch, mlp

pytestmark = pytest.mark.slow


def train(folder, seed, noise=0.0, clears=True):
    model = mlp(seed)
    optimizer = torch.optim.SGD(model.parameters(), 0.3 if clears else 0.001)
    with tensorlib.Recorder(folder, model, config={"seed": seed, "noise": noise}) as recorder:
        for step in range(150):
            x, y = batch()
            y = torch.where(torch.rand(len(y)) < noise * (step >= 75), torch.randint(3, y.shape), y)
            (loss := functional.cross_entropy(model(x), y)).backward()
            recorder.step(loss=loss)
            optimizer.step()
            if clears:
                optimizer.zero_grad()


def test_ordinary_seeds_are_clear_and_the_odd_run_is_named(tmp_path, cli):
    for seed in range(10):
        train(tmp_path / f"seed{seed}", seed)
    result = cli("check", tmp_path, "--json").json
    assert (result["findings"], "odd-run" in result["checked"]) == ([], True)

    train(tmp_path / "noisy", 10, noise=0.6)
    findings = tensorlib.check(tensorlib.open(tmp_path))
    (finding,) = [finding for finding in findings if finding.rule == "odd-run"]
    assert (finding.rule, finding.run, finding.name, 75 <= finding.step < 85) == (
        "odd-run",
        "noisy",
        "noisy/loss",
        True,
    )
    assert finding.advice == "It differs in noise (0.6, where the others have 0)."
    *others, odd = finding_figures.proof_figure(Selection(tensorlib.open(tmp_path)), finding).lines
    assert (len(others), odd.name, odd.ys[-20:].mean() > max(line.ys[-20:].mean() for line in others)) == (
        10,
        "noisy",
        True,
    )
    assert {finding.run for finding in findings} == {"noisy"}
    assert cli("check", tmp_path, "--mute", "loss-diverged,loss-stalled,bad-labels").out.startswith(
        "noisy departs from"
    )


def test_each_run_and_what_lies_beside_them_is_checked_on_its_own(tmp_path):
    train(tmp_path / "a", 0)
    train(tmp_path / "b", 1, clears=False)
    torch.save({"fc.weight": torch.full((3, 3), torch.nan)}, tmp_path / "last.pt")
    findings = [finding for finding in tensorlib.check(tensorlib.open(tmp_path)) if finding.cause is None]
    assert [(finding.rule, finding.run, finding.name) for finding in findings] == [
        ("non-finite", None, "fc.weight"),
        ("gradients-not-cleared", "b", "b/loss"),
    ]
