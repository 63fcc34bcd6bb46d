"""Ranges, fixed point, logits and ONNX models that are run, each against a plain computation or onnxruntime."""

import time
from collections import OrderedDict

import msgspec
import numpy as np
import pytest
import torch
from onnxruntime.quantization import QuantFormat, quantize_dynamic
from torch import nn

import tensorlib
from tensorlib.core.summary import QUANTILES
from tensorlib.reduce import passes, reductions
from tensorlib.reduce.distribution import Distribution
from tensorlib.semantics.graphs import traced_graph
from tensorlib.ui import server
from tests.support.files import save_all
from tests.support.onnx_models import export, onnxruntimes_errors, quantise, spoil
from tests.support.pages import opened, showing, text_of

SHAPES = {
    "normal": lambda random, count: random.normal(0.3, 1, count),
    "rectified": lambda random, count: np.maximum(random.laplace(0, 1, count), 0),
    "clamped": lambda random, count: random.normal(2, 4, count).clip(0, 6),
    "heavy": lambda random, count: random.standard_t(2.5, count),
    "one_outlier": lambda random, count: np.append(random.normal(0, 1, count - 1), 300),
    "skewed": lambda random, count: -random.lognormal(0, 1, count),
}


def sqnr(values, low, high, bits, symmetric):
    """PyTorch's own fake quantisation."""
    top = 2 ** (bits - 1) - 1 if symmetric else 2**bits - 1
    scale = max(-low, high) / top if symmetric else (high - low) / top
    limits = (0, -top, top) if symmetric else (round(-low / scale), 0, top)
    real = torch.from_numpy(values)
    return float(
        20 * torch.log10(real.norm() / (real - torch.fake_quantize_per_tensor_affine(real, scale, *limits)).norm())
    )


def searched(values, bits, symmetric):
    low, high, shares = min(values.min(), 0), max(values.max(), 0), np.geomspace(0.01, 1, 24)
    pairs = [(share, share) for share in np.geomspace(0.01, 1, 100)]
    pairs += [] if symmetric or not low * high else [(left, right) for left in shares for right in shares]
    return max(sqnr(values, low * left, high * right, bits, symmetric) for left, right in pairs)


@pytest.mark.parametrize(
    ("bits", "symmetric", "count"), [(8, False, 9000), (4, False, 9000), (8, True, 9000), (6, True, 200)]
)
def test_a_range_over_all_batches_is_as_good_as_a_search_over_the_values(bits, symmetric, count, cli, tmp_path):
    random = np.random.default_rng(bits)
    values = {name: make(random, 3 * count).astype("f4") for name, make in SHAPES.items()}
    save_all(tmp_path, {f"step_{step}/{name}": all_of[step::3] for name, all_of in values.items() for step in range(3)})
    rows = cli("ranges", tmp_path, "--bits", bits, *["--symmetric"] * symmetric, "--json").json["tensors"]

    assert {row["name"] for row in rows} == set(SHAPES)
    for row in rows:
        real = values[row["name"]]
        reached = sqnr(real, row["low"], row["high"], bits, symmetric)
        plain = sqnr(real, min(real.min(), 0), max(real.max(), 0), bits, symmetric)
        assert reached > searched(real, bits, symmetric) - 0.3, row
        assert (row["sqnr_db"], row["sqnr_db_min_max"]) == pytest.approx((reached, plain), abs=0.3), row
        margin = (row["high"] - row["low"]) / (2**bits - 1) / 2
        assert row["clipped"] == pytest.approx(
            np.mean((real < row["low"] - margin) | (real > row["high"] + margin)), abs=2e-3
        )


def test_a_percentile_of_a_sparse_tensor_clips_all_of_its_signal(cli, tmp_path):
    save_all(tmp_path, {"sparse": np.append(np.zeros(99_999, "f4"), np.float32(5000))})
    (row,) = cli("ranges", tmp_path, "--json").json["tensors"]
    assert (row["high"], row["sqnr_db_99_9"]) == pytest.approx((5000, 0), abs=0.3)


def test_the_percentiles_of_a_saturated_dump_are_its_limit(cli, tmp_path):
    save_all(tmp_path, {"x": np.random.default_rng(0).normal(0, 20_000, 9000).clip(0, 32767).astype("i2")})
    (row,) = cli("ranges", tmp_path, "--json").json["tensors"]
    assert (row["high_99_9"], row["high_99_99"]) == pytest.approx((32767, 32767), abs=1e-6)


@pytest.mark.parametrize("width", [300, 5000])
def test_each_channel_gets_its_own_range_and_an_outlying_one_is_named(width, cli, tmp_path):
    weight = np.random.default_rng(0).laplace(0, 1, (70, width)).astype("f4")
    weight[66] *= 30
    save_all(tmp_path, {"fc.weight": weight})
    rows = cli("ranges", tmp_path, "--bits", 4, "--symmetric", "--per-channel", 0, "--json").json["tensors"]

    for channel in 0, 66:
        assert (
            sqnr(weight[channel], rows[channel]["low"], rows[channel]["high"], 4, True)
            > searched(weight[channel], 4, True) - 0.3
        )
    assert cli("ranges", tmp_path, "--json").json["tensors"][0]["cause"] == "outlying channels: 66"


@pytest.mark.parametrize(("bits", "symmetric"), [(4, False), (8, False), (8, True)])
def test_each_channel_is_pooled_over_all_batches_from_its_stored_histograms(
    bits, symmetric, cli, tmp_path, monkeypatch
):
    random = np.random.default_rng(0)
    values = np.stack([make(random, 12_000) for make in SHAPES.values()]).astype("f4")
    values[:, :4000] *= 0.3
    save_all(tmp_path, {f"step_{step}/x": batch for step, batch in enumerate(np.split(values, 3, 1))})
    monkeypatch.setattr(time, "time", lambda: 4e9)  # Nothing is stored of a file that was only just written.
    command = "ranges", tmp_path, "--bits", bits, *["--symmetric"] * symmetric, "--per-channel", 0, "--json"
    rows = cli(*command).json["tensors"]

    for real, row in zip(values, rows, strict=True):
        assert sqnr(real, row["low"], row["high"], bits, symmetric) > searched(real, bits, symmetric) - 0.3, row
        # An end is right to a bin and a level, and may lie on either of two neighbouring values.
        slack = np.ptp(real) / 256 + (row["high_99_9"] - row["low_99_9"]) / 2**bits
        least, most = np.quantile(np.abs(real) if symmetric else real, [0.9988, 0.9992]).clip(0)
        assert least - slack <= row["high_99_9"] <= most + slack, row
        least, most = (-most, -least) if symmetric else np.quantile(real, [0.0008, 0.0012]).clip(max=0)
        assert least - slack <= row["low_99_9"] <= most + slack, row
    monkeypatch.setattr(passes, "over", None)
    assert cli(*command).json["tensors"] == rows


@pytest.mark.parametrize("dtype", ["int8", "int16", "float16"])
@pytest.mark.parametrize("count", [1000, 200_000])
def test_quantiles_of_narrow_types_are_exact(dtype, count):
    values = np.random.default_rng(0).normal(40, 60, count).clip(-128, 127).astype(dtype) * (
        200 if dtype == "int16" else 1
    )
    summary, shares = reductions.summary(tensorlib.open({"x": values}).tensor("x")), np.array(QUANTILES) / 100
    assert (
        Distribution(summary).quantiles(shares.tolist()).tolist()
        == np.quantile(values, shares, method="inverted_cdf").tolist()
    )


def layers(seed=0):
    random = np.random.default_rng(seed)
    return {f"layer_{index}": np.maximum(random.normal(0.5, 1, (16, 14, 14)), 0).astype("f4") for index in range(5)}


@pytest.mark.parametrize("overflow", ["saturated", "wrapped"])
def test_the_layer_that_overflows_is_named_alone_and_beside_its_float_twin(overflow, cli, tmp_path):
    real = layers()
    real["layer_3"] *= 5
    wide = {name: np.rint(values * 4096).astype("i4") for name, values in real.items()}
    save_all(tmp_path / "float", real)
    save_all(
        tmp_path / "fixed",
        {n: (v.clip(max=32767) if overflow == "saturated" else v).astype("i2") for n, v in wide.items()},
    )
    share, rows = np.mean(wide["layer_3"] >= 32767), cli("ranges", tmp_path / "fixed", "--json").json["tensors"]
    (finding,) = [finding for finding in tensorlib.check(tmp_path / "fixed") if finding.severity != "note"]
    result = tensorlib.compare(tmp_path / "float", tmp_path / "fixed")

    assert (finding.rule, finding.name, finding.evidence[overflow]) == (
        "clipped-values",
        "layer_3",
        pytest.approx(share, abs=1e-9 if overflow == "saturated" else 0.01),  # Some wrap back among the rest.
    )
    assert [row["bits_used"] for row in rows] == [int(min(v.max(), 32767)).bit_length() + 1 for v in wide.values()]
    assert (result.suspect, {(pair.scale, pair.zero_point) for pair in result.pairs}) == ("layer_3", {(1 / 4096, 0)})
    assert "a scale of 1/4096" in " ".join(result.summary)
    assert result.summary[1].endswith("saturate." if overflow == "saturated" else "have wrapped round.")


def test_what_only_looks_saturated_is_not_judged():
    random = np.random.default_rng(0)
    weight = random.normal(0, 1, (64, 9))
    tensors = {
        "picture": random.normal(200, 60, (64, 64, 3)).clip(0, 255).astype("u1"),
        "mask": (random.random((64, 64)) > 0.5).astype("u1") * 255,
        "labels": np.where(random.random(4000) > 0.9, 255, random.integers(40, size=4000)).astype("u1"),
        "rectified": (np.maximum(random.normal(0, 50, 9000), 0) - 128).clip(max=127).astype("i1"),
        "tanh": (np.tanh(random.normal(0, 4, 9000)) * 127).round().astype("i1"),
        "uniform": random.integers(-128, 128, 9000).astype("i1"),
        "depthwise.weight": np.rint(weight / np.abs(weight).max(1, keepdims=True) * 127).astype("i1"),
    }
    assert [finding.message for finding in tensorlib.check(tensors) if finding.rule == "clipped-values"] == []


@pytest.mark.parametrize("seed", range(4))
def test_any_scale_and_zero_point_are_found_and_ordinary_rounding_has_no_suspect(seed):
    random, real = np.random.default_rng(seed), layers(seed)
    mappings = {name: (float(random.uniform(0.02, 0.03)), int(random.integers(-128, -100))) for name in real}
    codes = {
        name: (np.rint(real[name] / scale) + zero).clip(max=127).astype("i1")
        for name, (scale, zero) in mappings.items()
    }
    result = tensorlib.compare(codes, real)
    as_floats = {
        name: (codes[name].astype("f4") - zero) * np.float32(scale) for name, (scale, zero) in mappings.items()
    }

    for pair in result.pairs:
        assert (pair.scale, pair.zero_point) == pytest.approx(mappings[pair.name], rel=2e-3)
    assert (result.suspect, tensorlib.compare(real, as_floats).suspect) == (None, None)


def test_logits_are_compared_as_distributions():
    a = torch.randn(2, 9, 50, generator=torch.Generator().manual_seed(0)) * 3
    b = a + torch.randn(a.shape, generator=torch.Generator().manual_seed(1))
    a[..., 0] = b[..., 0] = -torch.inf
    hidden, logits = sorted(
        tensorlib.compare({"logits": a, "hidden": a}, {"logits": b, "hidden": b}).pairs, key=lambda pair: pair.name
    )
    expected = torch.distributions.kl_divergence(
        *(torch.distributions.Categorical(logits=side) for side in (a, b))
    ).mean()

    assert logits.kl_divergence == pytest.approx(float(expected), rel=1e-5)
    assert (logits.top1_agreement, hidden.kl_divergence) == (
        pytest.approx(float((a.argmax(2) == b.argmax(2)).float().mean())),
        None,
    )


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.relu = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()
        nn.init.uniform_(self.norm.running_var, 0.2, 0.6)

    def forward(self, x):
        return x + self.relu(self.norm(self.conv(x)))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    head = nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8 * 16, 10)
    model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), Block(), Block(), Block(), *head)
    inputs, folder = {"x": torch.randn(8, 3, 8, 8).numpy()}, tmp_path_factory.mktemp("onnx")
    np.save(folder / "x.npy", inputs["x"])
    return model, inputs, export(model, inputs, folder / "float.onnx")


FAULTY = "/2/relu/Relu_output_0"


@pytest.mark.parametrize("form", [QuantFormat.QDQ, QuantFormat.QOperator], ids=str)
def test_the_suspect_is_the_layer_that_makes_the_error(form, exported, cli, tmp_path):
    _, inputs, original = exported
    good = quantise(original, tmp_path / "good.onnx", inputs, quant_format=form)
    scale_name = f"{FAULTY}_scale" if form is QuantFormat.QDQ else "/2/conv/Conv_output_0_scale"
    bad = spoil(good, tmp_path / "bad.onnx", scale_name, lambda scale: scale / 20)
    ordinary, faulty = (
        cli("compare", original, path, "--input", original.with_name("x.npy"), "--json").json for path in (good, bad)
    )
    pairs = {pair["name"]: pair for pair in faulty["pairs"]}

    assert (ordinary["suspect"], faulty["suspect"], pairs[FAULTY]["cause"][:8]) == (None, FAULTY, "clipping")
    assert pairs["logits"]["error"] > 5 * pairs["logits"]["local_error"]
    restored = next(pair["local_error"] for pair in ordinary["pairs"] if pair["name"] == FAULTY)
    assert pairs[FAULTY]["gain_db"] == pytest.approx(20 * np.log10(pairs[FAULTY]["local_error"] / restored), abs=8)
    captures = [tensorlib.capture(path, inputs, path=tmp_path / f"run_{path.stem}") for path in (original, good, bad)]
    if form is QuantFormat.QDQ:
        expected = onnxruntimes_errors(original, bad, inputs, tmp_path)
        assert {name: pairs[name]["sqnr_db"] for name in expected} == pytest.approx(expected, abs=1e-3)
    assert [tensorlib.compare(captures[0], capture).suspect for capture in captures[1:]] == [None, FAULTY]


def test_a_wrong_scale_is_the_suspect_among_layers_that_suffer_by_nature(tmp_path):
    torch.manual_seed(0)
    model, inputs = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4))), {"x": torch.randn(2048, 256).numpy()}
    inputs["x"][0] *= 30
    original = export(model, inputs, tmp_path / "float.onnx")
    good = quantise(original, tmp_path / "good.onnx", inputs)
    bad = spoil(good, tmp_path / "bad.onnx", "/2/Gemm_output_0_scale", lambda scale: scale * 3.5)
    assert [tensorlib.compare(original, path, inputs=inputs).suspect for path in (good, bad)] == [
        None,
        "/2/Gemm_output_0",
    ]


def test_a_dynamically_quantised_model_and_an_equal_one(exported, tmp_path):
    _, inputs, original = exported
    quantize_dynamic(original, tmp_path / "dynamic.onnx")
    result = tensorlib.compare(original, tmp_path / "dynamic.onnx", inputs=inputs)

    assert (result.suspect, 0 < result.pairs[-1].local_error < 0.05) == (None, True)
    assert tensorlib.compare(original, original, inputs=inputs["x"]).identical
    with pytest.raises(tensorlib.TensorlibError, match="can't be run on this input"):
        tensorlib.capture(original, np.ones((2, 2), "f4"))


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_pytorch_capture_pairs_with_its_export(is_stored, exported, tmp_path):
    model, inputs, original = exported
    of_onnx = tensorlib.capture(original, inputs, path=tmp_path if is_stored else None)
    result = tensorlib.compare(tensorlib.capture(model, torch.from_numpy(inputs["x"])), of_onnx)
    pairs = {pair.name: pair for pair in result.pairs}

    assert pairs.keys() >= {"input", "activations/0", "activations/2.norm", "activations/3.relu", "output", "6.weight"}
    assert (result.suspect, max(pair.error for pair in result.pairs) < 1e-5) == (None, True)
    assert len({msgspec.json.encode(traced_graph(run).graph) for run in (of_onnx, tensorlib.open(original))}) == 1


def test_a_last_module_that_is_named_like_the_output_pairs_too(tmp_path):
    model, x = nn.Sequential(OrderedDict(hidden=nn.Linear(4, 4), logits=nn.Linear(4, 3))), torch.randn(5, 4)
    of_onnx = tensorlib.capture(export(model, {"x": x.numpy()}, tmp_path / "model.onnx"), x)
    result = tensorlib.compare(tensorlib.capture(model, x), of_onnx)
    assert (result.verdict, result.only_in_a, result.only_in_b) == ("equal", [], [])


@pytest.mark.slow
@pytest.mark.usefixtures("started_plainly")
@pytest.mark.parametrize("is_hosted", [False, True])
def test_the_page_runs_two_models_unless_it_is_hosted(is_hosted, exported, tmp_path, monkeypatch):
    _, inputs, original = exported
    good = quantise(original, original.with_name("good.onnx"), inputs)
    bad = spoil(good, original.with_name("bad.onnx"), f"{FAULTY}_scale", lambda scale: scale / 20)
    if is_hosted:
        monkeypatch.setenv("TENSORLOUPE_NO_TOKEN", "1")
        monkeypatch.setenv("TENSORLOUPE_ROOTS", str(original.parent))
        server.policy.cache_clear()
    app = opened("quantisation", run=original, view="Float and quantised", b=bad, input=original.with_name("x.npy"))
    server.policy.cache_clear()

    assert ("runs no model" in text_of(app), "by_local_error" in app.figures) == (is_hosted, not is_hosted)
    assert is_hosted or app.figures["by_local_error"].cells[0]["name"] == FAULTY


@pytest.mark.slow
@pytest.mark.usefixtures("started_plainly")
def test_the_page_gives_the_scales_the_logits_and_each_channel_s_overflow_of_a_dump(tmp_path):
    real = {
        "relu_output": layers()["layer_0"][None],
        "logits": np.random.default_rng(0).normal(size=(50, 9)).astype("f4"),
    }
    real["relu_output"][0, 5] *= 9
    codes = {name: np.rint(values * 4096).clip(max=32767).astype("i2") for name, values in real.items()}
    codes["logits"] &= -2048
    save_all(tmp_path / "float", real)
    save_all(tmp_path / "fixed", codes)
    app = opened("quantisation", run=tmp_path / "float", view="Float and quantised", b=tmp_path / "fixed")
    rows = {row["name"]: row for row in app.figures["by_accumulated_error"].cells}
    showing(app, run=tmp_path / "fixed", view="Ranges", tensor="relu_output", by_channel=1)

    assert rows["relu_output"]["scale"] == 1 / 4096
    assert rows["logits"]["top1_agreement"] == np.mean(real["logits"].argmax(1) == codes["logits"].argmax(1))
    assert [row["saturated"] for row in app.figures["channel_ranges"].cells] == pytest.approx(
        np.mean(codes["relu_output"][0] == 32767, (1, 2))
    )


def test_identical_files_are_told_from_close_ones_and_a_tied_head_from_a_missing_one():
    embedding = np.random.default_rng(0).normal(size=(20, 8)).astype("f4")
    tied, once = {"embed_tokens.weight": embedding, "lm_head.weight": embedding}, {"embed_tokens.weight": embedding}
    nudged = tensorlib.compare(once, {"embed_tokens.weight": np.nextafter(embedding, np.float32(9))})

    assert (nudged.verdict, nudged.identical) == ("equal", False)
    assert [tensorlib.compare(*sides).identical for sides in ((tied, once), (once, tied))] == [True, True]
    assert tensorlib.compare(tied | {"lm_head.weight": embedding[::-1]}, once).only_in_a == ["lm_head.weight"]


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_both_tails_wrap_and_a_tanh_does_not(dtype, tmp_path):
    normal, top = np.random.default_rng(0).normal(size=(16, 32, 32)), np.iinfo(dtype).max
    wide = np.rint(normal * top / 1.65).astype("i4")
    bounded = {f"bounded_{spread}": np.rint(np.tanh(spread * normal) * top).astype(dtype) for spread in (0.5, 0.7, 1)}
    (finding,) = [
        finding
        for finding in tensorlib.check({"conv": wide.astype(dtype)} | bounded)
        if finding.rule == "clipped-values"
    ]
    assert (finding.name, finding.others) == ("conv", [])
    assert finding.evidence["wrapped"] == pytest.approx(np.mean(wide != wide.astype(dtype)), rel=0.2)


def test_a_wrong_gain_is_no_scale_among_powers_of_two_and_channels_may_be_last():
    real = {name: values[:14] for name, values in layers().items()}
    codes = {name: np.rint(values * 1024).astype("i2").transpose(1, 2, 0) for name, values in real.items()}
    narrow = {name: (values >> 6).astype("i1") for name, values in codes.items()}
    assert [tensorlib.compare(*sides).suspect for sides in ((real, codes), (narrow, codes))] == [None, None]
    codes["layer_3"] = (codes["layer_3"] * 0.7).astype("i2")
    assert tensorlib.compare(real, codes).suspect == "layer_3"


def test_a_mask_that_swallows_the_scores_is_the_suspect(tmp_path):
    class Attention(nn.Linear):
        def forward(self, x):
            scores = super().forward(x) @ x.transpose(1, 2)
            return (scores + torch.full((8, 8), -1e4).triu(1)).softmax(2) @ x

    torch.manual_seed(0)
    inputs = {"x": torch.randn(4, 8, 16).numpy()}
    original = export(Attention(16, 16), inputs, tmp_path / "float.onnx")
    result = tensorlib.compare(original, quantise(original, tmp_path / "int.onnx", inputs), inputs=inputs)
    assert ("Add" in result.suspect, "a mask's fill value" in result.summary[1]) == (True, True)
