"""Passes without gradients are recorded whole, and score as the script scores them."""

import copy

import numpy as np
import pytest
import torch
from sklearn.metrics import accuracy_score
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import tensorlib
from tensorlib.analysis.samples import review
from tensorlib.core.selection import Selection
from tensorlib.figures import sample_figures
from tensorlib.figures.catalogue import build
from tests.support.language import texts, tiny_llama, tokenizer
from tests.support.training import fit, mlp, recording

X = torch.randn(50, 4, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(1)


def batches():
    return zip(X.split(16), Y.split(16), strict=True)


def by_argmax(model):
    return sum((model(x).argmax(1) == y).sum().item() for x, y in batches()) / 50


def by_view_as(model):
    guesses = ((model(x).max(1, keepdim=True)[1], y) for x, y in batches())
    return sum(guess.eq(y.view_as(guess)).sum().item() for guess, y in guesses) / 50


def by_top_k(model):
    guesses = ((model(x).topk(2)[1].t(), y) for x, y in batches())
    return sum(top.eq(y.view(1, -1).expand_as(top))[:1].sum().item() for top, y in guesses) / 50


def at_the_end(model):
    return (torch.cat([model(x).softmax(1).argmax(1) for x, _ in batches()]) == Y).float().mean().item()


def outside_torch(model):
    return accuracy_score(
        Y, np.concatenate([model(x).numpy() for x, _ in DataLoader(TensorDataset(X, Y), 16)]).argmax(1)
    )


def in_its_own_way(model):
    return sum(((model(x) + torch.tensor([1, 0, 0])).argmax(1) == y).sum().item() for x, y in batches()) / 50


def of_a_later_copy(model):
    return by_argmax(copy.deepcopy(model))


def part_by_part(model):
    return sum((model[2](model[1](model[0](x))).argmax(1) == y).sum().item() for x, y in batches()) / 50


def with_gradients(model):
    with torch.enable_grad():
        return by_argmax(model.eval())


def by_forward(model):
    return sum((model.forward(x).argmax(1) == y).sum().item() for x, y in batches()) / 50


def by_a_copy_s_forward(model):
    return by_forward(copy.deepcopy(model))


def one_at_a_time(model):
    return sum(bool(model(x).argmax().item() == y) for x, y in zip(X, Y, strict=True)) / 50


def by_two_numbers(model):
    return sum(model(x).argmax().item() == y.item() for x, y in zip(X, Y, strict=True)) / 50


BY_HAND = by_forward, by_a_copy_s_forward, one_at_a_time, by_two_numbers
METRICS = by_argmax, by_view_as, by_top_k, at_the_end, outside_torch, in_its_own_way, of_a_later_copy, part_by_part


@pytest.mark.parametrize("metric", [*METRICS, *BY_HAND, with_gradients])
def test_the_score_is_the_script_s_own(metric, cli, tmp_path):
    with recording(tmp_path):
        fit(model := mlp(), torch.optim.SGD(model.parameters(), 0.1), 9)
        with torch.no_grad():
            expected = metric(model)
    answer, run = cli("score", tmp_path, "--json").json, tensorlib.open(tmp_path)

    assert (answer["samples"], answer["metrics"]["accuracy"], run.notes) == (50, pytest.approx(expected), [])
    assert run.curve("accuracy", "eval")[1] == pytest.approx([expected])
    assert "This is the evaluation at test_evaluations.py:" in " ".join(answer["notes"])


def test_values_and_masks_are_scored_too(cli, tmp_path):
    pictures, masks = torch.randn(10, 1, 20, 20), torch.zeros(10, 20, 20, dtype=torch.long)
    masks[:, 5:15] = 1
    for name, model, x, y, loss_of in [
        ("mae", nn.Linear(4, 1), X, X[:, :1] * 3, functional.l1_loss),
        ("pixel_accuracy", nn.Conv2d(1, 2, 1), pictures, masks, functional.cross_entropy),
    ]:
        with recording(tmp_path / name):
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            loss_of(model(x), y).backward()
            optimizer.step()
            with torch.inference_mode():
                outputs = (model(part) for part in x.split(4))
                scores = [
                    (out - part).abs() if name == "mae" else out.argmax(1) == part
                    for out, part in zip(outputs, y.split(4), strict=True)
                ]
        assert cli("score", tmp_path / name, "--json").json["metrics"][name] == pytest.approx(
            torch.cat(scores).float().mean().item()
        )


def loader_of(y=Y):
    return DataLoader(TensorDataset(X, y), 8)


def trained(model, loss_of=functional.cross_entropy, y=Y):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, target in loader_of(y):
        optimizer.zero_grad()
        loss_of(model(x), target).backward()
        optimizer.step()
    return model


def test_two_models_that_take_turns_on_a_loader_are_each_scored_whole(tmp_path):
    with recording(tmp_path):
        model, average, hits = trained(mlp()), mlp(1).eval(), [0, 0]
        with torch.no_grad():
            for x, y in loader_of():
                hits[0] += int((model(x).argmax(1) == y).sum())
                hits[1] += int((average(x).argmax(1) == y).sum())
    scored = [(found.samples, round(50 * found.accuracy)) for found in last_evaluations(tmp_path)]
    assert scored == [(50, count) for count in hits]


def last_evaluations(folder):
    steps = tensorlib.open(folder).facts(None).steps.values()
    return list([facts.evaluated for facts in steps if facts.evaluated][-1].values())


def test_a_cell_that_is_unrolled_by_hand_is_scored_on_its_last_output(tmp_path):
    def unrolled(x):
        state = torch.zeros(len(x), 3)
        for column in x.split(1, 1):
            state = cell(column, state)
        return state

    with recording(tmp_path):
        optimizer = torch.optim.SGD((cell := nn.RNNCell(1, 3)).parameters(), 0.1)
        functional.cross_entropy(unrolled(X), Y).backward()
        optimizer.step()
        with torch.no_grad():
            hits = sum(int((unrolled(x).argmax(1) == y).sum()) for x, y in loader_of())
    assert [(found.samples, round(50 * found.accuracy)) for found in last_evaluations(tmp_path)] == [(50, hits)]


@pytest.mark.parametrize("reason", [None, "features", "shifted labels", "placeholders", "several labels"])
def test_a_loader_s_labels_stand_for_targets_only_where_they_suit_the_task(reason, tmp_path):
    labels = {"shifted labels": Y + 1, "placeholders": 0 * Y}.get(reason, Y)
    with recording(tmp_path):
        if reason == "shifted labels":
            model = trained(mlp(), lambda scores, y: functional.cross_entropy(scores, y - 1), labels)
        elif reason == "several labels":
            bits = functional.binary_cross_entropy_with_logits
            model = trained(mlp(), lambda scores, y: bits(scores, (y[:, None] >= torch.arange(3)).float()))
        else:
            model = trained(mlp())
        with torch.no_grad():
            assert len([(model[0] if reason == "features" else model)(x).numpy() for x, _ in loader_of(labels)]) == 7
    assert [found.targets for found in last_evaluations(tmp_path)] == [0 if reason else 50]


def test_features_taken_afterwards_leave_the_evaluation_in_place(cli, tmp_path):
    with recording(tmp_path):
        model, loader = trained(mlp()), loader_of()
        with torch.no_grad():
            hits = sum(int((model(x).argmax(1) == y).sum()) for x, y in loader)
            assert len([model[0](x) for x, _ in loader]) == 7
    answer = cli("score", tmp_path, "--json").json
    assert (answer["samples"], answer["metrics"]["accuracy"]) == (50, pytest.approx(hits / 50))


def test_an_autoencoder_s_pixels_are_scored_as_values(cli, tmp_path):
    model, pixels = nn.Sequential(nn.Linear(4, 4), nn.Sigmoid()), torch.rand(50, 4)
    with recording(tmp_path):
        trained(model, functional.binary_cross_entropy, pixels)
        with torch.no_grad():
            functional.binary_cross_entropy(output := model(X), pixels)
    assert cli("score", tmp_path, "--json").json["metrics"]["mae"] == pytest.approx(
        float((output - pixels).abs().mean())
    )


def test_a_graph_s_held_out_nodes_are_no_leak(tmp_path):
    with recording(tmp_path):
        optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.1)
        for _ in range(5):
            optimizer.zero_grad()
            functional.cross_entropy(model(X)[:30], Y[:30]).backward()
            optimizer.step()
        with torch.no_grad():
            test_loss = functional.cross_entropy(model(X)[30:], Y[30:])
    assert test_loss > 0 and "split-leak" not in [finding.rule for finding in tensorlib.check(tmp_path)]


@pytest.mark.parametrize("pick", [torch.arange(50).__getitem__, lambda rows: rows, "mask"])
def test_each_set_of_a_graph_s_nodes_is_scored_and_training_s_comes_last(pick, cli, tmp_path):
    sets = slice(0, 20), slice(20, 35), slice(35, 50)
    sets = [torch.isin(torch.arange(50), torch.arange(50)[rows]) if pick == "mask" else pick(rows) for rows in sets]
    with recording(tmp_path):
        optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            functional.cross_entropy(model(X)[sets[0]], Y[sets[0]]).backward()
            optimizer.step()
            with torch.no_grad():
                guesses = model(X).argmax(1)
                expected = [float((guesses[rows] == Y[rows]).float().mean()) for rows in sets]
    found = [(evaluation.samples, evaluation.accuracy) for evaluation in last_evaluations(tmp_path)]
    assert found == [
        (15, pytest.approx(expected[1])),
        (15, pytest.approx(expected[2])),
        (20, pytest.approx(expected[0])),
    ]
    answer = cli("score", tmp_path, "--json").json
    assert (answer["samples"], answer["metrics"]["accuracy"]) == (15, pytest.approx(expected[1]))


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
def test_no_way_of_indexing_an_output_fails_for_being_followed(tmp_path):
    def picks(output):
        rows = torch.tensor([1, 40])
        indexed = output[[[0, 1], [1, 2]]], output[rows].flatten()[[5]], output.T[2][rows], output.flatten()[100:]
        return [part.tolist() for part in indexed], output[0].argmax().item(), (Y[0] == np.arange(3)).tolist()

    with recording(tmp_path):
        optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.1)
        functional.cross_entropy(model(X)[:30], Y[:30]).backward()
        optimizer.step()
        with torch.no_grad():
            followed = picks(model(X))
    assert (followed, tensorlib.open(tmp_path).notes) == (picks(model(X).detach()), [])


MASKED_COUNTS = {
    "guesses": lambda logits, tags, mask: (logits.argmax(-1)[mask] == tags[mask]).sum(),
    "logits": lambda logits, tags, mask: (logits[mask].argmax(-1) == tags[mask]).sum(),
    "flat": lambda logits, tags, mask: (logits.flatten(0, 1)[mask.flatten()].argmax(1) == tags[mask]).sum(),
    "hits": lambda logits, tags, mask: ((logits.argmax(-1) == tags) & mask).sum(),
}


@pytest.mark.parametrize("pad", [0, -100])
@pytest.mark.parametrize("count", MASKED_COUNTS)
def test_a_tagger_s_padding_is_left_out_as_its_script_leaves_it_out(count, pad, cli, tmp_path):
    torch.manual_seed(0)
    words, model = torch.randint(1, 30, (20, 9)), nn.Sequential(nn.Embedding(30, 4), nn.Linear(4, 5))
    mask = torch.arange(9) < torch.randint(2, 9, (20, 1))
    words, tags = words * mask, (words % 4 + 1).masked_fill(~mask, pad)
    with recording(tmp_path):
        optimizer = torch.optim.SGD(model.parameters(), 1)
        functional.cross_entropy(model(words).flatten(0, 1), tags.flatten(), ignore_index=pad).backward()
        optimizer.step()
        with torch.no_grad():
            parts = zip(words.split(8), tags.split(8), mask.split(8), strict=True)
            hits = sum(int(MASKED_COUNTS[count](model(x), y, real)) for x, y, real in parts)
    assert cli("score", tmp_path, "--json").json["metrics"]["accuracy"] == pytest.approx(hits / int(mask.sum()))
    assert "padding" not in [finding.rule for finding in tensorlib.check(tmp_path)]


class TwoBranches(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.head = nn.Linear(2, 3), nn.Linear(2, 3), nn.Linear(3, 3)

    def forward(self, x):
        return self.head(self.left(x[:, :2]) - torch.ones(len(x), 3) + self.right(x[:, 2:]))


def test_a_direct_forward_through_two_branches_is_one_evaluation_at_its_caller_s_line(tmp_path):
    with recording(tmp_path):
        model = trained(TwoBranches())
        with torch.no_grad():
            expected = by_forward(model)
    (found,) = last_evaluations(tmp_path)
    line = f"test_evaluations.py:{by_forward.__code__.co_firstlineno + 1}"
    assert (found.passes, found.samples, found.accuracy, found.source) == (4, 50, pytest.approx(expected), line)


def test_held_out_data_is_scored_rather_than_training_s_that_came_first(cli, tmp_path):
    with recording(tmp_path):
        model = trained(mlp())
        with torch.no_grad():
            functional.cross_entropy(model(X), Y)
            expected = float((model(-X[:20]).argmax(1) == Y[:20]).float().mean())
    answer = cli("score", tmp_path, "--json").json
    assert (answer["samples"], answer["metrics"]["accuracy"]) == (20, pytest.approx(expected))


def test_a_metric_is_not_said_to_pass_where_no_targets_were_found(cli, tmp_path):
    for name, evaluate in ("scored", by_argmax), ("unscored", lambda model: model(-X).numpy()):
        with recording(tmp_path / name):
            model = trained(mlp())
            with torch.no_grad():
                evaluate(model)
        assert ("wrong-metric" in cli("check", tmp_path / name, "--json").json["checked"]) == (name == "scored")


def test_two_calls_on_one_line_are_two_evaluations(tmp_path):
    with recording(tmp_path):
        model = trained(mlp())
        with torch.no_grad():
            losses = functional.cross_entropy(model(2 * X), Y), functional.cross_entropy(model(-X[:20]), Y[:20])
    assert [found.loss for found in last_evaluations(tmp_path)] == pytest.approx(list(map(float, losses)))


def test_a_model_is_evaluated_after_its_adapter_is_merged(tmp_path):
    from peft import LoraConfig, get_peft_model

    with recording(tmp_path):
        model = trained(get_peft_model(mlp(), LoraConfig(target_modules=["0", "2"]))).merge_and_unload()
        with torch.no_grad():
            loss = functional.cross_entropy(model.eval()(X), Y)
    assert [found.loss for found in last_evaluations(tmp_path)] == pytest.approx([float(loss)])


def test_a_generator_s_output_is_not_scored_against_its_critic_s_labels(cli, tmp_path):
    with recording(tmp_path):
        generator, critic = nn.Linear(4, 2), nn.Linear(2, 1)
        optimizer = torch.optim.SGD([*generator.parameters(), *critic.parameters()], 0.1)
        functional.binary_cross_entropy_with_logits(critic(generator(X))[:, 0], (Y > 0).float()).backward()
        optimizer.step()
    prediction = cli("score", tmp_path, "--scores", "logits", "--json").json["prediction"]
    assert tensorlib.open(tmp_path).info(prediction).shape == (50, 1)


def test_targets_that_only_an_iou_uses(cli, tmp_path):
    model, pictures, masks = nn.Conv2d(1, 3, 1), torch.randn(6, 1, 20, 20), torch.randint(3, (6, 20, 20))
    with recording(tmp_path):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        functional.cross_entropy(model(pictures), masks).backward()
        optimizer.step()
        with torch.no_grad():
            guesses = model(pictures).argmax(1)
        ious = [((guesses == c) & (masks == c)).sum() / ((guesses == c) | (masks == c)).sum() for c in range(3)]
    metrics = cli("score", tmp_path, "--mode", "eval", "--json").json["metrics"]
    assert metrics["miou"] == pytest.approx(float(sum(ious)) / 3)


def test_two_evaluations_of_one_step_stay_apart(tmp_path):
    with recording(tmp_path):
        fit(model := mlp(), torch.optim.SGD(model.parameters(), 0.1), 3)
        with torch.no_grad():
            for size in 20, 35:
                assert sum((model(x).argmax(1) == y).sum() for x, y in DataLoader(TensorDataset(X[:size], Y[:size]), 8))
    targets = tensorlib.open(tmp_path).tensors("target", mode="eval")
    assert [tensor.data.read().tolist() for tensor in targets] == [Y[:20].tolist(), Y[:35].tolist()]


def test_a_teacher_that_runs_at_every_step_is_seldom_followed(tmp_path):
    with recording(tmp_path):
        student, teacher = mlp(), mlp(1)
        optimizer = torch.optim.SGD(student.parameters(), 0.1)
        for _ in range(70):
            with torch.no_grad():
                wanted = teacher(X)
            functional.mse_loss(student(X), wanted).backward()
            optimizer.step()
    noted = [
        evaluation
        for facts in tensorlib.open(tmp_path).facts(None).steps.values()
        for evaluation in (facts.evaluated or {}).values()
    ]
    assert 3 < len(noted) < 12 and not any(evaluation.targets for evaluation in noted)


def test_an_export_after_an_evaluation_is_the_same(tmp_path):
    def traced():
        torch.manual_seed(0)
        model = nn.TransformerEncoderLayer(4, 2, 8, 0, batch_first=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model(X[None]).square().mean().backward()
        optimizer.step()
        with torch.no_grad():
            model.eval()(X[None])
            return str(torch.export.export(model, (X[None],)).graph)

    with recording(tmp_path):
        recorded = traced()
    assert recorded == traced()


def states_of(passage):
    return [(token.text.strip(), token.state, token.beneath.strip()) for token in passage.tokens]


@pytest.mark.slow
@pytest.mark.parametrize("is_shifted_twice", [False, True])
def test_tokens_are_shown_as_they_were_fed(is_shifted_twice, tmp_path):
    words = tokenizer(pad="</s>")
    batch = dict(words(["<s> ask a b </s>", "<s> ask a b c d </s>"], padding=True, return_tensors="pt"))
    labels = batch["input_ids"].masked_fill(batch["input_ids"] == words.pad_token_id, -100)
    batch["labels"] = functional.pad(labels[:, 1:], (0, 1), value=-100) if is_shifted_twice else labels
    with recording(tmp_path, tokenizer=words):
        model = tiny_llama(words)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model(**batch).loss.backward()
        optimizer.step()
        generated = model.generate(**words(["<s> ask"], return_tensors="pt"), max_new_tokens=2, min_new_tokens=2)
    run = tensorlib.open(tmp_path)
    trained, prompted = splits = review.splits_of(run)
    shown = [(trained, trained.example_of(0)), (prompted, prompted.example_of(0))]
    fed, continued = sample_figures.examples(run, splits, shown, "rows").passages

    if is_shifted_twice:
        assert [beneath for _, _, beneath in states_of(fed)][:3] == ["a", "b", ""]
        assert "a" in [
            token.beneath.strip()
            for passage in build(Selection(run, 0, "train"), "tokens").passages
            for token in passage.tokens
        ]
    else:
        assert states_of(fed)[3:] == [("b", "trained on", ""), ("</s>", "ignored", ""), *[("</s>", "masked", "")] * 2]
    assert states_of(continued)[2:] == [
        (word, "generated", "") for word in words.convert_ids_to_tokens(generated[0, 2:])
    ]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_trl_s_trainer(cli, capsys, tmp_path):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    words, rows = tokenizer(), [{"prompt": text[:9], "completion": text[9:]} for text in texts(24)]
    options = {"max_steps": 4, "use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "max_length": 9}
    with recording(tmp_path / "run", tokenizer=words):
        data = Dataset.from_list(rows)
        trainer = SFTTrainer(
            tiny_llama(words), SFTConfig(tmp_path, **options), None, data, data.select(range(8)), words
        )
        trainer.train()
        expected = trainer.evaluate()
    capsys.readouterr()
    metrics = cli("score", tmp_path / "run", "--json").json["metrics"]

    assert metrics["loss"] == pytest.approx(expected["eval_loss"], 1e-4)
    assert metrics["accuracy"] == pytest.approx(expected["eval_mean_token_accuracy"])
    assert cli("score", tmp_path / "run", "--mode", "train", "--step", 0, "--json").json["task"] == "tokens"
    trained = review.splits_of(tensorlib.open(tmp_path / "run"))[0]
    lengths = [len(words(text)["input_ids"]) + 1 for text in texts(24)]
    assert sorted(trained.samples["index"][review.cut_rows(trained)]) == [row for row in range(24) if lengths[row] > 9]
