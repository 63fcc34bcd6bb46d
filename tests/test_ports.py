"""A port differs from its original by rounding everywhere. Bugs are planted in one, and must be told from that."""

import copy
import os

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
from huggingface_hub import hf_hub_download
from torch import nn

import tensorlib
from tests.support.files import save_all

rng = np.random.default_rng(0)


def cnn():
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Conv2d(16 if at else 3, 16, 3, padding=1), nn.BatchNorm2d(16, momentum=1), nn.ReLU())
        for at in range(4)
    ]
    model, pictures = (
        nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 16)),
        torch.randn(4, 3, 16, 16),
    )
    model(pictures)
    return model.eval(), pictures


def llama():
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": 4}
    config = transformers.LlamaConfig(vocab_size=100, initializer_range=0.1, attn_implementation="eager", **sizes)
    return transformers.LlamaForCausalLM(config).eval(), torch.randint(100, (2, 24))


def transpose(layer):
    layer.weight.data = layer.weight.data.T.contiguous()


def unmask(model):
    def without_mask(module, args, kwargs):
        return args, kwargs | {"attention_mask": None}

    model.model.layers[2].self_attn.register_forward_pre_hook(without_mask, with_kwargs=True)


def rebase(model):
    model.model.rotary_emb.register_forward_pre_hook(
        lambda module, args: setattr(module, "inv_freq", module.inv_freq**1.5)
    )


BUGS = {
    "cnn epsilon": (cnn, lambda model: setattr(model[2][1], "eps", 0.1), "activations/2.1"),
    "cnn activation": (cnn, lambda model: model[1].__setitem__(2, nn.GELU()), "activations/1.2"),
    "cnn transposed": (cnn, lambda model: transpose(model[6]), "6.weight"),
    "epsilon": (
        llama,
        lambda model: setattr(model.model.layers[2].input_layernorm, "variance_epsilon", 5),
        "layers.2.input_layernorm",
    ),
    "activation": (llama, lambda model: setattr(model.model.layers[1].mlp, "act_fn", nn.ReLU()), "layers.1.mlp.act_fn"),
    "transposed": (
        llama,
        lambda model: transpose(model.model.layers[3].self_attn.o_proj),
        "layers.3.self_attn.o_proj.weight",
    ),
    "mask": (llama, unmask, "layers.2.self_attn"),
    "rotary base": (llama, rebase, "rotary_emb"),
}


def ported(build, dtype, plant=lambda model: None):
    model, inputs = build()
    port = copy.deepcopy(model).to(dtype)
    plant(port)
    narrow = inputs.to(dtype) if inputs.is_floating_point() else inputs
    return tensorlib.compare(tensorlib.capture(model, inputs), tensorlib.capture(port, narrow))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_the_suspect(bug, dtype):
    build, plant, place = BUGS[bug]
    result = ported(build, dtype, plant)
    assert (result.verdict, result.order_known) == ("differs", True)
    assert place in result.suspect
    assert result.suspect in result.summary[0]


@pytest.mark.slow
@pytest.mark.parametrize("build", [cnn, llama])
def test_a_sound_port_has_no_suspect(build):
    results = [ported(build, dtype) for dtype in (torch.bfloat16, torch.float16, torch.float32)]
    assert [(result.verdict, result.suspect) for result in results] == [
        ("rounding", None),
        ("rounding", None),
        ("equal", None),
    ]


def outputs(model, pictures):
    found = {}
    for name, module in zip(["stem", "layer1", "layer2", "layer3", "avgpool", "flatten", "fc"], model, strict=True):
        pictures = module(pictures)
        found[name] = pictures.detach().float().numpy()
    return found


@pytest.fixture
def dumps():
    """Of bfloat16 arithmetic saved as float32: the original, a valid port, and one with a bug in layer2."""
    model, pictures = cnn()
    original, sound = outputs(model, pictures), outputs(model.bfloat16(), pictures.bfloat16())
    model[2][1].eps = 0.1
    return original, sound, outputs(model, pictures.bfloat16())


def written(folder, arrays, order):
    save_all(folder, arrays)
    for at, name in enumerate(order):
        os.utime(folder / f"{name}.npy", (1e9 + at, 1e9 + at))
    return folder


def test_the_times_of_dumps_give_their_order(dumps, tmp_path):
    a, sound, broken = (written(tmp_path / str(at), arrays, arrays) for at, arrays in enumerate(dumps))
    assert tensorlib.compare(a, sound).verdict == "rounding"
    result = tensorlib.compare(a, broken)
    assert (result.suspect, result.order_known, [pair.name for pair in result.pairs]) == (
        "layer2",
        True,
        list(dumps[0]),
    )


def test_an_npz_keeps_its_order(dumps, tmp_path):
    for at, arrays in enumerate(dumps):
        np.savez(tmp_path / f"{at}.npz", **arrays)
    assert tensorlib.compare(tmp_path / "0.npz", tmp_path / "2.npz").suspect == "layer2"


@pytest.mark.parametrize("order", [sorted, lambda names: [], lambda names: list(names)[::-1]])
def test_copied_dumps_have_no_order(order, dumps, cli, tmp_path):
    dumps = [{**arrays, "conv1": arrays["stem"]} for arrays in dumps[::2]]
    folders = [written(tmp_path / str(at), arrays, order(arrays)) for at, arrays in enumerate(dumps)]
    for file in tmp_path.rglob("*.npy") if not order(dumps[0]) else ():
        os.utime(file, (1e9, 1e9))
    result = cli("compare", *folders, "--json").json
    assert (result["verdict"], result["suspect"], result["order_known"]) == ("differs", None, False)
    assert "order of computation is unknown" in cli("compare", *folders).out


def test_a_layer_of_nan_is_the_worst():
    a = {name: rng.normal(size=(8, 8)) for name in ("a.weight", "b.weight", "c.weight")}
    b = {"a.weight": a["a.weight"] + 0.5, "b.weight": a["b.weight"] * np.nan, "c.weight": a["c.weight"] + 0.1}
    result = tensorlib.compare(a, b)
    assert (result.furthest, result.suspect) == ("b.weight", "b.weight")


def test_a_fine_tune_has_no_suspect_and_isnt_rounding(resnet18):
    a = {
        name: torch.tensor(weight).bfloat16()
        for name, weight in safetensors.numpy.load_file(resnet18).items()
        if weight.ndim > 1
    }
    b = {
        name: weight + (0.003 * weight.float().std() * torch.randn(weight.shape)).bfloat16()
        for name, weight in a.items()
    }
    result = tensorlib.compare(a, b)
    assert (result.verdict, result.suspect) == ("differs", None)


def test_equal_is_no_headline_while_something_is_unpaired():
    result = tensorlib.compare({"w": np.ones(2), "extra": np.ones(3)}, {"w": np.ones(2)})
    assert (result.verdict, result.summary[0].startswith("1 tensor found no partner")) == ("differs", True)


def test_different_steps_are_said(tmp_path):
    a, b = save_all(tmp_path / "a", {"step_1/w": [1.0]}), save_all(tmp_path / "b", {"step_2/w": [1.0]})
    assert "step 1 of A with step 2 of B" in " ".join(tensorlib.compare(a, b).summary)


@pytest.mark.parametrize(
    ("shape", "axis"), [((64, 48), 0), ((64, 48), 1), ((9000, 8), 0), ((8, 4, 3, 3), 1), ((50,), 0)]
)
def test_permuted_rows_are_recognised(shape, axis):
    weight = rng.standard_normal(shape, np.float32)
    permuted = weight.take(rng.permutation(shape[axis]), axis)
    assert (
        f"(axis {axis}), merely permuted" in tensorlib.compare({"weight": weight}, {"weight": permuted}).pairs[0].note
    )
    assert "permuted" not in tensorlib.compare({"weight": weight}, {"weight": -weight}).pairs[0].note


def test_outputs_are_aligned_with_those_of_a_fused_export():
    model, values = cnn()
    ours, theirs = {}, {}
    for name, module in (
        (f"block{at}.{kind}", layer)
        for at in range(4)
        for kind, layer in zip(("conv", "bn", "relu"), model[at], strict=True)
    ):
        values = ours[name] = module(values).detach()
        if "conv" not in name:
            theirs[f"node_{len(theirs)}"] = values.permute(0, 2, 3, 1) * (1 + 1e-7)
    result = tensorlib.compare(ours, theirs, by_order=True, ignore_layout=True)
    assert (result.first_divergence, result.only_in_a) == (None, [f"block{at}.conv" for at in range(4)])


@pytest.mark.filterwarnings("ignore")
def test_weights_are_fused_as_an_export_fused_them(tmp_path):
    model, pictures = cnn()
    for block in model[:4]:
        nn.init.normal_(block[1].weight), nn.init.normal_(block[1].bias)
    torch.save(model.state_dict(), tmp_path / "model.pt")
    torch.onnx.export(model, (pictures,), tmp_path / "model.onnx", dynamo=False)
    for sides in ("model.pt", "model.onnx"), ("model.onnx", "model.pt"):
        result = tensorlib.compare(*(tmp_path / side for side in sides), by_order=True)
        assert (result.verdict, len(result.pairs)) == ("equal", 10)

    export = onnx.load(tmp_path / "model.onnx")
    kernel = [weight for weight in export.graph.initializer if len(weight.dims) == 4][2]
    kernel.raw_data = onnx.numpy_helper.to_array(kernel)[..., ::-1].tobytes()
    onnx.save(export, tmp_path / "broken.onnx")
    assert tensorlib.compare(tmp_path / "model.pt", tmp_path / "broken.onnx", by_order=True).suspect == "2.0.weight"


@pytest.mark.filterwarnings("ignore")
def test_a_dynamically_quantised_state_dict(tmp_path):
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))
    model[2].weight.data[0, 0] = 3
    quantised = torch.ao.quantization.quantize_dynamic(model)
    torch.save(quantised.state_dict(), tmp_path / "int8.pt")
    result = tensorlib.compare(model.state_dict(), tmp_path / "int8.pt")
    noise = (quantised[2].weight().dequantize() - model[2].weight).norm() / model[2].weight.norm()
    assert (result.furthest, result.only_in_a, result.only_in_b) == ("2.weight", [], [])
    assert {pair.name: pair.error for pair in result.pairs}["2.weight"] == pytest.approx(noise.item(), rel=1e-4)


@pytest.mark.slow
def test_a_real_quantised_onnx_model():
    paths = [hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx") for name in ("model", "model_quantized")]
    result = tensorlib.compare(*paths)
    assert [finding.rule for finding in tensorlib.check(paths[1]) if finding.severity != "note"] == []
    assert result.furthest == "embeddings.position_embeddings.weight"
    assert result.summary[0].endswith("(15.3 dB).")
    assert sum("dequantised" in pair.note for pair in result.pairs) == 39


@pytest.mark.parametrize("fill", [-1e4, -1e9, np.finfo("f4").min])
def test_a_mask_hides_no_error_in_the_scores_that_it_leaves(fill):
    scores, hidden = rng.standard_normal((4, 16, 16), np.float32), np.triu(np.ones((16, 16), bool), 1)
    (pair,) = tensorlib.compare(
        *({"scores": np.where(hidden, np.float32(fill), scale * scores)} for scale in (1, 8))
    ).pairs
    assert (pair.close, pair.error) == (False, pytest.approx(7))


def test_a_missing_batch_axis_is_only_a_layout():
    values = rng.normal(size=(8, 8))
    assert tensorlib.compare({"out": values[None]}, {"out": values}).summary[0].startswith("They differ in layout")
    assert tensorlib.compare({"out": values[None]}, {"out": values}, ignore_layout=True).verdict == "equal"


def test_few_outputs_show_no_jump():
    values = torch.randn(8, 64)
    result = tensorlib.compare({"features": values}, {"features": (values + 0.08 * torch.randn(8, 64)).bfloat16()})
    assert (result.suspect, "So few outputs" in " ".join(result.summary)) == (None, True)


def test_what_a_model_returns_first_was_computed_last():
    states = list(rng.normal(size=(5, 4, 8)))
    broken = [state + 0.5 * (at > 2) for at, state in enumerate(states)]
    assert (
        tensorlib.compare(*({"logits": outputs[-1], "hidden_states": outputs} for outputs in (states, broken))).suspect
        == "hidden_states/3"
    )


def test_an_exported_mlp_pairs_with_its_source_and_its_quantised_copy(tmp_path):
    from onnxruntime import quantization

    torch.manual_seed(0)
    layers = [layer for _ in range(3) for layer in (torch.nn.Linear(32, 32), torch.nn.LayerNorm(32))]
    model, paths = torch.nn.Sequential(*layers), [tmp_path / "float.onnx", tmp_path / "int.onnx"]
    torch.onnx.export(model, (torch.ones(2, 32),), paths[0], dynamo=False)
    quantization.quantize_dynamic(*paths)
    source = tensorlib.open(model.state_dict())
    assert tensorlib.compare(source, tensorlib.open(paths[0])).verdict == "equal"
    found = tensorlib.compare(source, tensorlib.open(paths[1]))
    assert (len(found.pairs), found.only_in_a, found.only_in_b) == (12, [], [])
    assert 0 < max(pair.error or 0 for pair in found.pairs) < 0.01
