"""Trains the demo's language model, a Llama of six blocks, on made-up sentences about animals."""

import random
import shutil
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import tensorlib

STEPS, EVERY, LENGTH = 2000, 500, 22
SOUNDS = {
    "cat": "purrs",
    "dog": "barks",
    "cow": "moos",
    "owl": "hoots",
    "duck": "quacks",
    "bee": "hums",
    "frog": "croaks",
}
COLOURS = ["red", "grey", "black", "white", "brown"]
PLACES = ["barn", "pond", "field", "wood", "yard"]
VERBS = ["sees", "follows", "hears", "meets"]
WORDS = ["<pad>", "<s>", ".", *(f"Ġ{word}" for word in [*SOUNDS, *SOUNDS.values(), *COLOURS, *PLACES, *VERBS])]
WORDS += [f"Ġ{word}" for word in ("The", "the", "a", "in", "is", "and", "It")]


def text(rng: random.Random) -> torch.Tensor:
    """The first sentence can't be foreseen. The rest follows from it, for a model that looks back."""
    (one, other), colours, place = rng.sample(list(SOUNDS), 2), rng.sample(COLOURS, 2), rng.choice(PLACES)
    words = f"The {colours[0]} {one} {rng.choice(VERBS)} a {colours[1]} {other} in the {place} ."
    animal, colour = rng.choice([(one, colours[0]), (other, colours[1])])
    words += f" The {animal} is {colour}" + rng.choice([f" and {SOUNDS[animal]} .", f" . It {SOUNDS[animal]} ."])
    ids = [1, *(WORDS.index(word if word == "." else f"Ġ{word}") for word in words.split())]
    return torch.tensor(ids + [0] * (LENGTH - len(ids)))


def labels_of(ids: torch.Tensor) -> torch.Tensor:
    return ids.masked_fill(ids == 0, -100)


def train(folder: Path) -> None:
    torch.manual_seed(0)
    rng = random.Random(0)
    sizes = {"hidden_size": 24, "intermediate_size": 48, "num_attention_heads": 4, "num_hidden_layers": 6}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(WORDS), initializer_range=0.1, use_cache=False, **sizes))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=STEPS + 2, final_div_factor=1)
    fixed = {"dataset": [text(rng) for _ in range(8)], "predict": lambda m, ids: (ids, labels_of(ids), m(ids).logits)}
    with tensorlib.Recorder(
        folder, model, every=EVERY, layer_samples=1, vocabulary=WORDS, optimizer=optimizer, **fixed
    ) as recorder:
        for _ in range(STEPS + 1):
            ids = torch.stack([text(rng) for _ in range(16)])
            loss = model(input_ids=ids, attention_mask=ids != 0, labels=labels_of(ids)).loss
            loss.backward()
            recorder.step(loss=loss)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()


if __name__ == "__main__":
    torch.set_num_threads(1)
    shutil.rmtree(place := Path(tensorlib.__file__).parent / "demo" / "language", ignore_errors=True)
    train(place)
