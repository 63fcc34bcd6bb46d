"""Each comparison of what must agree in a training, on a script with the bug and on its mended twin."""

import contextlib
import copy
import io
import random
import tempfile
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, TensorDataset

import tensorlib
from benchmarks.faults import reports
from benchmarks.faults.program import programs_of
from benchmarks.faults.recording import alarms
from tensorlib.core.selection import Selection
from tensorlib.figures import finding_figures
from tensorlib.figures.render import pictures
from tensorlib.health.rule import RuleKind
from tensorlib.health.rulebook import RULES
from tensorlib.recorder.pytorch.reported_results import accuracies_in
from tests.support import early_bugs
from tests.support.language import texts, tiny_llama, tokenizer
from tests.support.pictures import is_drawn_on
from tests.support.training import mlp, recording

pytestmark = pytest.mark.slow
CASES = []


def case(rule, words, signal=None):
    """`signal` is the value of the rule's signal, where that follows from the script's own numbers."""
    return lambda script: CASES.append(pytest.param(script, rule, words, signal, id=script.__name__))


def table(count):
    x = torch.randn(count, 4)
    return x, x[:, :3].argmax(1)


def train(model, data, epochs=3, optimizer=None, loss_of=functional.cross_entropy, scheduler=None):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(epochs):
        for x, y in DataLoader(data, 16, shuffle=True):
            optimizer.zero_grad()
            loss_of(model(x), y).backward()
            optimizer.step()
            if scheduler:
                scheduler.step()
    return model


def trained():
    return train(mlp(), TensorDataset(*table(256)))


@torch.no_grad()
def evaluate(model, data, choose=lambda logits: logits.argmax(1)):
    return [choose(model(x)) == y for x, y in DataLoader(data, 32)]


class Changing(Dataset):
    def __init__(self, x, y, change):
        self.x, self.y, self.change = x, y, change

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.change(self.x[index]), self.y[index]


@case("data-drift", "at its last", 1 / 0.7**2)
def scaled_in_place(bug):
    train(mlp(), Changing(*table(256), lambda x: x.mul_(0.7) if bug else x * 0.7))


@case("repeated-data", "the same as one just before", 1 / 2)
def workers_with_one_generator(bug):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for step in range(80):
        torch.manual_seed(step // 2 if bug else step)
        x, y = table(16)
        optimizer.zero_grad()
        functional.cross_entropy(model(x), y).backward()
        optimizer.step()


@case("scrambled-input", "Neighbouring pixels")
def reshaped_for_permuted(bug):
    smooth = functional.interpolate(torch.randn(128, 3, 2, 2), 12, mode="bilinear")
    last = smooth.permute(0, 2, 3, 1).contiguous()
    data = TensorDataset(last.reshape(smooth.shape) if bug else smooth, smooth.mean((2, 3)).argmax(1))
    train(nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(400, 3)), data, 2)


@case("wrong-mode", "Held-out batches")
def evaluated_without_eval_or_no_grad(bug):
    model, data, held_out = nn.Sequential(mlp(), nn.Dropout(0.2)), TensorDataset(*table(256)), TensorDataset(*table(64))
    for _ in range(3):
        train(model.train(), data, 1).train(bug)
        assert sum((model(x).argmax(1) == y).sum() for x, y in DataLoader(held_out, 16))


@case("wrong-mode", "Held-out batches")
def a_copy_evaluated_without_eval_or_no_grad(bug):
    model, served = (nn.Sequential(nn.BatchNorm1d(4), mlp()) for _ in range(2))
    served.load_state_dict(train(model, TensorDataset(*table(256))).state_dict())
    assert sum((served.train(bug)(x).argmax(1) == y).sum() for x, y in DataLoader(TensorDataset(*table(64)), 4))


@case("evaluation-mismatch", "standard deviation", 1)
def an_autoencoder_meets_anomalies_or_raw_values(bug):
    x = torch.randn(320, 4)
    model = train(nn.Linear(4, 4), TensorDataset(x[:256], x[:256]), loss_of=functional.mse_loss)
    with torch.no_grad():
        others = x[256:] * 255 if bug else x[256:] * 2 + 1
        functional.mse_loss(model(others) + 1, others)


@case("label-mapping", "renamed", 1)
def classes_numbered_anew(bug):
    model, (x, y) = trained(), table(96)
    evaluate(model, TensorDataset(x, (y + bug) % 3))


@case("label-mapping", "standard deviation", (49 / 50) ** 2)
def predictions_left_standardised(bug):
    x = torch.randn(320, 4)
    y = x.sum(1, keepdim=True) * 25
    model = train(nn.Linear(4, 1), TensorDataset(x[:256], y[:256] / 50), 5, loss_of=functional.mse_loss)
    with torch.no_grad():
        functional.mse_loss(model(x[256:]) * (1 if bug else 50), y[256:])


@case("split-leak", "40 of the 96", 40 / 96)
def held_out_overlaps(bug):
    x, y = table(352)
    start = 216 if bug else 256
    evaluate(train(mlp(), TensorDataset(x[:256], y[:256])), TensorDataset(x[start : start + 96], y[start : start + 96]))


@case("split-leak", "near copies")
def windows_are_split_at_random(bug):
    windows = torch.randn(420).unfold(0, 32, 1)
    x, y = (windows[torch.randperm(len(windows))] if bug else windows).split([31, 1], 1)
    y = (x[:, -1] > 0).long()
    evaluate(train(nn.Linear(31, 2), TensorDataset(x[:280], y[:280])), TensorDataset(x[280:], y[280:]))


@case("resume", "192 of the 192 samples", 1)
def the_first_epoch_starts_again(bug):
    model, (x, y), state = mlp(), table(768), None
    for start, stop in (0, 12), (0 if bug else 12, 48):
        optimizer = torch.optim.Adam(model.parameters(), 0.03)
        if state:
            model.load_state_dict(state[0])
            optimizer.load_state_dict(state[1])
        for rows in torch.arange(768).split(16)[start:stop]:
            optimizer.zero_grad()
            functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
        state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))


@case("split-leak", "128 of the 192", 2 / 3)
def one_model_for_all_folds(bug):
    x, model = (torch.rand(192, 32) < 0.3).float(), nn.Linear(32, 2)
    for fold in range(3):
        is_held_out, model = torch.arange(192) % 3 == fold, model if bug else nn.Linear(32, 2)
        y = (x[:, :8].sum(1) > 2).long()
        train(model, TensorDataset(x[~is_held_out], y[~is_held_out]), 2)
        evaluate(model, TensorDataset(x[is_held_out], y[is_held_out]))


@case("evaluation-mismatch", "random augmentation", 1)
def validation_is_augmented(bug):
    model, data = mlp(), TensorDataset(*table(256))
    held_out = Changing(*table(64), lambda x: x + 0.3 * bug * torch.randn(4))
    for _ in range(3):
        evaluate(train(model, data, 1), held_out)


@case("wrong-metric", "32×1")
def metric_broadcasts(bug):
    evaluate(trained(), TensorDataset(*table(96)), lambda logits: logits.argmax(1, keepdim=bug))


@case("wrong-metric", "scores best")
def metric_takes_the_worst_class(bug):
    evaluate(trained(), TensorDataset(*table(96)), lambda logits: logits.argmin(1) if bug else logits.argmax(1))


@case("loss-input", "can't go below 0", 1)
def targets_beyond_the_sigmoid(bug):
    x = torch.randn(256, 4)
    model = nn.Sequential(nn.Linear(4, 2), nn.Sigmoid() if bug else nn.Tanh())
    train(model, TensorDataset(x, x[:, :2].tanh()), loss_of=functional.mse_loss)


@case("wrong-metric", "own label")
def shuffled_predictions_meet_ordered_labels(bug):
    model, (x, y) = trained(), table(160)
    with torch.no_grad():
        guesses = torch.cat([model(part).argmax(1) for part, _ in DataLoader(TensorDataset(x, y), 16, shuffle=bug)])
        assert (guesses == y).any()


@case("label-mapping", "training never has: 2")
def split_without_shuffling(bug):
    x, y = table(352)
    order = y.argsort() if bug else torch.arange(352)
    evaluate(
        train(mlp(), TensorDataset(x[order[:200]], y[order[:200]]), 4), TensorDataset(x[order[200:]], y[order[200:]])
    )


@case("class-imbalance", "for that class too", 1)
def rare_class_is_never_chosen(bug):
    x = torch.randn(1280, 4)
    y = ((x[:, 0] > 0.5) & (torch.rand(1280) < 0.25)).long()
    loss_of = nn.CrossEntropyLoss(None if bug else torch.tensor([1.0, 12]))
    evaluate(
        train(nn.Linear(4, 2), TensorDataset(x[:960], y[:960]), 2, loss_of=loss_of), TensorDataset(x[960:], y[960:])
    )


@case("not-in-optimizer", "hasn't registered")
def layers_in_a_plain_list(bug):
    class Listed(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.head = (list if bug else nn.ModuleList)([nn.Linear(4, 8)]), nn.Linear(8, 3)

        def forward(self, x):
            return self.head(self.layers[0](x).tanh())

    train(Listed(), TensorDataset(*table(256)))


@case("no-update", "requires a gradient", 1)
def everything_is_frozen(bug):
    model = mlp().requires_grad_(not bug)
    model[0].register_forward_hook(lambda module, inputs, output: output.requires_grad_())
    train(model, TensorDataset(*table(256)))


@case("input-scale", "targets run from")
def prices_in_full(bug):
    x = torch.randn(256, 4)
    y = x.sum(1, keepdim=True) / 2
    train(nn.Linear(4, 1), TensorDataset(x, 3e4 * y + 1e5 if bug else y), 5, loss_of=functional.mse_loss)


@case("gradients-discarded", "cleared", 3)
def cleared_between_micro_batches(bug):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for number, (x, y) in enumerate(DataLoader(TensorDataset(*table(1280)), 8)):
        if bug or not number % 4:
            optimizer.zero_grad()
        functional.cross_entropy(model(x), y).backward()
        if number % 4 == 3:
            optimizer.step()


@case("schedule", "never ends", 1 - 16 / (0.3 * 256))
def one_cycle_counted_in_samples(bug):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, epochs=3, steps_per_epoch=256 if bug else 16)
    train(model, TensorDataset(*table(256)), 3, optimizer, scheduler=scheduler)


@case("resume", "schedule starts again")
def schedule_forgotten(bug):
    model, data, state = mlp(), TensorDataset(*table(256)), None
    for _ in range(2):
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.97**step)
        if state:
            model.load_state_dict(state[0])
            optimizer.load_state_dict(state[1])
            scheduler.load_state_dict(scheduler.state_dict() if bug else state[2])
        train(model, data, 3, optimizer, scheduler=scheduler)
        state = copy.deepcopy((model.state_dict(), optimizer.state_dict(), scheduler.state_dict()))


@case("resume", "weights that weren't loaded")
def weights_forgotten(bug):
    data, state = TensorDataset(*table(256)), None
    for seed in range(2):
        model = mlp(seed)
        optimizer = torch.optim.Adam(model.parameters(), 0.03)
        if state:
            if not bug:
                model.load_state_dict(state[0])
            optimizer.load_state_dict(state[1])
        train(model, data, 3, optimizer)
        state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))


@case("resume", "the loss goes from")
def a_later_checkpoint_is_passed_over(bug):
    data, model = TensorDataset(*table(512)), mlp()
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    state = copy.deepcopy((train(model, data, 1, optimizer).state_dict(), optimizer.state_dict()))
    torch.save(state[0], io.BytesIO())
    train(model, data, 2, optimizer)
    if bug:  # Otherwise the job was stopped before its next save.
        torch.save(model.state_dict(), io.BytesIO())
    optimizer = torch.optim.Adam((model := mlp(1)).parameters(), 0.003)
    model.load_state_dict(state[0])
    optimizer.load_state_dict(state[1])
    train(model, data, 2, optimizer)


@case("weights-lost", "own tensors")
def best_weights_share_memory(bug):
    model = trained()
    best = model.state_dict() if bug else copy.deepcopy(model.state_dict())
    train(model, TensorDataset(*table(64)), 1).load_state_dict(best)
    evaluate(model, TensorDataset(*table(64)))


@case("weights-lost", "On the same samples")
def reloaded_into_another_model(bug):
    model, held_out = trained(), TensorDataset(*table(96))
    evaluate(model, held_out)
    served = mlp()
    served[1].register_forward_hook(lambda module, inputs, output: output * (not bug))
    served.load_state_dict(copy.deepcopy(model.state_dict()))
    evaluate(served, held_out)


def served_after_training(build, data):
    """The trained model is freed first, as it is when a script trains in one function and tests in another."""
    state = train(build(True), data).state_dict()
    served = build(False)
    served.load_state_dict(state)
    return served.eval()


@case("model-mismatch", "1.class is Sigmoid, and was Tanh")
def served_with_another_activation(bug):
    def build(is_trained):
        return nn.Sequential(nn.Linear(4, 8), nn.Sigmoid() if bug and not is_trained else nn.Tanh(), nn.Linear(8, 3))

    model = served_after_training(build, TensorDataset(*table(256)))
    with torch.no_grad():
        model(table(96)[0])


@case("evaluation-mismatch", "numbered differently")
def vocabulary_built_anew(bug):
    ids = torch.multinomial(0.8 ** torch.arange(12), 352 * 8, True).view(-1, 8)
    order = torch.tensor([1, 3, 0, 2, 6, 4, 7, 5, 8, 9, 10, 11]) if bug else torch.arange(12)
    targets = ids % 3

    class Scorer(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids).transpose(1, 2)

    model = train(Scorer(12, 3), TensorDataset(ids[:256], targets[:256]), 8)
    evaluate(model, TensorDataset(order[ids[256:]], targets[256:]))


@case("label-mapping", "2 as 1")
def pixels_numbered_anew(bug):
    x = torch.randn(288, 3, 6, 1) + torch.tensor([1.5, 0, 0])[:, None, None]
    model = train(nn.Conv2d(3, 3, 1), TensorDataset(x[:256], x[:256].argmax(1)), 8)
    evaluate(model, TensorDataset(x[256:], torch.tensor([0, 2, 1] if bug else [0, 1, 2])[x[256:].argmax(1)]))


@case("data-drift", "The targets have")
def targets_scaled_in_place(bug):
    class Points(TensorDataset):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x, y.div_(4) if bug else y / 4

    x = torch.randn(256, 4)
    train(nn.Linear(4, 2), Points(x, 4 * x[:, :2] + x[:, 2:]), 4, loss_of=functional.mse_loss)


@case("same-batch", "only 2 samples", 2)
def the_length_counts_the_columns(bug):
    class Columns(TensorDataset):
        def __len__(self):
            return len(self.tensors) if bug else 256

    train(mlp(), Columns(*table(256)))


@case("evaluation-fails", "worse than the")
def the_test_data_follows_another_rule(bug):
    model, (x, y) = trained(), table(96)
    evaluate(model, TensorDataset(x, x[:, :3].argmin(1) if bug else y))


@case("wrong-mode", "A copy of the model")
def reloaded_and_left_in_training_mode(bug):
    model, served = (nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)) for _ in range(2))
    served.load_state_dict(train(model, TensorDataset(*table(256))).state_dict())
    evaluate(served.train(bug), TensorDataset(*table(96)))


@case("weights-lost", "At step")
def the_worst_checkpoint_is_kept(bug):
    model, data, held_out, kept = mlp(), TensorDataset(*table(64)), TensorDataset(*table(400)), []
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(10):
        score = torch.cat(evaluate(train(model, data, 1, optimizer), held_out)).sum()
        kept.append((int(score), copy.deepcopy(model.state_dict())))
    model.load_state_dict((min if bug else max)(kept, key=lambda pair: pair[0])[1])
    evaluate(model, TensorDataset(*table(64)))


@case("weights-lost", "with a loss of")
def the_worst_regressor_is_kept(bug):
    x, model, kept = torch.randn(400, 4), nn.Linear(4, 1), []
    y, optimizer = x.sum(1, keepdim=True) + 0.3 * torch.randn(400, 1), torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(6):
        train(model, TensorDataset(x[:256], y[:256]), 1, optimizer, functional.mse_loss)
        with torch.no_grad():
            kept.append((functional.mse_loss(model(x[256:]), y[256:]).item(), copy.deepcopy(model.state_dict())))
    model.load_state_dict((max if bug else min)(kept, key=lambda pair: pair[0])[1])
    with torch.no_grad():
        model(torch.randn(64, 4))


@case("resume", "except for 2.weight, 2.bias", 2 / 4)
def the_head_is_dropped_at_a_resume(bug):
    data, first, model = TensorDataset(*table(256)), mlp(), mlp(1)
    torch.save(state := train(first, data).state_dict(), io.BytesIO())
    model.load_state_dict({name: state[name] for name in state if not (bug and "2." in name)}, strict=False)
    train(model, data, 3, torch.optim.Adam(model.parameters(), 0.003))


@case("label-mapping", "have the label 0")
def validation_in_one_folder(bug):
    model, (x, y) = trained(), table(96)
    evaluate(model, TensorDataset(x, y * (not bug)))


@case("input-scale", "input/1 runs from")
def raw_numbers_beside_categories(bug):
    ids, (x, y) = torch.randint(3, (512, 2)), table(512)

    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.linear = nn.Embedding(3, 3), nn.Linear(4, 3)

        def forward(self, ids, numbers):
            return self.embed(ids).sum(1) + self.linear(numbers)

    model, x = Mixed(), x * (1000 if bug else 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for rows in torch.arange(448).split(8):
        optimizer.zero_grad()
        functional.cross_entropy(model(ids[rows], x[rows]), y[rows]).backward()
        optimizer.step()
    with torch.no_grad():
        assert (model(ids[448:], x[448:]).argmax(1) == y[448:]).any()


@case("wrong-metric", "prints an accuracy of", 1 - 96 / 256)
def accuracy_divided_by_the_wrong_count(bug):
    model, (x, y) = trained(), table(96)
    with torch.no_grad():
        hits = sum(
            (model(part).numpy().argmax(1) == labels.numpy()).sum()
            for part, labels in DataLoader(TensorDataset(x, y), 32)
        )
    print("Test accuracy:", 100 * hits / (256 if bug else 96))


@case("gradients-discarded", "No backward pass")
def backward_after_the_loop(bug):
    model, data = mlp(), DataLoader(TensorDataset(*table(96)), 16)
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(8):
        losses = [functional.cross_entropy(model(x), y) for x, y in data]
        optimizer.zero_grad()
        (losses[-1] if bug else sum(losses)).backward()
        optimizer.step()


@case("gradients-discarded", "Of the 6 batches")
def step_after_the_loop(bug):
    model, data = mlp(), DataLoader(TensorDataset(*table(96)), 16)
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(8):
        for number, (x, y) in enumerate(data):
            if bug or not number:
                optimizer.zero_grad()
            functional.cross_entropy(model(x), y).backward()
        optimizer.step()


@case("optimizer-reset", "24 different Adam", 24)
def an_optimizer_for_each_batch(bug):
    model = mlp()
    optimizer = None if bug else torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(24):
        train(model, TensorDataset(*table(16)), 1, optimizer)


@case("schedule", "created again and again", 1 - 6 / 30)
def a_scheduler_for_each_epoch(bug):
    model, data, scheduler = mlp(), TensorDataset(*table(96)), None
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(5):
        if bug or not scheduler:
            scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)
        train(model, data, 1, optimizer, scheduler=scheduler)


@case("no-activation", "2 layers, from 0 to 2")
def no_activation_between_layers(bug):
    x = torch.randn(512, 2)
    model = nn.Sequential(nn.Linear(2, 16), nn.Dropout(0.1) if bug else nn.ReLU(inplace=True), nn.Linear(16, 2))
    train(model, TensorDataset(x, (x.prod(1) > 0).long()))


@case("bad-labels", "unrelated to the inputs")
def inputs_shuffled_without_their_labels(bug):
    (x, y), order = table(512), torch.randperm(512)
    train(mlp(), TensorDataset(x[order], y if bug else y[order]), 4)


@case("loss-input", "samples have several")
def several_labels_under_a_softmax(bug):
    x = torch.randn(256, 4)
    loss_of = functional.cross_entropy if bug else functional.binary_cross_entropy_with_logits
    train(mlp(), TensorDataset(x, (x[:, :3] > 0).float()), loss_of=loss_of)


@case("loss-input", "targets first")
def loss_arguments_swapped(bug):
    x = torch.randn(256, 4)
    loss_of = functional.binary_cross_entropy_with_logits
    train(mlp(), TensorDataset(x, (x[:, :3] > 0).float()), loss_of=(lambda a, b: loss_of(b, a)) if bug else loss_of)


@case("loss-input", "a view has scrambled")
def classes_moved_by_a_view(bug):
    x = torch.randn(256, 5, 4)
    moved = (lambda scores: scores.view(-1, 3, 5)) if bug else (lambda scores: scores.transpose(1, 2))
    train(mlp(), TensorDataset(x, x[..., :3].argmax(2)), loss_of=lambda a, b: functional.cross_entropy(moved(a), b))


@case("loss-input", "as Dice is")
def dice_of_logits(bug):
    def dice(scores, y):
        shares = scores if bug else scores.sigmoid()
        return 1 - 2 * (shares * y).sum() / (shares.sum() + y.sum())

    x = torch.randn(256, 4)
    train(mlp(), TensorDataset(x, (x[:, :3] > 0).float()), loss_of=dice)


@case("loss-input", "The real samples run from")
def a_generator_that_misses_the_data(bug):
    generator, critic = nn.Sequential(mlp(), nn.Sigmoid() if bug else nn.Tanh()), nn.Sequential(nn.Linear(3, 1))
    optimizers = [torch.optim.Adam(model.parameters()) for model in (critic, generator)]
    for real in torch.randn(8, 32, 3).tanh():
        fake = generator(torch.randn(32, 4))
        for optimizer in optimizers:
            optimizer.zero_grad()
            scores = torch.cat([-critic(real), critic(fake.detach())]) if optimizer is optimizers[0] else -critic(fake)
            functional.softplus(scores).mean().backward()
            optimizer.step()


@case("cut-off", "never depends on that part")
def a_result_is_dropped(bug):
    class Dropping(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden, self.head = nn.Linear(4, 4), nn.Linear(4, 3)

        def forward(self, x):
            states = self.hidden(x).abs()
            return self.head(x if bug else states)

    x = torch.randn(512, 4)
    train(Dropping(), TensorDataset(x, (x[:, 0].abs() > 0.7).long()))


@case("weights-lost", "of the way")
def the_average_hardly_moves(bug):
    model = mlp()
    average = torch.optim.swa_utils.AveragedModel(
        model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.9999 if bug else 0.9)
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    optimizer.register_step_post_hook(lambda *_: average.update_parameters(model))
    train(model, TensorDataset(*table(256)), 3, optimizer)
    evaluate(average, TensorDataset(*table(96)))


@case("input-scale", "hardly sees the others", 3e3)
def one_feature_drowns_the_rest(bug):
    x, y = table(256)
    train(mlp(), TensorDataset(x * torch.tensor([1e-3, 1e-3, 1e-3, 3]) if bug else x, y))


@case("split-leak", "256 of the 256")
def the_test_score_is_of_the_training_data(bug):
    model, data = mlp(), TensorDataset(*table(256))
    evaluate(train(model, data, 2), TensorDataset(*table(96)))
    accuracy = torch.cat(evaluate(train(model, data, 1), data)).float().mean()
    print(f"{'test' if bug else 'train'} accuracy {accuracy:.3f}")


@case("wrong-metric", "scores best")
def the_argmax_of_one_output(bug):
    x, y = table(352)
    x = x / 9 + y[:, None]
    model = train(nn.Linear(4, 1), TensorDataset(x[:256], y[:256, None].float()), loss_of=functional.mse_loss)
    evaluate(model, TensorDataset(x[256:], y[256:]), lambda out: out.argmax(1) if bug else out[:, 0].round().long())


@case("padding", "targets that the loss counts")
def padding_is_scored_without_a_tokenizer(bug):
    ids = functional.pad(torch.randint(1, 12, (256, 3)), (0, 9))
    model = nn.Sequential(nn.Embedding(12, 8), nn.Linear(8, 12))
    loss_of = nn.CrossEntropyLoss(ignore_index=-100 if bug else 0)
    train(model, TensorDataset(ids, ids * 5 % 12), loss_of=lambda scores, y: loss_of(scores.transpose(1, 2), y))


@case("label-mapping", "renamed")
def scikit_learn_is_given_classes_from_one(bug):
    from sklearn.metrics import accuracy_score

    model, (x, y) = trained(), table(96)
    with torch.no_grad():
        guesses = model(x).numpy().argmax(1)
    accuracy_score(y.numpy() + 1, guesses + (not bug))
    accuracy_score(y.numpy(), y.numpy()[::-1])


@case("label-mapping", "standard deviation")
def scikit_learn_is_given_standardised_forecasts(bug):
    from sklearn.metrics import r2_score

    x = torch.randn(320, 4)
    y = x.sum(1, keepdim=True) * 25 + torch.randn(320, 1) * 3
    model = train(nn.Linear(4, 1), TensorDataset(x[:256], y[:256] / 50), 5, loss_of=functional.mse_loss)
    with torch.no_grad():
        r2_score(y[256:].numpy(), model(x[256:]).numpy() * (1 if bug else 50))


@case("result-dropped", "The masked_fill at")
def a_mask_is_not_assigned(bug):
    class Masking(nn.Linear):
        def forward(self, x):
            if bug:
                x.masked_fill(x.abs() > 2, 0)
            else:
                x.clone().masked_fill_(x.abs() > 2, 0)
            return super().forward(x)

    train(nn.Sequential(Masking(4, 3)), TensorDataset(*table(256)))


@case("bad-labels", "ignore_index is 0")
def a_class_is_the_ignore_index(bug):
    train(mlp(), TensorDataset(*table(256)), loss_of=nn.CrossEntropyLoss(ignore_index=0 if bug else -100))


@case("loss-broadcast", "16×16×3")
def dice_without_the_channel_axis(bug):
    def dice(scores, y):
        shares, y = scores.sigmoid()[:, None], y if bug else y[:, None]
        return 1 - 2 * (shares * y).sum() / (shares.sum() + y.sum())

    x = torch.randn(256, 4)
    train(mlp(), TensorDataset(x, (x[:, :3] > 0).float()), loss_of=dice)


@case("weights-lost", "none of the trained weights")
def an_untrained_model_is_left_in_the_variable(bug):
    left, model = mlp(1), trained()
    torch.save(model.state_dict(), io.BytesIO())
    evaluate(model, TensorDataset(*table(64)))
    evaluate(left if bug else model, TensorDataset(*table(64)))


def transcriber(first_label=1, frames=3, logs_of=lambda scores: scores.log_softmax(2)):
    labels = torch.randint(first_label, 3, (128, 2))
    x = functional.one_hot(labels, 4).float().repeat_interleave(3, 1) + 0.1 * torch.randn(128, 6, 4)

    def loss_of(scores, y):
        return functional.ctc_loss(logs_of(scores.transpose(0, 1)), y, [2 * frames] * 16, [2] * 16, zero_infinity=True)

    train(mlp(), TensorDataset(x, labels), loss_of=loss_of)


@case("bad-labels", "takes for its blank")
def a_label_is_the_blank(bug):
    transcriber(first_label=int(not bug))


@case("loss-input", "wants log-probabilities")
def ctc_on_logits(bug):
    transcriber(logs_of=lambda scores: scores if bug else scores.log_softmax(2))


@case("loss-input", "another axis")
def ctc_normalised_over_the_batch(bug):
    transcriber(logs_of=lambda scores: scores.log_softmax(1 if bug else 2))


class Reader(nn.Module):
    def __init__(self, pool, encode=lambda table, states: 0):
        super().__init__()
        self.embed, self.rnn, self.head = nn.Embedding(9, 8), nn.GRU(8, 8, batch_first=True), nn.Linear(8, 2)
        self.table, self.pool, self.encode = nn.Parameter(torch.randn(40, 1, 8) / 9), pool, encode

    def forward(self, ids, attention_mask):
        states = self.embed(ids)
        return self.head(self.pool(self.rnn(states + self.encode(self.table, states))[0], attention_mask))


def masked_mean(states, mask):
    return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def read_texts(model):
    ids = torch.randint(1, 9, (384, 10)) * (torch.arange(10) < torch.randint(4, 11, (384, 1)))
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for rows in ids.split(16):
        optimizer.zero_grad()
        functional.cross_entropy(model(rows, attention_mask=rows != 0), (rows[:, 1] > 4).long()).backward()
        optimizer.step()


@case("padding", "changes with its padding")
def padding_is_averaged_too(bug):
    read_texts(Reader((lambda states, mask: states.mean(1)) if bug else masked_mean))


@case("unread-input", "depends on only 1 of")
def the_first_state_is_taken(bug):
    read_texts(Reader((lambda states, mask: states[:, 0]) if bug else masked_mean))


@case("position-encoding", "16 samples, so all 10 positions", 10)
def positions_counted_along_the_batch(bug):
    read_texts(Reader(masked_mean, lambda table, states: table[: len(states)] if bug else table[:10].transpose(0, 1)))


def language_model(labels_of, prepare=lambda model: None):
    words = tokenizer()
    model, rows = tiny_llama(words), [f"{text} </s>" for text in texts(160)]
    prepare(model)
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], 0.01)
    for start in range(0, 160, 8):
        batch = words(rows[start : start + 8], padding=True, return_tensors="pt")
        optimizer.zero_grad()
        labels = labels_of(batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100))
        model(batch["input_ids"], batch["attention_mask"], labels=labels).loss.backward()
        optimizer.step()
    return model.eval(), words, batch


def answers_of(ids):
    return ids.masked_fill(torch.arange(ids.shape[1]) < 3, -100)


@case("bad-labels", "the rest of its text")
def the_answer_is_masked(bug):
    language_model(lambda ids: ids.masked_fill(torch.arange(ids.shape[1]) >= 2, -100) if bug else answers_of(ids))


@case("bad-labels", "though they weren't cut short")
def long_rows_lose_their_labels(bug):
    language_model(lambda ids: answers_of(ids).masked_fill(((ids >= 0).sum(1, keepdim=True) > 9) & bug, -100))


@case("padding", "that the loss counts on evaluation")
def perplexity_counts_padding(bug):
    model, words, _ = language_model(lambda ids: ids)
    rows = [f"{text} </s>" for text in texts(200)[160:]]
    batch = words(rows, padding="max_length", max_length=20, return_tensors="pt")
    with torch.no_grad():
        model(**batch, labels=batch["input_ids"].masked_fill((batch["attention_mask"] == 0) & (not bug), -100))


@case("truncation", "stops at 4 new tokens")
def generation_has_too_little_room(bug):
    model, _, batch = language_model(answers_of)
    model.generate(batch["input_ids"][:, :3], min_new_tokens=4, max_new_tokens=4 if bug else 12)


@case("label-leak", "teacher-forced")
def texts_from_a_teacher_forced_pass(bug):
    model, words, batch = language_model(answers_of)
    with torch.no_grad():
        logits = model(**batch, labels=batch["input_ids"]).logits
    words.batch_decode(logits.numpy().argmax(2) if bug else batch["input_ids"][:1])


@case("weights-lost", "already merged")
def the_adapter_is_loaded_onto_its_merge(bug):
    from peft import LoraConfig, PeftModel, get_peft_model

    model = get_peft_model(mlp(), LoraConfig(target_modules=["0", "2"], lora_alpha=16))
    with tempfile.TemporaryDirectory() as folder:
        train(model, TensorDataset(*table(256))).save_pretrained(folder)
        torch.save(model.merge_and_unload().state_dict(), f"{folder}/merged.pt")
        served = mlp()
        if bug:
            served.load_state_dict(torch.load(f"{folder}/merged.pt"))
        evaluate(PeftModel.from_pretrained(served, folder), TensorDataset(*table(96)))


def tiny_bert(kind, **settings):
    from transformers import BertConfig

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    return kind(BertConfig(vocab_size=13, **sizes, **settings))


def tag(model, is_early=False):
    words = tokenizer()
    batch = words([" ".join(text.replace(" ask", "").split()[:4]) for text in texts(256)], return_tensors="pt")
    tags = (batch["input_ids"] % 2).masked_fill(batch["input_ids"] == 1, -100)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for ids, labels in zip(batch["input_ids"].split(16), tags.roll(-is_early, 1).split(16), strict=True):
        optimizer.zero_grad()
        model(input_ids=ids, labels=labels).loss.backward()
        optimizer.step()


@case("label-shift", "out of step with the tokens", 1)
def tags_without_the_start_token(bug):
    from transformers import BertForTokenClassification

    tag(tiny_bert(BertForTokenClassification), is_early=bug)


@case("truncation", "cut at 12 tokens", 20 / 29)
def the_telling_word_is_cut_off(bug):
    from transformers import BertForSequenceClassification

    words, model, labels = tokenizer(), tiny_bert(BertForSequenceClassification), torch.randint(2, (384,))
    rows = [
        ["<s>", *random.Random(number).choices("adefgh", k=number % 29), "bc"[label]]
        for number, label in enumerate(labels)
    ]
    batch = words([" ".join([*row[: 11 if bug else None], "</s>"]) for row in rows], padding=True, return_tensors="pt")
    optimizer = torch.optim.Adam(model.parameters(), 0.002)
    for part in torch.arange(384).split(8):
        optimizer.zero_grad()
        model(**{name: rows[part] for name, rows in batch.items()}, labels=labels[part]).loss.backward()
        optimizer.step()


@case("label-leak", "aren't masked", 0.8)
def every_token_of_a_masked_text_is_scored(bug):
    from transformers import BertForMaskedLM

    model = tiny_bert(BertForMaskedLM)
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for ids in torch.randint(4, 13, (12, 16, 1)).expand(-1, -1, 12):
        is_hidden = torch.rand(ids.shape) < 0.2
        optimizer.zero_grad()
        labels = ids.contiguous() if bug else ids.masked_fill(~is_hidden, -100)
        model(input_ids=ids.masked_fill(is_hidden, 3), labels=labels).loss.backward()
        optimizer.step()


@case("initialisation", "none of its weights")
def built_from_the_configuration(bug):
    from transformers import AutoConfig, AutoModelForTokenClassification, BertForTokenClassification

    with tempfile.TemporaryDirectory() as base:
        tiny_bert(BertForTokenClassification).save_pretrained(base)
        make = AutoModelForTokenClassification
        tag(make.from_config(AutoConfig.from_pretrained(base)) if bug else make.from_pretrained(base).train())


@case("label-shift", "after next", 1)
def labels_shifted_twice(bug):
    language_model(lambda ids: functional.pad(ids[:, 1:], (0, 1), value=-100) if bug else ids)


@case("untrained-tokens", "blank and frozen", 1)
def reserved_rows_are_frozen(bug):
    def blank(model):
        model.model.embed_tokens.weight.requires_grad_(not bug).data[4] = 0

    language_model(lambda ids: ids, blank)


def assert_leads_and_is_proven(run, rules):
    first = tensorlib.check(run)[0]
    assert (first.rule in rules, first.severity != "note") == (True, True), first
    assert next(iter(first.evidence)) == RULES[first.rule].signal
    assert is_drawn_on(pictures.png_of(finding_figures.proof_figure(Selection(run), first)))
    return first


@pytest.mark.parametrize(("script", "rule", "words", "signal"), CASES)
def test_the_bug_is_named_and_its_twin_is_quiet(script, rule, words, signal, tmp_path):
    for bug in True, False:
        torch.manual_seed(0)
        with recording(tmp_path / str(bug)):
            script(bug)

    finding = assert_leads_and_is_proven(tensorlib.open(tmp_path / "True"), [rule])
    assert words in finding.message
    assert signal is None or finding.evidence[RULES[rule].signal] == pytest.approx(signal, rel=0.1)
    assert alarms(tensorlib.check(tensorlib.open(tmp_path / "False"))) == []


# Where two rounds have a script of one name, it is the earlier one's.
REPORTED = {report.script.stem: report for folder in reports.ROUNDS[::-1] for report in reports.reports_of(folder)}
SAMPLED = [
    "faq_bot",
    "intent_markup",
    "order_lookup",
    "digit_vae",
    "sensor_gan",
    "phrasebook_chat",
    "catalogue_refresh",
    "factor_return_mlp",
    "review_sentiment",
    "image_experiments",
    "recipe_steps",
    "chat_from_base",
    "headline_topics",
    "smart_home_lora",
]


@pytest.mark.parametrize("name", SAMPLED)
def test_a_reported_bug_is_named(name, tmp_path):
    run = tensorlib.open(reports.record(REPORTED[name].script, tmp_path / "bug", is_fixed=False))
    assert_leads_and_is_proven(run, REPORTED[name].rules)


@pytest.mark.parametrize(
    "name",
    [
        *("yield_uncertainty", "pruned_and_rewound", "digits_lottery_ticket", "digit_vae"),
        *("domain_adversarial", "test_time_adapted_digits", "reinforce_balance", "mixture_lbfgs"),
    ],
)
def test_an_unusual_recipe_is_quiet(name, tmp_path):
    run = tensorlib.open(reports.record(REPORTED[name].script, tmp_path / "fixed", is_fixed=True))
    assert alarms(tensorlib.check(run)) == []


@pytest.mark.parametrize(
    ("name", "rule", "words"),
    [
        ("sum_tutor", "label-shift", "begin one token late"),
        ("headline_writer", "label-shift", "starts the decoder with '<pad>'"),
        ("stock_questions", "bad-labels", "no answer after it"),
    ],
)
def test_prompts_at_generation_are_compared_with_training_s_rows(name, rule, words, tmp_path):
    run = tensorlib.open(reports.record(REPORTED[name].script, tmp_path / "bug", is_fixed=False))
    assert words in assert_leads_and_is_proven(run, [rule]).message


def test_truncation_cites_the_line_that_sets_the_length(tmp_path):
    run = tensorlib.open(reports.record(REPORTED["tool_picker"].script, tmp_path / "bug", is_fixed=False))
    number = int(assert_leads_and_is_proven(run, ["truncation"]).source.partition(":")[2])
    assert "MAX_LENGTH =" in REPORTED["tool_picker"].script.read_text().splitlines()[number - 1]


def test_checkpoints_in_a_recording_s_folder_are_listed_and_no_fault(tmp_path):
    with recording(tmp_path):
        torch.save(trained().state_dict(), tmp_path / "best.pt")
    run = tensorlib.open(tmp_path)
    assert (alarms(tensorlib.check(run)), [skipped.path.endswith("best.pt") for skipped in run.skipped]) == ([], [True])


def test_batches_of_a_single_value_are_told_apart(tmp_path):
    model, x = nn.Linear(1, 1), torch.randn(40, 1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with recording(tmp_path):
        for value in x:
            optimizer.zero_grad()
            functional.mse_loss(model(value), 2 * value).backward()
            optimizer.step()
    findings = tensorlib.check(tmp_path)
    assert "same-batch" in set(findings.report.checked) - {finding.rule for finding in findings}


def test_frozen_weights_are_never_to_be_initialised_again(tmp_path):
    for is_frozen in True, False:
        torch.manual_seed(0)
        body = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))).requires_grad_(not is_frozen)
        for layer in body:
            nn.init.normal_(layer.weight, std=5)
        with recording(tmp_path / str(is_frozen)):
            train(nn.Sequential(body, nn.Linear(4, 3)), TensorDataset(*table(256)))
        rules = [finding.rule for finding in tensorlib.check(tensorlib.open(tmp_path / str(is_frozen)))]
        assert ("initialisation" in rules) != is_frozen


def test_every_cause_of_a_training_is_tested_on_one():
    programs = Counter(
        program.causes[0] for program in programs_of("first", "second", "aside") if len(program.causes) == 1
    )
    assert min(programs.values()) >= 2
    tested = {cause for program in programs_of("first") for cause in program.causes} | {
        param.values[1] for param in CASES
    }
    tested |= {REPORTED[name].rules[0] for name in SAMPLED}
    tested |= {rule for _, rule, _ in early_bugs.CASES if RULES[rule].kind is RuleKind.CAUSE}
    # These are of files, or only a note.
    elsewhere = {"unreadable", "corrupt-weights", "clipped-values", "odd-run", "wrong-labels"}
    assert (
        tested - {"evaluation-fails"} == {rule.id for rule in RULES.values() if rule.kind is RuleKind.CAUSE} - elsewhere
    )


def test_the_verdict_claims_only_the_stages_that_were_seen(cli, tmp_path):
    with recording(tmp_path):
        scaled = TensorDataset(*table(256))
        train(nn.Sequential(mlp(), nn.Softmax(1)), scaled)

    assert cli("check", tmp_path, "--json").json["stages"] == {
        **dict.fromkeys(["data", "model", "update"], "passed"),
        **dict.fromkeys(["evaluation", "checkpoints"], "not seen"),
        "loss": "fault",
    }


def federated_copies():
    server, shards = mlp(), [TensorDataset(*table(64)) for _ in range(3)]
    for _ in range(5):
        clients = [train(copy.deepcopy(server), shard, 1).state_dict() for shard in shards]
        server.load_state_dict({name: torch.stack([state[name] for state in clients]).mean(0) for name in clients[0]})
        evaluate(server, TensorDataset(*table(64)))


def a_second_domain():
    model, (x, y) = trained(), table(96)
    evaluate(model, TensorDataset(*table(96)))
    evaluate(model, TensorDataset(x * torch.tensor([2, 0.5, 1, 1]) + torch.tensor([1, -1, 0, 2]), y))


def going_back_to_the_best_checkpoint():
    model, data, held_out = mlp(), TensorDataset(*table(256)), TensorDataset(*table(96))
    best = copy.deepcopy(train(model, data, 2).state_dict())
    evaluate(train(model, data, 2), held_out)
    model.load_state_dict(best)
    evaluate(model, held_out)


def a_wrapper_that_makes_its_own_mask():
    from transformers import BertModel

    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.bert, self.head = tiny_bert(BertModel), nn.Linear(16, 2)

        def forward(self, ids):
            return self.head(self.bert(ids, attention_mask=ids != 0).pooler_output)

    ids = torch.randint(1, 9, (256, 8)) * (torch.arange(8) < torch.randint(2, 9, (256, 1)))
    model = Classifier()
    train(model, TensorDataset(ids, (ids[:, 0] > 4).long()), 3, torch.optim.Adam(model.parameters(), 5e-3))


def the_last_item_of_each_history_is_held_out():
    items = (torch.randint(1, 12, (256, 33)).cumsum(1) * 7919 % 500 + 1).long()
    labels = items[:, 1:] % 3
    model = nn.Sequential(nn.Embedding(501, 4), nn.Flatten(), nn.Linear(4 * 31, 3))
    evaluate(train(model, TensorDataset(items[:, :31], labels[:, 30]), 1), TensorDataset(items[:, 1:32], labels[:, 31]))


def plain_text_that_is_cut():
    rng, words = random.Random(0), tokenizer()
    model = tiny_llama(words)
    starts = [(rng.randrange(8), rng.randrange(4, 40)) for _ in range(192)]
    rows = [" ".join([*("abcdefgh" * 6)[start : start + length], "</s>"]) for start, length in starts]
    batch = words(rows, padding=True, truncation=True, max_length=16, return_tensors="pt")
    labels, optimizer = (
        batch.input_ids.masked_fill(batch.attention_mask == 0, -100),
        torch.optim.Adam(model.parameters(), 0.01),
    )
    for part in torch.arange(192).split(8):
        optimizer.zero_grad()
        model(batch.input_ids[part], batch.attention_mask[part], labels=labels[part]).loss.backward()
        optimizer.step()


def stopped_soon_after_a_long_warm_up():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.03)
    scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer, 0.005, 80)
    train(model, TensorDataset(*table(16 * 90)), 1, optimizer, scheduler=scheduler)


def single_samples_drawn_from_a_few():
    model, (x, y) = mlp(), table(16)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for row in torch.randint(16, (120, 1)):
        optimizer.zero_grad()
        functional.cross_entropy(model(x[row]), y[row]).backward()
        optimizer.step()


@pytest.mark.parametrize(
    "recipe",
    [
        federated_copies,
        a_second_domain,
        going_back_to_the_best_checkpoint,
        a_wrapper_that_makes_its_own_mask,
        plain_text_that_is_cut,
        stopped_soon_after_a_long_warm_up,
        single_samples_drawn_from_a_few,
        the_last_item_of_each_history_is_held_out,
    ],
)
def test_what_only_looks_like_a_disagreement_is_quiet(recipe, tmp_path):
    torch.manual_seed(0)
    with recording(tmp_path):
        recipe()
    assert alarms(tensorlib.check(tensorlib.open(tmp_path))) == []


@pytest.mark.parametrize(
    ("text", "accuracies"),
    [
        ("Test set: Average loss: 0.03, Accuracy: 9890/10000 (99%)", [0.989]),
        ("{'eval_loss': '0.2', 'eval_accuracy': '0.91', 'epoch': '2'}", [0.91]),
        ("epoch 3 loss 0.1 acc 0.99 | val_loss 0.5 val_acc=0.8", [0.8]),
        ("│\x1b[36m test_acc \x1b[0m│ 0.75 │\naccuracy tensor(0.5000)", [0.75, 0.5]),
        ("train accuracy: 0.9\nbalanced accuracy 0.4\nbest val acc 0.7\ntop-5 acc 0.9\naccumulated 4", []),
    ],
)
def test_only_a_plain_accuracy_on_held_out_data_is_read_from_the_output(text, accuracies):
    assert [printed.value for printed in accuracies_in(text)] == accuracies


class Relay:
    def __init__(self, stream):
        vars(self)["stream"] = stream

    def __setattr__(self, name, value):
        setattr(self.stream, name, value)

    def write(self, text):
        return self.stream.write(text)


@pytest.mark.parametrize("wrap", [Relay, lambda stream: stream])
def test_the_output_is_left_as_it_was(wrap, tmp_path):
    stream = io.StringIO()
    with contextlib.redirect_stdout(wrap(stream)), recording(tmp_path):
        evaluate(trained(), TensorDataset(*table(32)))
        print("accuracy", 0.5)
    assert stream.getvalue() == "accuracy 0.5\n"


def test_a_rule_that_saw_no_targets_has_not_passed(tmp_path):
    model = mlp()
    with recording(tmp_path):
        train(model, TensorDataset(*table(64)), loss_of=lambda scores, y: scores.square().mean())
        with torch.no_grad():
            model(table(32)[0])
    report = tensorlib.check(tensorlib.open(tmp_path)).report
    assert {"label-leak", "evaluation-fails"} <= report.unchecked.keys()


@pytest.mark.parametrize("forgotten", ["scheduler", "optimizer", None])
def test_a_resume_is_judged_by_the_rate_that_its_scheduler_sets(forgotten, tmp_path):
    def session(state):
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=65)
        parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        for name in (name for name in state if name != forgotten):
            parts[name].load_state_dict(state[name])
        data = TensorDataset(*table(256))
        torch.manual_seed(len(state))  # Otherwise the order of the data would start again.
        train(model, data, 2, optimizer, scheduler=scheduler)
        return copy.deepcopy({name: part.state_dict() for name, part in parts.items()})

    with recording(tmp_path / "both"):
        session(first := session({}))
    with recording(tmp_path / "second"):
        session(copy.deepcopy(first))
    both, second = (
        [finding for finding in tensorlib.check(tmp_path / name) if finding.rule == "resume"]
        for name in ("both", "second")
    )

    assert [("schedule" in finding.message, finding.severity) for finding in both] == [
        (forgotten == "scheduler", "warning")
    ] * bool(forgotten)
    assert [finding.evidence["rate_after"] < 0.002 for finding in second] == [True] * (forgotten == "scheduler")
