import numpy as np
import pytest
import torch

import tensorlib
from benchmarks.faults.symptoms import FAULTS, HEALTHY
from tensorlib.analysis.weights import measures
from tensorlib.core.selection import Selection
from tensorlib.figures import finding_figures
from tensorlib.figures.render import pictures
from tensorlib.health.rulebook import RULES
from tensorlib.semantics.axes import channel_axis
from tests.support.files import save_all
from tests.support.pictures import is_drawn_on

rng = np.random.default_rng(0)
CAUSES = {"frozen": "not-in-optimizer", "loss-diverged": "learning-rate", "loss-stalled": "bad-labels"}


def check(folder, series, **options):
    """Each name's arrays are saved at steps 0, 10, 20…"""
    arrays = {f"step_{10 * at}/{name}": array for name, saves in series.items() for at, array in enumerate(saves)}
    return tensorlib.check(tensorlib.open(save_all(folder, arrays)), **options)


def brief(findings):
    return [(finding.rule, finding.severity, finding.name, finding.step) for finding in findings]


def test_every_rule_has_a_planted_fault():
    assert {rule.id for rule in RULES.values() if rule.kind != "cause"} - FAULTS.keys() == {
        "evaluation-fails",
        "loss-too-good",
        "loss-zero",
        "massive-activations",
        "unfitted-batch",
    }


def test_no_rule_depends_on_another_having_run():
    run = tensorlib.open("demo:faulty")
    together = brief(tensorlib.check(run))
    alone = [finding for rule in RULES for finding in brief(tensorlib.check(run, mute=RULES.keys() - {rule}))]
    assert sorted(alone) == sorted(together)


@pytest.mark.parametrize("rule", FAULTS)
@pytest.mark.slow
def test_a_planted_symptom_is_found_first_or_beneath_its_cause(rule, tmp_path):
    torch.set_num_threads(1)
    findings = FAULTS[rule][1].run(tmp_path)
    assert findings[0].rule == CAUSES.get(rule, rule)
    assert rule in [finding.rule for finding in findings if finding.cause in (None, 0)]
    proof = finding_figures.proof_figure(Selection(tensorlib.open(tmp_path)), findings[0])
    assert proof.title.subject == {"loss-stalled": "train", "loss-diverged": "weights"}.get(rule, findings[0].name)
    assert is_drawn_on(pictures.png_of(proof))
    assert all(finding.cause is None or findings[finding.cause].cause is None for finding in findings)


@pytest.mark.parametrize("name", HEALTHY)
@pytest.mark.slow
def test_a_healthy_run_gets_no_alarm(name, tmp_path):
    torch.set_num_threads(1)
    assert [finding.message for finding in HEALTHY[name].run(tmp_path) if finding.severity != "note"] == []


def test_resnet18s_dead_channels(resnet18):
    run = tensorlib.open(resnet18)
    findings = tensorlib.check(run)

    dead = [finding for finding in findings if finding.rule == "dead-channels"]
    assert {finding.name: finding.channels for finding in dead} == {
        "conv1.weight": [11, 39, 47, 52, 60],
        "layer1.0.conv1.weight": [46, 52, 59],
    }
    assert all("Batch norm agrees." in finding.message for finding in dead)
    assert {finding.severity for finding in findings} == {"note"}
    assert measures.spectrum(run.tensor("fc.weight"), 0).stable_rank == pytest.approx(8.75, abs=0.005)


def test_the_demo():
    assert tensorlib.check(tensorlib.open("demo:healthy")) == []
    assert brief(finding for finding in tensorlib.check(tensorlib.open("demo:faulty")) if finding.cause is None) == [
        ("non-finite", "error", "activations/compress", 1290),
        ("wrong-mode", "warning", "loss", 1001),
        ("dead-channels", "warning", "block1.conv.weight", 400),
        ("frozen", "warning", "block2.conv.weight", 600),
        ("wrong-labels", "note", "input", 0),
        ("split-leak", "note", "input", 0),
    ]


def test_one_nan_is_one_finding_that_silences_the_rest(tmp_path):
    fine, broken = rng.normal(size=(4, 9)), np.full((4, 9), np.nan)
    series = {"a.grad": [fine, broken, broken], "z_output": [fine, broken, 0 * fine], "loss": [1.0, np.nan, 99.0]}
    (finding,) = check(tmp_path, series)
    assert brief([finding]) == [("non-finite", "error", "z_output", 10)]
    assert "2 tensors follow" in finding.message


def test_masks_holes_and_loss_scaling_are_no_errors(tmp_path):
    fine, mask = rng.normal(size=(4, 9)), np.triu(np.full((4, 4), -np.inf), 1)
    series = {"attention": [mask] * 3, "target": [[1.0, np.nan]] * 3, "a.grad": [fine, fine * np.inf, fine]}
    assert brief(check(tmp_path, series)) == [("non-finite", "note", "a.grad", 10)]


def test_a_function_is_told_from_its_values(tmp_path):
    silent = np.maximum(rng.normal(size=(64, 10)), 0) * (np.arange(10) > 6)
    series = {"activations/a": [silent], "activations/b": [np.tanh(20 * rng.normal(size=(64, 10)))]}
    series["activations/healthy"] = [np.maximum(rng.normal(size=(64, 10)), 0)]
    found = {finding.rule: (finding.name, finding.channels) for finding in check(tmp_path, series)}
    assert found == {"dead-units": ("activations/a", list(range(7))), "saturated": ("activations/b", [])}


def test_a_converged_run_may_have_tiny_gradients(tmp_path):
    tiny = {"fc.weight.grad": [1e-9 * rng.normal(size=(4, 9))] * 6}
    rules = [finding.rule for finding in check(tmp_path / "a", tiny | {"loss": [2, 0.1, 0.01, 0.01, 0.01, 0.01]})]
    assert "vanishing-gradient" not in rules
    assert check(tmp_path / "b", tiny)[0].rule == "vanishing-gradient"


def test_reductions_alone_are_enough(tmp_path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model[1].parameters(), 0.1)
    with tensorlib.Recorder(tmp_path, model, every=1, summary_only=".") as recorder:
        for _ in range(3):
            model(torch.randn(8, 4)).sum().backward()
            recorder.step()
            optimizer.step()
            model.zero_grad()
    assert [(finding.rule, finding.name, finding.step) for finding in tensorlib.check(tensorlib.open(tmp_path))] == [
        ("not-in-optimizer", "0.weight", 0),
        ("frozen", "0.weight", 0),
    ]


def test_the_command_gives_the_same_with_an_exit_status(cli, tmp_path):
    findings = check(tmp_path, {"loss": [1.0, 30.0, 0.5]})
    result = cli("check", tmp_path, "--json")

    assert brief(findings) == [("loss-diverged", "warning", "loss", 10)]
    assert (result.status, result.json["findings"][0]["message"]) == (0, findings[0].message)
    assert {"rule", "severity", "name", "step", "channels", "message", "cause"} <= result.json["findings"][0].keys()
    assert cli("check", tmp_path, "--fail-on", "warning").status == 1
    assert cli("check", tmp_path, "--fail-on", "note", "--set", "diverged_growth=50").status == 0
    assert "frozen" in result.json["unchecked"]
    assert "Muted: loss-diverged" in cli("check", tmp_path, "--mute", "loss-diverged").out
    assert cli("check", tmp_path, "--mute", "typo").status == cli("check", tmp_path, "--set", "a=1").status == 2


def test_quantisation_noise_and_rank_agree_with_torch():
    weight = torch.randn(300, 256, generator=torch.Generator().manual_seed(0)) * torch.linspace(0.1, 3, 300)[:, None]
    tensor, peak = tensorlib.open({"kernel": weight.T}).tensor("kernel"), weight.abs().max()

    def by_rows(rows, levels):
        zeros = torch.zeros(len(rows), dtype=torch.int32)
        return torch.fake_quantize_per_channel_affine(rows, rows.abs().amax(1) / levels, zeros, 0, -levels, levels)

    copies = [by_rows(weight.reshape(1, -1), 127), by_rows(weight, 127), by_rows(weight.reshape(-1, 32), 7)]
    copies += [weight.half(), weight.bfloat16(), (weight * 448 / peak).to(torch.float8_e4m3fn).float() * peak / 448]
    expected = [20 * (weight.norm() / (weight - copy.reshape(300, 256)).norm()).log10().item() for copy in copies]
    assert measures.quantisation_error(tensor, channel_axis(tensor)).snr_db == pytest.approx(expected, abs=0.01)

    singular = torch.linalg.svdvals(weight.double())
    np.testing.assert_allclose(measures.spectrum(tensor, 1).singular_values, singular, rtol=1e-6)
    entropy = torch.special.entr(singular / singular.sum()).sum()
    assert measures.spectrum(tensor, 1).effective_rank == pytest.approx(entropy.exp().item())
