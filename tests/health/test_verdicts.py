"""What a check says of what it didn't read, didn't judge, or could only work out from saved tensors."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from torch.nn import functional

import tensorlib
from tensorlib.health.rulebook import RULES
from tests.support.files import save_all
from tests.support.training import fit, mlp, recording

rng = np.random.default_rng(0)
ALL_CLEAR = "Nothing wrong was found"


def dumped(folder, series, gap=10):
    arrays = {f"step_{gap * at}/{name}": array for name, saves in series.items() for at, array in enumerate(saves)}
    return tensorlib.check(tensorlib.open(save_all(folder, arrays)))


def brief(findings):
    return [(finding.rule, finding.severity, finding.step) for finding in findings]


def test_a_clean_array_is_clear_and_short(cli, tmp_path):
    np.save(tmp_path / "a.npy", rng.normal(size=(4, 9)))
    result = cli("check", tmp_path / "a.npy")
    assert (result.status, result.out.startswith(ALL_CLEAR), len(result.out.splitlines())) == (0, True, 4)


def test_a_checkpoint_that_is_cut_short_is_an_error(cli, tmp_path):
    path = tmp_path / "model.safetensors"
    save_file({"a.weight": rng.normal(size=(9, 9)), "b.weight": np.full((9, 9), np.nan)}, path)
    path.write_bytes(path.read_bytes()[:-100])
    result = cli("check", path)
    assert (result.status, ALL_CLEAR in result.out) == (1, False)
    assert brief(tensorlib.check(tensorlib.open(path))) == [("unreadable", "error", None)]
    assert cli("export", path, "--format", "html", "--out", tmp_path / "out").json is None
    assert "b.weight" in (tmp_path / "out/report.html").read_text("utf-8")


def test_a_valid_file_of_another_kind_is_a_warning(tmp_path):
    np.save(tmp_path / "a.npy", rng.normal(size=9))
    np.save(tmp_path / "words.npy", np.array(["a", "b"]))
    assert tensorlib.check(tensorlib.open(tmp_path)) == []  # Text can hide no fault.
    rng.normal(size=9).tofile(tmp_path / "dump.bin")
    assert brief(tensorlib.check(tensorlib.open(tmp_path))) == [("unreadable", "warning", None)]


def test_what_is_passed_over_or_muted_is_not_clear(cli, tmp_path):
    np.save(tmp_path / "fc.weight.npy", np.outer(rng.uniform(1, 2, 2100), rng.normal(size=2100)).astype("f4"))
    np.save(tmp_path / "long.weight.npy", rng.normal(size=(5000, 16)))
    result = cli("check", tmp_path, "--json", "--set", "duplicate_cosine=0.9").json
    assert ALL_CLEAR not in result["verdict"]
    assert "Copies in long.weight" in result["passed_over"][0]
    assert cli("check", tmp_path, "--mute", ",".join(RULES)).out.startswith("Nothing was checked. Muted: ")


def test_empty_weights_are_one_warning():
    empty = {f"layers.{at}.lora_{side}.weight": np.zeros(0, "f4") for at in range(2) for side in "AB"}
    (finding,) = tensorlib.check(tensorlib.open(empty | {"head.weight": rng.normal(size=(4, 16))}))
    assert (finding.rule, finding.severity, {finding.name, *finding.others}) == (
        "initialisation",
        "warning",
        set(empty),
    )


def test_infinities_are_not_counted_as_nan():
    (finding,) = tensorlib.check(tensorlib.open({"a": np.array([np.nan, np.inf, np.inf, 1])}))
    assert "(1 of 4 values, and 2 more infinite)" in finding.message
    assert finding.evidence == {"non_finite": 3, "nan": 1, "infinite": 2, "values": 4}


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ([-1.0, -2, -2.5, -2.8, -2.9, 4e3, 9e8], [("loss-diverged", "error", 500)]),
        ([1.0, -1, -2, -2.5, -2.8, -2.9], []),
        ([0.7, 0.69, 0.71, 0.7, 0.7, 0.69], [("loss-stalled", "note", 500)]),
        ([-1.0, -30, -200, -900, -3e3, -9e3], [("loss-sign", "warning", 0)]),
    ],
)
def test_a_loss_of_unknown_form(losses, expected, tmp_path):
    assert brief(dumped(tmp_path, {"loss": losses}, gap=100)) == expected


def test_a_mechanism_is_a_note_while_the_loss_falls(tmp_path):
    silent = [np.maximum(rng.normal(size=(64, 10)), 0) * (np.arange(10) > 6)] * 5
    falling = dumped(tmp_path / "a", {"relu_output": silent, "loss": [2, 1, 0.5, 0.2, 0.1]})
    rising = dumped(tmp_path / "b", {"relu_output": silent, "loss": [2.0, 1, 50, 60, 70]})
    assert brief(falling) == [("dead-units", "note", 0)]
    assert ("dead-units", "warning", 0) in brief(rising)


LABELS, COLUMN = torch.arange(32) % 5, torch.linspace(-1, 1, 32)


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize(
    ("ending", "target", "loss", "rules"),
    [
        (lambda x: x, LABELS, functional.cross_entropy, []),
        (lambda x: x.log_softmax(1), LABELS, functional.nll_loss, []),
        (lambda x: x.softmax(1), LABELS, functional.cross_entropy, ["loss-input"]),
        (lambda x: x.relu(), LABELS, functional.cross_entropy, ["loss-input"]),
        (lambda x: x.log_softmax(0), LABELS, functional.nll_loss, ["loss-input"]),
        (lambda x: x, LABELS, functional.nll_loss, ["loss-input"]),
        (lambda x: x, LABELS, lambda *both: -functional.cross_entropy(*both), ["loss-sign"]),
        (lambda x: x[:, 0], COLUMN, functional.mse_loss, []),
        (lambda x: x[:, :1], COLUMN, functional.mse_loss, ["loss-broadcast"]),
    ],
)
def test_a_loss_is_told_from_dumps_alone(ending, target, loss, rules, tmp_path):
    outputs = [ending(torch.tensor(rng.normal(size=(32, 5)), dtype=torch.float32)) for _ in range(2)]
    series = {"output": outputs, "target": [target] * 2, "loss": [loss(output, target) for output in outputs]}
    findings = dumped(tmp_path, {name: [tensor.numpy() for tensor in saves] for name, saves in series.items()})
    assert [finding.rule for finding in findings if finding.kind == "cause"] == rules


def test_a_loop_without_backward(tmp_path):
    model = mlp()
    with recording(tmp_path):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(5):
            model(torch.randn(8, 4))
            optimizer.step()
    assert "backward is never called" in tensorlib.check(tensorlib.open(tmp_path))[0].message


def test_a_log_that_makes_no_sense_is_said_and_spoils_nothing_else(cli, tmp_path):
    model = mlp()
    with recording(tmp_path):
        fit(model, torch.optim.SGD(model.parameters(), 0.1), 5)
    with (tmp_path / "log/worker_0.jsonl").open("a") as log:
        log.write(json.dumps({"step": 4, "mode": "train", "facts": {"audit": {"parameters": 3}}}) + "\n")
    result = cli("check", tmp_path, "--json").json
    assert ALL_CLEAR not in result["verdict"]
    assert "non-finite" in result["checked"]


def test_a_task_that_is_learnt_at_once_gets_a_note(tmp_path):
    model = torch.nn.Linear(2, 2)
    torch.nn.init.zeros_(model.weight)
    torch.nn.init.zeros_(model.bias)
    with recording(tmp_path):
        optimizer = torch.optim.SGD(model.parameters(), 1)
        for _ in range(60):
            labels = torch.randint(2, (32,))
            optimizer.zero_grad()
            functional.cross_entropy(8 * model(2.0 * functional.one_hot(labels, 2) - 1), labels).backward()
            optimizer.step()
    assert ("loss-too-good", "note") in [finding[:2] for finding in brief(tensorlib.check(tensorlib.open(tmp_path)))]


@pytest.mark.parametrize(("rate", "is_blamed"), [(3e-2, True), (1e-4, False)])
def test_a_fine_tune_that_wipes_out_its_weights_blames_the_rate(rate, is_blamed, tmp_path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.LayerNorm(64), torch.nn.Linear(64, 3))
    with torch.no_grad():
        for layer in model[::2]:  # Trained weights have heavy tails.
            layer.weight.copy_(0.1 * torch.distributions.StudentT(3).sample(layer.weight.shape))
    with recording(tmp_path, every=20):
        optimizer = torch.optim.Adam(model.parameters(), rate)
        for _ in range(60):
            optimizer.zero_grad()
            functional.cross_entropy(model(torch.randn(128, 32)), torch.randint(3, (128,))).backward()
            optimizer.step()
    messages = [finding.message for finding in tensorlib.check(tensorlib.open(tmp_path))]
    assert any("too high for trained weights" in message for message in messages) == is_blamed
