"""Real values of quantised weights, against the libraries that quantise them."""

import json
import tracemalloc

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.torch import load_file, save_file
from torch import nn

import tensorlib
from tensorlib import TensorlibError
from tensorlib.reduce import reductions
from tests.support.files import FIXTURES

pytestmark = pytest.mark.filterwarnings("ignore")
WEIGHT = torch.randn(64, 256, generator=torch.Generator().manual_seed(0)) * torch.linspace(0.01, 1, 64)[:, None]


def saved(folder, tensors, config=None):
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return tensorlib.open(folder)


def assert_real(run, name, expected, rtol=1e-6, alone=True):
    """Whole and in stretches, and with no scale left over as a tensor of its own."""
    expected, real = np.asarray(expected.detach().float() if torch.is_tensor(expected) else expected), run.dequantised()
    assert_allclose(run.read(name, dequantise=True), expected, rtol, 1e-8, strict=True)
    assert not alone or real.names() == [name]
    with real.tensor(name).data.open() as values:
        for start, stop in np.sort(np.random.default_rng(0).integers(expected.size + 1, size=(8, 2))).tolist():
            assert_allclose(values(start, stop), expected.ravel()[start:stop], rtol, 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize(
    ("nested", "storage", "shape"), [(False, torch.uint8, (7, 51)), (True, torch.bfloat16, (300, 64))]
)
def test_bitsandbytes_4_bits(kind, nested, storage, shape, tmp_path):
    from bitsandbytes import functional

    weight = torch.randn(shape)
    packed, state = functional.quantize_4bit(weight, quant_type=kind, compress_statistics=nested, quant_storage=storage)
    parts = {f"fc.weight.{key}": value for key, value in state.as_dict(packed=True).items()}
    run = saved(tmp_path, {"fc.weight": packed, **parts})

    assert_real(
        run, "fc.weight", functional.dequantize_4bit(packed, state).reshape(shape), 2e-3 if kind == "fp4" else 1e-5
    )
    assert run.read("fc.weight").shape == packed.shape
    assert tensorlib.check(run) == []


@pytest.mark.slow
def test_bitsandbytes_8_bits(tmp_path):
    import bitsandbytes

    layer = bitsandbytes.nn.Linear8bitLt(256, 64, bias=False, has_fp16_weights=False)
    layer.load_state_dict({"weight": WEIGHT})
    state = nn.ModuleDict({"fc": layer.to("cpu")}).state_dict()
    expected = bitsandbytes.functional.int8_vectorwise_dequant(state["fc.weight"], state["fc.SCB"])
    assert_real(saved(tmp_path, state), "fc.weight", expected)


@pytest.mark.parametrize("name", ["gptq2", "gptq3", "gptq4", "gptq8", "awq"])
def test_gptq_and_awq(name):
    run = tensorlib.open(FIXTURES / "gptq_and_awq.safetensors")
    assert_real(run, f"{name}.weight", run.read(f"expected/{name}").astype("f4"), 1e-3, alone=False)
    assert run.dequantised().names(f"^{name}") == [f"{name}.weight"]
    assert_array_equal(run.read(f"{name}.qweight", dequantise=True), run.read(f"{name}.weight", dequantise=True))


def test_the_second_version_of_gptq_and_gpt2s_matrices(tmp_path):
    tensors = load_file(FIXTURES / "gptq_and_awq.safetensors")
    packed = {name: tensor for name, tensor in tensors.items() if name.startswith("gptq8")}
    packed["gptq8.qzeros"] = (packed["gptq8.qzeros"].view(torch.uint8) + 1).view(torch.int32)
    run = saved(tmp_path, packed, {"model_type": "gpt2", "quantization_config": {"checkpoint_format": "gptq_v2"}})
    assert_real(run, "gptq8.weight", tensors["expected/gptq8"].T, 1e-3)


SCHEMES = {
    "W4A16": {},
    "W4A16_ASYM": {},
    "W8A16": {},
    "W8A8": {},
    "FP8": {},
    "FP8_DYNAMIC": {},
    "FP8_BLOCK": {},
    "NVFP4A16": {},
    "MXFP4A16": {},
    "MXFP8A16": {},
    "W4A16 of 3 bits": {"num_bits": 3},
}


@pytest.mark.slow
@pytest.mark.parametrize("preset", SCHEMES)
def test_compressed_tensors(preset, tmp_path):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import compress_module, decompress_module
    from compressed_tensors.quantization import utils

    scheme = quantization.preset_name_to_scheme(preset.split()[0], ["Linear"])
    scheme.input_activations, scheme.weights = None, scheme.weights.model_copy(update=SCHEMES[preset])
    layer = nn.Linear(256, 192, bias=False)
    quantization.initialize_module_for_quantization(layer, scheme)
    reach = (torch.rand(layer.weight_scale.shape) + 1) * layer.weight.detach().abs().max()
    overall = utils.generate_gparam(-reach.max(), reach.max()) if hasattr(layer, "weight_global_scale") else None
    scale, zero = utils.calculate_qparams(-reach * torch.rand(reach.shape), reach, scheme.weights, overall)
    layer.weight_scale.data, layer.weight_zero_point.data = scale, zero
    if overall is not None:
        layer.weight_global_scale.data = overall
    compress_module(layer)
    settings = {"config_groups": {"group_0": scheme.model_dump(mode="json", include={"weights": {"block_structure"}})}}
    run = saved(tmp_path, nn.ModuleDict({"fc": layer}).state_dict(), {"quantization_config": settings})
    decompress_module(layer)

    assert_real(run, "fc.weight", layer.weight, 1e-2 if layer.weight.dtype is torch.bfloat16 else 1e-6)


@pytest.mark.slow
def test_mxfp4_experts(tmp_path, monkeypatch):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    monkeypatch.setattr("tensorlib.sources.io.arrays._WHOLE_VALUES", 1000)
    blocks, scales = torch.randint(256, (3, 10, 2, 16)).byte(), torch.randint(118, 130, (3, 10, 2)).byte()
    run = saved(tmp_path, {"experts.down_proj_blocks": blocks, "experts.down_proj_scales": scales})
    assert_real(run, "experts.down_proj", convert_moe_packed_tensors(blocks, scales))


@pytest.mark.parametrize(
    ("name", "counts", "spread"),
    [
        ("weight_scale", (), lambda scale: scale),
        ("weight_scale", (192,), lambda scale: scale[:, None]),
        ("scales", (192, 1), lambda scale: scale),
        ("weight_scale", (300,), lambda scale: scale),
        ("weight_scale", (192, 3), lambda scale: scale.repeat_interleave(100, 1)),
        ("weight_scale_inv", (2, 3), lambda scale: torch.kron(scale, torch.ones(128, 128))[:192, :300]),
    ],
)
@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_scales_for_the_tensor_its_channels_or_its_blocks(name, counts, spread, dtype, tmp_path):
    codes, scale = (torch.randn(192, 300) * 20).to(dtype), torch.rand(counts) + 0.1
    run = saved(tmp_path, {"fc.weight": codes, f"fc.{name}": scale})
    assert_real(run, "fc.weight", codes.float() * spread(scale))
    assert run.read("fc.weight").dtype.name == str(dtype).removeprefix("torch.")


def onnx_file(folder):
    from onnx import helper, numpy_helper, save

    rng = np.random.default_rng(0)
    shapes = {"conv.weight": (8, 4, 1, 1), "conv.bias": (8,), "fc.weight": (64, 64)}
    weights = {name: rng.normal(size=shape).astype("f4") for name, shape in shapes.items()}
    nodes = [
        helper.make_node("Conv", ["x", "conv.weight", "conv.bias"], ["c"]),
        helper.make_node("MatMul", ["c", "fc.weight"], ["y"]),
    ]
    ends = [
        [helper.make_tensor_value_info(name, 1, shape)] for name, shape in [("x", (1, 4, 2, 64)), ("y", (1, 8, 2, 64))]
    ]
    graph = helper.make_graph(
        nodes, "graph", *ends, [numpy_helper.from_array(array, name) for name, array in weights.items()]
    )
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), folder / "float.onnx")
    return weights


@pytest.mark.slow
@pytest.mark.parametrize("how", ["dynamic", "QDQ", "QOperator"])
@pytest.mark.parametrize("per_channel", [False, True])
def test_onnx_runtime(how, per_channel, tmp_path):
    from onnxruntime import quantization

    weights, paths = onnx_file(tmp_path), (tmp_path / "float.onnx", tmp_path / "int.onnx")
    if how == "dynamic":
        quantization.quantize_dynamic(*paths, per_channel=per_channel, weight_type=quantization.QuantType.QUInt8)
    else:
        batches = iter([{"x": np.random.default_rng(0).normal(size=(1, 4, 2, 64)).astype("f4")}])
        reader = type("Reader", (), {"get_next": lambda self: next(batches, None)})()
        quantization.quantize_static(*paths, reader, quantization.QuantFormat[how], per_channel=per_channel)
    run = tensorlib.open(paths[1])

    for name, weight in weights.items():  # Rounding moves each by at most half a step.
        assert_allclose(run.read(name, dequantise=True), weight, 0, np.abs(weight).max() / 250)
    assert run.dequantised().info("fc.weight").role == "weight"
    assert tensorlib.compare(paths[0], run).only_in_a == []


@pytest.mark.slow
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("how", ["QOperator", "QDQ"])
def test_onnx_blocks_of_4_bits(symmetric, how, tmp_path):
    import onnxruntime
    from onnx import helper, numpy_helper
    from onnxruntime.quantization import QuantFormat, matmul_nbits_quantizer

    ends = [[helper.make_tensor_value_info(name, 1, (96, size))] for name, size in [("x", 96), ("y", 64)]]
    weight = numpy_helper.from_array(WEIGHT[:, :96].T.numpy().copy(), "w")
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"], "fc")], "graph", *ends, [weight])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    quantiser = matmul_nbits_quantizer.MatMulNBitsQuantizer(
        model, block_size=32, is_symmetric=symmetric, quant_format=QuantFormat[how]
    )
    quantiser.process()
    quantiser.model.save_model_to_file(str(tmp_path / "model.onnx"))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    onnxruntime.disable_telemetry_events()
    (expected,) = onnxruntime.InferenceSession(tmp_path / "model.onnx", options).run(
        None, {"x": np.eye(96, dtype="f4")}
    )

    assert_real(tensorlib.open(tmp_path), "w", expected, 1e-5)


@pytest.mark.parametrize("save", ["state", "whole", "scripted"])
def test_pytorchs_packed_modules(save, tmp_path):
    model = nn.Sequential(torch.ao.quantization.QuantStub(), nn.Conv2d(2, 3, 1), nn.Linear(4, 5)).eval()
    model.qconfig = torch.ao.quantization.get_default_qconfig()
    torch.ao.quantization.prepare(model, inplace=True)(torch.randn(1, 2, 4, 4))
    model = torch.ao.quantization.convert(model)
    if save == "scripted":
        torch.jit.script(model).save(tmp_path / "model.pt")
    else:
        torch.save(model.state_dict() if save == "state" else model, tmp_path / "model.pt")
    run = tensorlib.open(tmp_path / "model.pt")

    for at in 1, 2:
        assert_real(run, f"{at}.weight", model[at].weight().dequantize(), alone=False)
        assert_real(run, f"{at}.bias", model[at].bias(), alone=False)


@pytest.mark.slow
def test_keras_int8(tmp_path):
    import keras

    model = keras.Sequential(
        [keras.Input((3,), dtype="int32"), keras.layers.Embedding(8, 8, name="table"), keras.layers.Dense(8, name="fc")]
    )
    expected = {"table/embeddings": model.layers[0].embeddings.numpy(), "fc/kernel": model.layers[1].kernel.numpy()}
    model.quantize("int8")
    model.save(tmp_path / "model.keras")
    for name, weight in expected.items():
        found = tensorlib.open(tmp_path / "model.keras").read(name, dequantise=True)
        assert_allclose(found, weight, 0, np.abs(weight).max() / 250)


def test_rules_judge_real_values_and_stats_the_stored_ones(cli, tmp_path):
    scale = torch.ones(64, 1) / 100
    scale[5], scale[9] = 0, 0
    run = saved(tmp_path, {"fc.weight": (WEIGHT * 30 + 2).to(torch.int8), "fc.weight_scale": scale})

    assert [(found.rule, found.name, found.channels) for found in tensorlib.check(run)] == [
        ("dead-channels", "fc.weight", [5, 9])
    ]
    assert "Real values were used for 1 quantised tensor (int8 with scales)" in cli("check", tmp_path).out
    rows = cli("stats", tmp_path, "--json").json["tensors"]
    assert [(row["name"], row["dtype"]) for row in rows] == [("fc.weight", "int8"), ("fc.weight_scale", "float32")]
    assert (
        rows[0]["max"] == run.read("fc.weight").max() != reductions.summary(run.dequantised().tensor("fc.weight")).max
    )
    (pair,) = tensorlib.compare({"fc.weight": run.read("fc.weight") * scale.numpy()}, run).pairs
    assert (pair.close, pair.note) == (True, "B is dequantised from int8 with scales.")


UNKNOWN = {
    "bytes": {"fc.weight": torch.zeros(64, 16).byte()},
    "ternary": {"fc.weight": torch.zeros(64, 16).byte(), "fc.weight_scale": torch.ones(1)},
    "words": {"fc.weight": torch.zeros(64, 16).int(), "fc.scales": torch.ones(64, 2), "fc.biases": torch.ones(64, 2)},
    "misfit": {"fc.weight": torch.zeros(64, 16).char(), "fc.weight_scale": torch.ones(7)},
    "no scales": {"fc.qweight": torch.zeros(64, 16).int()},
    "no state": {"fc.weight": torch.zeros(64, 1).byte(), "fc.weight.absmax": torch.ones(2)},
}


@pytest.mark.parametrize("kind", UNKNOWN)
def test_an_unknown_packing_is_not_judged_and_not_cleared(kind, cli, tmp_path):
    run = saved(tmp_path, UNKNOWN[kind] | {"other.weight": WEIGHT})
    result = cli("check", tmp_path, "--json").json

    assert result["findings"] == []
    assert "not everything was checked" in result["verdict"]
    assert "1 weight quantised in a way that isn't known" in result["passed_over"][0]
    with pytest.raises(TensorlibError, match="isn't known"):
        run.read(next(iter(UNKNOWN[kind])), dequantise=True)


@pytest.mark.slow
def test_a_large_weight_is_dequantised_in_pieces(tmp_path):
    shape = (8192, 8192)
    parts = {
        "qweight": torch.randint(2**31, (1024, 8192)).int(),
        "qzeros": torch.zeros(64, 1024).int(),
        "scales": torch.rand(64, 8192).half(),
    }
    tensor = saved(tmp_path, {f"fc.{name}": part for name, part in parts.items()}).dequantised().tensor("fc.weight")
    reductions.summary(tensorlib.open({"warm": np.ones(2**22, "f4")}).tensor("warm"))
    tracemalloc.start()
    try:
        assert (tensor.shape, reductions.summary(tensor).count) == (shape, 8192**2)
        assert tracemalloc.get_traced_memory()[1] < 4 * 8192**2 / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("description", "zeros_are_lowered"),
    [
        ({"quant_method": "auto-round", "packing_format": "auto_round"}, False),
        ({"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}, True),
        ({"quant_method": "auto-round", "packing_format": "another"}, None),
        ({"quant_method": "another"}, None),
        ({"quant_method": "gptq", "checkpoint_format": "another"}, None),
    ],
)
def test_a_packing_is_read_only_if_its_description_is_understood(description, zeros_are_lowered, tmp_path):
    tensors = load_file(FIXTURES / "gptq_and_awq.safetensors")
    packed = {name: tensor for name, tensor in tensors.items() if name.startswith("gptq8")}
    packed["gptq8.qzeros"] = (packed["gptq8.qzeros"].view(torch.uint8) + (not zeros_are_lowered)).view(torch.int32)
    run = saved(tmp_path, packed, {"quantization_config": description})
    if zeros_are_lowered is None:
        assert "gptq8.weight" not in run.dequantised().names()
    else:
        assert_real(run, "gptq8.weight", tensors["expected/gptq8"], 1e-3)


def test_experts_of_4_bit_floats_in_a_model_of_8(tmp_path):
    codes, exponents = torch.randint(16, (6, 64)), torch.randint(120, 130, (6, 2))
    packed = (codes[:, ::2] | codes[:, 1::2] << 4).byte().view(torch.int8)
    parts = {"experts.0.w1.weight": packed, "experts.0.w1.scale": exponents.byte().view(torch.float8_e8m0fnu)}
    run = saved(tmp_path, parts, {"expert_dtype": "fp4", "quantization_config": {"quant_method": "fp8"}})
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    expected = torch.cat([sizes, -sizes])[codes] * 2.0 ** (exponents - 127).repeat_interleave(32, 1)
    assert_real(run, "experts.0.w1.weight", expected)


def test_a_float_weight_that_the_graph_rounds(tmp_path):
    from onnx import helper, numpy_helper, save

    constants = {"w": WEIGHT.numpy(), "scale": np.float32(0.01), "zero": np.int8(3)}
    nodes = [
        helper.make_node("QuantizeLinear", list(constants), ["codes"]),
        helper.make_node("DequantizeLinear", ["codes", "scale", "zero"], ["rounded"]),
        helper.make_node("MatMul", ["x", "rounded"], ["y"]),
    ]
    ends = [[helper.make_tensor_value_info(name, 1, None)] for name in "xy"]
    stored = [numpy_helper.from_array(np.asarray(values), name) for name, values in constants.items()]
    save(helper.make_model(helper.make_graph(nodes, "graph", *ends, stored)), tmp_path / "model.onnx")
    expected = torch.quantize_per_tensor(WEIGHT, 0.01, 3, torch.qint8).dequantize()
    assert_real(tensorlib.open(tmp_path), "w", expected, 1e-5)


def gguf_file(path, tensors, **raw_types):
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(1)
    writer.add_head_count(4)
    for name, values in tensors.items():
        writer.add_tensor(name, values, raw_dtype=raw_types.get(name))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tensorlib.open(path)


def test_a_hugging_face_model_pairs_with_its_gguf(tmp_path):
    query, up = WEIGHT.numpy(), WEIGHT.numpy()[::-1].copy()
    interleaved = query[[16 * head + half * 8 + row for head in range(4) for row in range(8) for half in range(2)]]
    converted = {
        "blk.0.attn_q.weight": interleaved,
        "blk.0.ffn_up.weight": up / 4,
        "blk.0.ffn_up.scale": np.float32([4]),
    }
    original = {"model.layers.0.self_attn.q_proj.weight": query, "model.layers.0.mlp.up_proj.weight": up}
    result = tensorlib.compare(original, gguf_file(tmp_path / "model.gguf", converted))
    assert (result.verdict, [pair.max_abs for pair in result.pairs]) == ("equal", [0, 0])


def test_a_gguf_type_that_cannot_be_unpacked_is_not_called_damaged(tmp_path):
    import gguf

    kind = gguf.GGMLQuantizationType.Q8_K
    blocks = np.zeros((2, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    run = gguf_file(tmp_path / "model.gguf", {"plain": WEIGHT.numpy(), "packed": blocks}, packed=kind)
    assert "Q8_K, which can't be unpacked" in run.skipped[0].reason
    assert {finding.severity for finding in tensorlib.check(run) if finding.rule == "unreadable"} == {"warning"}
