"""What recording costs, in time and on disk."""

import contextlib
import itertools
import statistics
import threading

import torch
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import tensorlib
from benchmarks.timing import medians, seconds
from tensorlib.recorder.live_check import LiveCheck
from tensorlib.recorder.options import Options
from tensorlib.recorder.pytorch import hooks
from tensorlib.recorder.session import Session
from tests.support.training import recording


class Transformer(nn.Module):
    def __init__(self, tokens=1000, width=128, depth=4):
        super().__init__()
        self.embed, self.head = nn.Embedding(tokens, width), nn.Linear(width, tokens)
        layers = [nn.TransformerEncoderLayer(width, 4, 4 * width, 0, batch_first=True) for _ in range(depth)]
        self.layers = nn.Sequential(*layers)

    def forward(self, tokens):
        return self.head(self.layers(self.embed(tokens)))


def training(sequences):
    torch.manual_seed(0)
    model, tokens = Transformer(), torch.randint(1000, (sequences, 65))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)

    def step(tokens=tokens):
        nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


@contextlib.contextmanager
def unhooked(session):
    hooks.detach(session)
    yield
    hooks.attach(session)


def measure(folder):
    for sequences in 32, 12:
        yield unsaved_step(folder / f"quiet_{sequences}", sequences)
    yield judging(folder / "quiet_32")
    yield first_steps(folder / "first")
    yield saved_step(folder, training(32))
    yield lora(folder / "lora")


def unsaved_step(folder, sequences):
    step, pairs = training(sequences), []

    def mean_of_eight():  # Some of the recorder's work is done for so many steps at once.
        step()  # Putting hooks in and out slows the step that follows.
        return seconds(lambda: [step() for _ in range(8)]) / 8

    with recording(folder, every=10**9) as session:
        step()
        for _ in range(130):  # The first steps are looked at more closely than those of a long run.
            step(torch.randint(1000, (1, 9)))
        for count in range(40):
            times = {}
            for is_watched in (False, True) if count % 2 else (True, False):  # Neither always goes first.
                with contextlib.nullcontext() if is_watched else unhooked(session):
                    times[is_watched] = mean_of_eight()
            pairs.append((times[False], times[True]))
    usual, extra = statistics.median(a for a, _ in pairs), statistics.median(b - a for a, b in pairs)
    cost = f"{extra / usual:+.1%} ({extra * 1e6:.0f} µs on {usual * 1e3:.1f} ms)"
    return f"a step of {sequences} sequences that isn't saved", cost


def judging(recorded, rounds=5):
    """The time that a training loses to one live check, which runs beside it in a process of its own."""
    step, lost, lengths = training(32), [], []
    for _ in range(rounds):
        before = [seconds(step) for _ in range(10)]
        check, during = threading.Thread(target=LiveCheck(recorded, Options())._check, args=[False]), []
        check.start()
        while check.is_alive():
            during.append(seconds(step))
        usual = statistics.median([*before, *(seconds(step) for _ in range(10))])
        lost.append(sum(during) - usual * len(during))
        lengths.append(sum(during))
    return (
        "a live check",
        f"takes {statistics.median(lengths):.1f} s, and costs the steps {statistics.median(lost):.2f} s",
    )


def first_steps(folder, count=200):
    def run(watching):
        step = training(32)
        with watching:
            return seconds(lambda: [step(torch.randint(1000, (32, 65))) for _ in range(count)])

    def recorded(path):  # As the command does it, with its live checks.
        return contextlib.closing(Session(path, None, Options(), finds_steps=True))

    turns = [(run(contextlib.nullcontext()), run(recorded(folder / str(turn)))) for turn in range(3)]
    bare, ours = (statistics.median(times) for times in zip(*turns, strict=True))
    return f"the first {count} steps, with saves and checks", f"{ours / bare - 1:+.1%} ({ours:.1f} and {bare:.1f} s)"


def saved_step(folder, step, count=20):
    folders = (folder / f"busy_{number}" for number in itertools.count())
    run = tensorlib.open(folder / "quiet_32")
    # The peer is spared the logits, of which the recorder takes a summary and the top guesses.
    tensors = {name: torch.from_numpy(run.read(name)) for name in run.names() if run.tensor(name).has_values}

    def saved():  # With the wait for the disk at the end.
        with recording(next(folders), every=1):
            for _ in range(count):
                step()

    def logged():
        with SummaryWriter(next(folders)) as writer:
            for number in range(count):
                step()
                for name, tensor in tensors.items():
                    writer.add_histogram(name, tensor, number)

    bare, ours, theirs = medians(lambda: [step() for _ in range(count)], saved, logged, rounds=5)
    ours, theirs = (1000 * (total - bare) / count for total in (ours, theirs))
    return (
        f"a saved step of {len(tensors)} tensors",
        f"{theirs / ours:.1f}× cheaper than add_histogram ({ours:.1f} and {theirs:.1f} ms)",
    )


def lora(folder):
    import peft
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M", dtype=torch.float32)
    base_size = sum(parameter.nbytes for parameter in base.parameters())
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
    with recording(folder, every=1):
        optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-4)
        for _ in range(3):
            tokens = torch.randint(1000, (4, 128))
            model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    first, *later = (path.stat().st_size for path in sorted(folder.glob("train/step*")))
    sizes = f"{max(later) / 1e6:.0f} MB, after a first of {first / 1e6:.0f} MB"
    return "a later save of a LoRA fine-tune", f"{max(later) / base_size:.1%} of the base's size ({sizes})"
