import json

import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import tensorlib
from tensorlib.core.roles_and_axes import AxisKind, Corrections, Role, Subrole
from tensorlib.semantics.axes import axes_of, channel_axis
from tensorlib.semantics.network import network_of


def zeros(shapes):
    return tensorlib.open({name: np.zeros(shape, "f4") for name, shape in shapes.items()})


def kinds(run, name):
    return " ".join(axes_of(run.tensor(name)).kinds)


@pytest.mark.parametrize(
    ("name", "shape", "role"),
    [
        ("layers.0.self_attn.attn_weights", (2, 4, 9, 9), "activation"),
        ("attention_weights", (9, 9), "activation"),
        ("attention_probs", (2, 4, 9, 9), "activation"),
        ("layers.3.router_logits", (18, 8), "activation"),
        ("routing_weights", (18, 2), "activation"),
        ("hidden_states/3", (2, 9, 16), "activation"),
        ("h.0.attn.weight", (16, 16), "weight"),
        ("attention_weights.weight", (16, 16), "weight"),
        ("attention/weights", (16, 16), "weight"),
        ("params/attn_weights", (16, 16), "weight"),
        ("grad/attn_weights", (16, 16), "gradient"),
        ("logits", (2, 9), "prediction"),
        ("callbacks/ModelCheckpoint/kth_value", (), "bookkeeping"),
        ("callbacks/EMA/fc.weight", (4, 4), "weight"),
        ("rng_state", (5056,), "bookkeeping"),
    ],
)
def test_roles(name, shape, role):
    assert zeros({name: shape}).info(name).role == role


def test_no_rule_reads_bookkeeping():
    assert tensorlib.check({"callbacks": {"best": np.inf}, "w": np.eye(2)}) == []
    assert tensorlib.check({"callbacks": {"ema": [np.inf, 1]}})[0].rule == "non-finite"


def test_a_model_may_return_more_than_its_prediction(tmp_path):
    class Routed(nn.Linear):
        def forward(self, x):
            return {"logits": super().forward(x), "router_logits": x}

    model = Routed(3, 2)
    with tensorlib.Recorder(tmp_path, model) as recorder:
        model(torch.ones(4, 3))
        recorder.step()
    run = tensorlib.open(tmp_path)
    assert [run.info(f"output/{name}").role for name in ("logits", "router_logits")] == ["prediction", "activation"]


def test_sources_set_the_narrower_roles(smdebug_trial):
    assert tensorlib.open("demo:healthy").tensor("samples/input").subrole is Subrole.FIXED_SAMPLE
    assert zeros({"samples/input": (2, 3)}).tensor("samples/input").subrole is None
    activations = [tensor for tensor in tensorlib.open(smdebug_trial).as_of(None) if tensor.role is Role.ACTIVATION]
    assert {tensor.subrole is Subrole.LAYER_INPUT for tensor in activations if "_input_" in tensor.name} == {True}


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ({"a": (48, 14, 14)}, "channel height width"),
        ({"relu_output": (48, 14, 14)}, "channel height width"),
        ({"a": (14, 14, 48)}, "height width channel"),
        ({"a": (48, 14, 20), "conv.weight": (48, 3, 3, 3)}, "channel height width"),
        ({"hidden": (2, 10, 32)}, "batch token channel"),
        ({"relu_output": (4, 16, 50), "conv.weight": (16, 2, 5)}, "batch channel width"),
        ({"relu_output": (4, 50, 16), "conv/kernel": (5, 2, 16)}, "batch token channel"),
        ({"fc.output": (4, 32, 32), "fc.weight": (32, 8)}, "batch token channel"),
        ({"relu_output": (4, 512, 1, 1)}, "batch channel height width"),
        ({"relu1": (4, 64, 64)}, "batch token channel"),
        ({"relu1": (32, 20, 48), "conv.weight": (32, 3, 3, 3)}, "batch token channel"),
        ({"relu1": (8, 32, 128), "conv.weight": (32, 2, 3), "fc.weight": (10, 128)}, "batch channel width"),
        ({"relu1": (4, 64, 64, 101), "conv.weight": (64, 1, 3, 3)}, "batch channel height width"),
        ({"relu1": (4, 30, 40, 16), "conv2d/kernel:0": (3, 3, 3, 16)}, "batch height width channel"),
        ({"relu1": (8, 64, 30, 1)}, "batch channel height width"),
        ({"conv.weight": (16, 16, 1, 7)}, "output input height width"),
        ({"outconv.weight": (12, 64, 1, 1)}, "output input height width"),
        ({"convtower.weight": (12, 64, 1, 1)}, "output input height width"),
        ({"deconv.weight": (12, 64, 3, 3), "deconv.bias": (12,)}, "output input height width"),
        ({"decoder.conv1.weight": (64, 32, 3, 3), "decoder.norm1.weight": (32,)}, "output input height width"),
        ({"attn_weights": (2, 4, 9, 9)}, "batch head query key"),
        ({"logits": (2, 21, 8, 16), "target": (2, 8, 16)}, "batch class height width"),
        ({"logits": (2, 8, 16, 21), "target": (2, 8, 16)}, "batch height width class"),
        ({"input": (2, 32, 48, 3)}, "batch height width channel"),
    ],
)
def test_axes_of_the_first_tensor_among_its_neighbours(shapes, expected):
    assert kinds(zeros(shapes), next(iter(shapes))) == expected


@pytest.mark.parametrize("length", [16, 40])
@pytest.mark.parametrize("recorded", [True, False])
def test_dead_units_after_a_conv1d(length, recorded, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(2, 16, 3, padding=1), nn.ReLU())
    model[0].bias.data[:12] = -100
    batch = torch.randn(4, 2, length)
    with tensorlib.Recorder(tmp_path, model) as recorder:
        output = model(batch)
        recorder.step()
    run = tensorlib.open(tmp_path if recorded else {**model.state_dict(), "relu_output": output})
    assert [(finding.rule, finding.channels) for finding in tensorlib.check(run)] == [("dead-units", list(range(12)))]


class Named(nn.Module):
    def __init__(self, **modules):
        super().__init__()
        for name, module in modules.items():
            self.add_module(name, module)


def up(inputs, outputs, window=4):
    return nn.ConvTranspose2d(inputs, outputs, window, bias=False)


def conv(inputs, outputs, window=3):
    return nn.Conv2d(inputs, outputs, window, bias=False)


NORM = nn.BatchNorm2d
MODELS = {
    "generator": nn.Sequential(up(32, 24), NORM(24), nn.ReLU(), up(24, 24), NORM(24), nn.ReLU(), up(24, 3)),
    "odd window": nn.Sequential(up(32, 24, 3), NORM(24)),
    "named": Named(conv1=up(32, 24), bn1=NORM(24), up2=up(24, 20, 3), bn2=NORM(20)),
    "norm first": Named(norm1=NORM(32), conv1=conv(32, 24, 1), norm2=NORM(24), conv2=conv(24, 20)),
    "convolutions first": Named(conv1=conv(3, 24), conv2=conv(24, 20), bn1=NORM(24), bn2=NORM(20)),
    "both": nn.Sequential(conv(3, 24, 4), NORM(24), up(24, 20), NORM(20)),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("order_kept", [True, False])
def test_the_output_axis_of_a_convolution_without_bias_is_the_modules_own(name, order_kept, tmp_path):
    save_file(MODELS[name].state_dict(), tmp_path / "model.safetensors")
    run = tensorlib.open(MODELS[name].state_dict() if order_kept else tmp_path / "model.safetensors")
    convolutions = {path: module for path, module in MODELS[name].named_modules() if hasattr(module, "transposed")}
    assert {path: channel_axis(run.tensor(f"{path}.weight")) for path in convolutions} == {
        path: int(module.transposed) for path, module in convolutions.items()
    }


def test_a_correction_changes_one_tensor_and_one_run():
    run = zeros({"a_output": (4, 16, 50), "b_output": (4, 16, 50)})
    chosen = axes_of(run.tensor("a_output")).with_kind(1, AxisKind.CHANNEL)
    corrected = run.corrected(Corrections().with_axes("a_output", chosen))
    assert [kinds(opened, name) for opened in (corrected, run) for name in run.names()] == [
        "batch channel token",
        *["batch token channel"] * 3,
    ]


def test_layers_know_their_parts_and_their_place_in_a_stack():
    shapes = {
        f"layers.{at}.mlp.up_proj.{part}": shape
        for at in (0, 7)
        for part, shape in [("weight", (4, 2)), ("bias", (4,))]
    }
    network = network_of(zeros({**shapes, "head.0.weight": (2, 4)}).tensor("head.0.weight"))
    assert [(layer.kind, layer.depth) for layer in network.layers.values()] == [
        ("mlp.up_proj", 0),
        ("mlp.up_proj", 7),
        ("head.0", None),
    ]
    assert (network.bias_of("layers.7.mlp.up_proj.weight"), network.order_known) == ("layers.7.mlp.up_proj.bias", False)


def test_the_steps_of_a_recording_share_one_network_in_a_known_order():
    run = tensorlib.open("demo:healthy")
    first, last = (network_of(run.tensor("stem.conv.weight", step)) for step in (0, 1400))
    assert first is last
    assert (first.order_known, first.layers["stem.conv"].output) == (True, "activations/stem.conv")


def test_an_onnx_graph_gives_order_and_pairs_numbered_parameters(tmp_path):
    arrays = {"onnx::Conv_9": (2, 4, 1, 1), "onnx::Conv_7": (4,), "onnx::Conv_6": (4, 3, 1, 1)}
    nodes = [
        onnx.helper.make_node("Conv", ["x", "onnx::Conv_6", "onnx::Conv_7"], ["h"]),
        onnx.helper.make_node("Conv", ["h", "onnx::Conv_9"], ["y"]),
    ]
    tensors = [onnx.numpy_helper.from_array(np.ones(shape, "f4"), name) for name, shape in arrays.items()]
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph(nodes, "g", [], [], tensors)), tmp_path / "m.onnx")
    network = network_of(tensorlib.open(tmp_path / "m.onnx").tensor("onnx::Conv_6"))
    assert (network.order_known, list(network.layers)) == (True, ["onnx::Conv_6", "onnx::Conv_9"])
    assert network.bias_of("onnx::Conv_6") == "onnx::Conv_7"


def test_a_config_informs_the_axes(tmp_path):
    shapes = {
        "h.0.attn.c_proj.weight": (8, 8),
        "h.1.attn.c_proj.weight": (8, 8),
        "wte.weight": (9, 8),
        "keys": (1, 2, 5, 4),
    }
    np.savez(tmp_path / "model.npz", **{name: np.zeros(shape) for name, shape in shapes.items()})
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", "n_embd": 8, "n_head": 2}))
    run = tensorlib.open(tmp_path)
    assert [kinds(run, name) for name in shapes] == [
        "input output",
        "input output",
        "output input",
        "batch head token channel",
    ]


def test_channels_last_is_guessed_and_setting_it_keeps_height_before_width():
    first, last = (
        tensorlib.open({"dump": np.zeros(shape)}).tensor("dump") for shape in [(2, 6, 50, 16), (2, 30, 50, 16)]
    )
    assert axes_of(first).kinds == ("batch", "channel", "height", "width")
    assert (
        axes_of(first).with_kind(3, AxisKind.CHANNEL) == axes_of(last).kinds == ("batch", "height", "width", "channel")
    )
