"""Depth, attention and tokens, against what the models themselves give."""

import numpy as np
import pytest
import torch
from scipy.stats import entropy

import tensorlib
from tensorlib.analysis import attention_statistics
from tensorlib.analysis.predictions.scoring_inputs import ScoringOptions
from tensorlib.analysis.weights import adapters, depth_profiles
from tensorlib.core.selection import Selection, Thresholds
from tensorlib.figures import (
    attention_figures,
    channel_figures,
    depth_figures,
    grid_figures,
    layer_figures,
    token_figures,
)
from tensorlib.figures.grid_figures import Slice
from tensorlib.reduce.series import Binning
from tensorlib.semantics import repeated_blocks
from tensorlib.semantics.triplets import Triplet

rng = np.random.default_rng(0)
WORDS = [f"Ġw{at}" for at in range(3000)]


class Tokenizer:
    def get_vocab(self):
        return {word: at for at, word in enumerate(WORDS)}


def model_and_batch(kind):
    import transformers

    torch.manual_seed(0)
    sizes = {
        "vocab_size": 3000,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_attention_heads": 4,
        "num_hidden_layers": 3,
    }
    ids, mask = torch.randint(3, 3000, (12, 40)), (torch.arange(40) < 36).expand(12, 40).long()
    labels = ids.masked_fill(mask == 0, -100)
    if kind == "causal":
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(initializer_range=0.3, **sizes))
    elif kind == "masked":
        model, hidden = transformers.BertForMaskedLM(transformers.BertConfig(**sizes)), torch.rand(12, 40) < 0.15
        ids, labels = ids.masked_fill(hidden, 2), labels.masked_fill(~hidden, -100)
    else:  # It is to copy its input, so only its own loss tells that its labels aren't shifted.
        config = transformers.T5Config(
            vocab_size=3000, d_model=32, d_ff=64, num_layers=2, num_heads=4, decoder_start_token_id=0
        )
        model = transformers.T5ForConditionalGeneration(config)
    return model.eval(), {"input_ids": ids, "attention_mask": mask, "labels": labels}


@pytest.fixture(scope="module")
def llama():
    model, batch = model_and_batch("causal")
    run = tensorlib.capture(model, batch, tokenizer=Tokenizer())
    model.set_attn_implementation("eager")
    with torch.no_grad():
        return run, batch, model(**batch, output_attentions=True)


@pytest.mark.parametrize(
    ("names", "last"),
    [
        ("base_model.model.model.layers.{}.mlp.up_proj", ("base_model.model.model.layers.", (2,), "mlp.up_proj", None)),
        ("layer{}.1.conv1", ("layer", (2, 1), "conv1", None)),
        ("encoder.stages.{}.layers.3.layer.0.convolution", ("encoder.stages.", (2, 3), "layer.0.convolution", None)),
        ("encoder.block.{}.layer.0.SelfAttention.q", ("encoder.block.", (2,), "layer.0.SelfAttention.q", None)),
        ("layers.{}.mlp.experts.17.w1", ("layers.", (2,), "mlp.experts.*.w1", 17)),
        ("h.{}", ("h.", (2,), "whole block", None)),
    ],
)
def test_blocks_are_folded(names, last):
    places = repeated_blocks.locate_layers([*map(names.format, range(3)), "fc1", "fc2"])
    assert (len(places), places[names.format(2)]) == (3, last)


def test_what_departs_from_the_trend_is_marked():
    weights = {f"h.{at}.{kind}.weight": rng.normal(0, 2.0**at, (16, 16)) for at in range(6) for kind in ("up", "down")}
    weights["h.3.down.weight"] *= 10
    heat = depth_figures.kinds_by_depth(
        depth_profiles.profile(Selection(tensorlib.open(weights)), "weights", "root mean square"), "weights", "rms"
    )

    assert [heat.tensors[cell] for cell in heat.ringed] == ["h.3.down.weight"]
    assert heat.values[0].tolist() == pytest.approx(
        [np.sqrt(np.mean(weights[f"h.{at}.up.weight"] ** 2)) for at in range(6)]
    )
    assert [list(line.ringed) for line in depth_figures.lines_of(heat).lines] == [[], [3]]


def test_an_odd_expert_stands_for_its_cell():
    weights = {f"h.{at}.experts.{expert}.weight": rng.normal(size=(8, 8)) for at in range(4) for expert in range(8)}
    weights["h.2.experts.5.weight"] *= 0
    found = depth_profiles.profile(Selection(tensorlib.open(weights)), "weights", "root mean square")
    maps = (
        depth_figures.kinds_by_depth(found, "weights", "rms"),
        depth_figures.experts_by_depth(found, "weights", "rms", "experts.*"),
    )
    assert [(heat.values.shape, [heat.tensors[cell] for cell in heat.ringed]) for heat in maps] == [
        (shape, ["h.2.experts.5.weight"]) for shape in ((1, 4), (8, 4))
    ]


def test_a_gelu_s_negative_channel_still_fires():
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.GELU())
    model[0].bias.data[:] = torch.tensor([-2, -50, 0])
    found = [layer_figures.health_of(Selection(tensorlib.capture(model, torch.randn(size, 4) / 9))) for size in (99, 9)]
    assert [layers[0].silent for layers in found] == [[1], None]


def test_channels_that_never_fire():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.LayerNorm(6), torch.nn.ReLU(), torch.nn.Linear(6, 2))
    model[1].bias.data[[1, 4]] = -10
    found = layer_figures.health_of(Selection(tensorlib.capture(model, torch.randn(200, 4))))
    assert {layer.name: layer.silent for layer in found} == {"0": [1, 4], "1": None, "3": None}


@pytest.mark.slow
def test_a_lora_adapters_change(tmp_path):
    import peft

    base, batch = model_and_batch("causal")
    base.save_pretrained(tmp_path / "base")
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=4, lora_alpha=32, target_modules=["q_proj"], init_lora_weights=False)
    )
    model.save_pretrained(tmp_path / "adapter")
    layers = [block.self_attn.q_proj for block in base.model.layers]
    expected = [(layer.get_delta_weight("default").norm() / layer.base_layer.weight.norm()).item() for layer in layers]

    for run, other in (
        (tensorlib.capture(model, batch), None),
        (tensorlib.open(tmp_path / "adapter"), tensorlib.open(tmp_path / "base")),
    ):
        heat, _ = depth_figures.of_adapters(
            adapters.adapters(run, adapters.lora_a_factors(run.as_of(None)), other), None
        )
        assert heat.values[0].tolist() == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_every_head(llama):
    run, batch, output = llama
    layers = attention_statistics.attention_among(run.as_of(None))
    maps, weights = (
        attention_figures.every_head(layers, 1),
        torch.stack(output.attentions)[:, 1, :, :36].double().numpy(),
    )

    np.testing.assert_allclose(maps["entropy"].values, entropy(weights, axis=-1).mean(-1), atol=1e-5)
    np.testing.assert_allclose(maps["share on the first token"].values, weights[:, :, 1:, 0].mean(-1), atol=1e-5)
    head = attention_figures.one_head(run, layers[2], 1, 3)
    np.testing.assert_allclose(head.values, weights[2, 3, :, :36], atol=1e-5)
    assert head.down.texts == head.across.texts == [f"·w{at}" for at in batch["input_ids"][1, :36]]


def test_the_largest_logit_of_each_head():
    class Attention(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.scaled_dot_product_attention(x, x, x)

    x = torch.randn(2, 3, 5, 4)
    run = tensorlib.capture(torch.nn.Sequential(Attention()), x)
    found = attention_figures.every_head(attention_statistics.attention_among(run.as_of(None)), 0)["largest logit"]
    assert found.values[0].tolist() == pytest.approx((x @ x.mT / 2).amax((0, 2, 3)).tolist())


@pytest.mark.slow
def test_a_projection_has_tokens_and_heads(llama):
    run, batch, _ = llama
    grid = grid_figures.grid(
        run, run.tensor("activations/model.layers.1.self_attn.k_proj"), Slice(2), [0], None, Thresholds()
    )
    assert (grid.head_size, grid.row_texts[5]) == (8, f"·w{batch['input_ids'][2, 5]}")
    assert grid.statistics.startswith(f"{40 * 32:,} values")


def test_a_massive_activation_is_named_and_marked():
    state = rng.standard_normal((2, 12, 64), np.float32)
    state[1, 3, 40] = 19_229
    run = tensorlib.open({"activations/layers.0": state / 1e3, "activations/layers.1": state})
    (note,) = (finding for finding in tensorlib.check(run) if finding.rule == "massive-activations")
    assert (note.severity, note.name, note.channels, note.evidence["token"]) == (
        "note",
        "activations/layers.1",
        [40],
        3,
    )
    tensor = run.tensor(note.name)
    assert grid_figures.grid(run, tensor, Slice(1), [0], grid_figures.scale_of([tensor]), Thresholds()).peaks == [
        (0, 3, 40, 19_229)
    ]


@pytest.mark.parametrize("shape", [(1, 80, 300), (1, 300, 80)])
def test_low_frequencies_are_at_the_bottom(shape):
    run = tensorlib.open({"input_features": rng.normal(size=shape)})
    grid = grid_figures.grid(run, run.tensor("input_features"), Slice(), [0], None, Thresholds())
    assert (grid.rows_rise, grid.tiles.values.shape) == (True, (1, 80, 300))


def test_a_channels_zeros_are_cut_off_and_a_dead_one_is_labelled():
    values = np.maximum(rng.normal(size=(8, 2, 16, 16)), 0) * np.array([1, 0])[:, None, None]
    alive, dead = channel_figures.gallery(
        tensorlib.open({"relu": values}).tensor("relu"), 1, [0, 1], Binning(64), Thresholds()
    ).parts
    assert (alive.is_dead, dead.is_dead, dead.ceiling) == (False, True, None)
    assert alive.bars.counts[1:].max() < alive.ceiling < alive.bars.counts[0] / 10


@pytest.mark.slow
@pytest.mark.parametrize("max_bytes", [None, 1e9])
@pytest.mark.parametrize("kind", ["causal", "masked", "encoder-decoder"])
def test_the_loss_is_the_models_own(kind, max_bytes, cli, tmp_path):
    model, batch = model_and_batch(kind)
    with tensorlib.Recorder(tmp_path, model, tokenizer=Tokenizer(), max_bytes=max_bytes) as recorder:
        output = model(**batch)
        output.loss.backward()
        recorder.step(loss=output.loss)
    result, run = cli("score", tmp_path, "--json").json, tensorlib.open(tmp_path)

    assert (result["task"], result["metrics"]["loss"]) == ("tokens", pytest.approx(output.loss.item(), rel=1e-5))
    assert run.tensor("output/logits").has_values == (max_bytes is None)
    triplet = Triplet("output/logits", "input/labels", "input/input_ids")
    (passage,) = token_figures.passages(run, triplet, run.tensor("output/logits"), ScoringOptions(), [4]).passages
    place = int((batch["labels"][4, 1:] >= 0).nonzero()[0]) + 1
    chances, token = output.logits[4, place - (kind == "causal")].softmax(0), passage.tokens[place]
    assert (token.text, token.loss) == (
        f" w{batch['labels'][4, place]}",
        pytest.approx(-chances[batch["labels"][4, place]].log().item(), rel=1e-4),
    )
    assert [text for text, _ in token.guesses] == [f" w{at}" for at in chances.topk(5).indices]


@pytest.mark.slow
def test_without_labels_a_model_is_scored_on_its_input(cli, tmp_path):
    model, batch = model_and_batch("causal")
    tensorlib.capture(model, {key: batch[key] for key in ("input_ids", "attention_mask")}, path=tmp_path)
    assert cli("score", tmp_path, "--json").json["metrics"]["loss"] == pytest.approx(
        model(**batch).loss.item(), rel=1e-5
    )
