"""What is particular to each format, against its own library."""

import io
import json
import pickle
import struct
import tracemalloc
import zipfile

import gguf
import h5py
import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from numpy.testing import assert_array_equal
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import tensorlib
from tensorlib import TensorlibError
from tensorlib.reduce import reductions
from tensorlib.semantics.axes import channel_axis
from tests.support.files import ARRAYS, FIXTURES

TENSORFLOW = FIXTURES / "tensorflow"
BASE = torch.arange(24.0).reshape(4, 6) - 7


class Prints:
    def __reduce__(self):
        return print, ("executed",)


def test_npy_oddities(tmp_path):
    with (tmp_path / "appended.npy").open("wb") as file:
        np.save(file, [1, 2])
        np.save(file, [3.5])
    np.save(tmp_path / "records.npy", np.array([(1, [2.5, 3]), (4, [5, 6])], [("step", ">i4"), ("grad", "f4", 2)]))
    np.save(tmp_path / "half.npy", np.array([1.5, -2], ml_dtypes.bfloat16))
    np.save(tmp_path / "scalar.npy", np.float32(3))
    np.save(tmp_path / "empty.npy", np.zeros((0, 3)))

    run = tensorlib.open(tmp_path)

    assert {name: run.read(name).tolist() for name in run.names()} == {
        "appended/0": [1, 2],
        "appended/1": [3.5],
        "empty": [],
        "half": [1.5, -2],
        "records/step": [1, 4],
        "records/grad": [[2.5, 3], [5, 6]],
        "scalar": 3,
    }
    assert "bfloat16" in run.tensor("half").entry.note


def test_no_pickle_is_executed(tmp_path, capsys):
    np.save(tmp_path / "a.npy", {"w": np.ones(2), "trap": Prints()})
    torch.save({"w": torch.ones(2), "trap": Prints()}, tmp_path / "b.pt")
    assert tensorlib.open(tmp_path).names() == ["a/w", "b/w"]
    assert capsys.readouterr().out == ""


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("zipped", [True, False])
def test_every_kind_of_torch_tensor(zipped, tmp_path):
    tensors = {
        "base": BASE,
        "transposed": BASE.T,
        "sliced": BASE[1::2, 2:5],
        "expanded": BASE[1, :1].expand(3, 5),
        "channels_last": BASE.reshape(1, 4, 2, 3).contiguous(memory_format=torch.channels_last),
        "parameter": nn.Parameter(BASE.bfloat16()),
        "quantised": torch.quantize_per_tensor(BASE, 0.3, 2, torch.qint8),
        "by_channel": torch.quantize_per_channel(BASE, torch.rand(6) + 0.1, torch.arange(6), 1, torch.quint8),
        "coo": BASE.relu().to_sparse(),
        "csr": BASE.relu().to_sparse_csr(),
        "csc": BASE.relu().to_sparse_csc(),
        "negated": torch._neg_view(BASE),
        "scalar": torch.tensor(3),
        "empty": torch.zeros(0, 2),
        "float8": BASE.to(torch.float8_e4m3fn),
    }
    torch.save({"nested": [tensors]}, tmp_path / "model.pt", _use_new_zipfile_serialization=zipped)

    run = tensorlib.open(tmp_path / "model.pt")

    assert run.names() == [f"nested/0/{name}" for name in tensors]
    for name, tensor in tensors.items():
        dense = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense().resolve_neg()
        np.testing.assert_allclose(run.read(f"nested/0/{name}").astype("f8"), dense.double(), 1e-6, err_msg=name)
        assert run.info(f"nested/0/{name}").dtype == str(dense.dtype).removeprefix("torch.")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("save", [torch.save, lambda model, path: torch.jit.script(model).save(path)])
def test_whole_modules(save, tmp_path):
    model = nn.Sequential(nn.ConvTranspose2d(2, 2, 3), nn.Sequential(nn.BatchNorm2d(2)))
    save(model, tmp_path / "model.pt")
    run = tensorlib.open(tmp_path / "model.pt")

    assert run.names() == list(model.state_dict())
    assert_array_equal(run.read("0.weight"), model[0].weight.detach())
    assert channel_axis(run.tensor("0.weight")) == 1


def test_safetensors_types_and_faults(tmp_path):
    types = (torch.bfloat16, torch.float8_e5m2, torch.float8_e4m3fn, torch.int8, torch.bool, torch.float16)
    content = safetensors.torch.save({str(dtype): BASE.to(dtype) for dtype in types})
    (tmp_path / "model.npy").write_bytes(content.replace(b'"F16"', b'"Q16"'))  # Told by content, not by name.

    run = tensorlib.open(tmp_path / "model.npy")

    for dtype in types[:-1]:
        assert_array_equal(run.read(str(dtype)).astype("f4"), BASE.to(dtype).float())
    assert ["unknown type Q16" in item.reason for item in run.skipped] == [True]


def test_a_real_model_equals_the_library(resnet18):
    run, expected = tensorlib.open(resnet18), safetensors.numpy.load_file(resnet18)
    assert sorted(run.names()) == sorted(expected)
    for name, array in expected.items():
        assert_array_equal(run.read(name), array, strict=True)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q5_1", "BF16"])
def test_gguf_is_dequantised(kind, tmp_path):
    kind = gguf.GGMLQuantizationType[kind]
    blocks = gguf.quants.quantize(np.random.default_rng(0).normal(size=(3, 64)).astype("f4"), kind)
    file = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    file.add_tensor("w", blocks, raw_dtype=kind)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    assert_array_equal(tensorlib.open(tmp_path).read("w").astype("f4"), gguf.quants.dequantize(blocks, kind))


def test_onnx_external_data_and_layouts(tmp_path):
    weight = np.arange(6, dtype="f4").reshape(2, 3)
    tensors = [onnx.numpy_helper.from_array(weight, "w"), onnx.helper.make_tensor("half", 10, [2], [1.5, -2])]
    graph = onnx.helper.make_graph([onnx.helper.make_node("MatMul", ["x", "w"], ["y"])], "graph", [], [], tensors)
    how = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    onnx.save(onnx.helper.make_model(graph), tmp_path / "model.onnx", **how)

    run = tensorlib.open(tmp_path / "model.onnx")
    assert_array_equal(run.read("w"), weight)
    assert (run.read("half").tolist(), run.info("w").role, channel_axis(run.tensor("w"))) == ([1.5, -2], "weight", 1)

    (tmp_path / "weights").unlink()
    run = tensorlib.open(tmp_path / "model.onnx")
    assert run.names() == ["half"]
    assert "weights is missing" in run.skipped[0].reason


@pytest.mark.parametrize("source", ["model.keras", "model.weights.h5", "legacy.h5", "trained"])
def test_keras_weights_are_named_and_told_from_slots(source):
    run, expected = tensorlib.open(TENSORFLOW / source), np.load(TENSORFLOW / "expected.npz")
    for name, role, axis in (
        ("conv/kernel", "weight", 3),
        ("dw/kernel", "weight", 2),
        ("bn/moving_variance", "buffer", 0),
    ):
        (found,) = run.names(name)
        assert_array_equal(run.read(found), expected[f"net/{name}"])
        assert (run.info(found).role, channel_axis(run.tensor(found))) == (role, axis)
    assert sum(run.info(name).role == "optimizer state" for name in run.names()) >= 12


def test_tensorflow_bundles():
    key = "weight/.ATTRIBUTES/VARIABLE_VALUE"
    saved = tensorlib.open(TENSORFLOW / "saved_model")
    assert_array_equal(saved.read(key), ARRAYS["weight"])
    assert saved.tensor(key).label == "weight"
    assert tensorlib.open(TENSORFLOW / "trained").steps() == [1, 2]
    assert_array_equal(tensorlib.open(TENSORFLOW / "sliced/model").read("table"), np.arange(400).reshape(200, 2))


def test_hdf5_links_are_not_followed(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["w"], file["outside"], file["loop"] = [1], h5py.ExternalLink("../b.h5", "/w"), file
    run = tensorlib.open(tmp_path / "a.h5")
    assert run.names() == ["w"]
    assert "another file" in run.skipped[0].reason


def test_tensorboard_logs_of_tensorflow():
    run = tensorlib.open(TENSORFLOW / "logs")
    assert (run.names(), run.steps(), run.read("loss", 1)) == (["loss", "weights", "picture"], [0, 1, 2], 0.5)
    assert_array_equal(run.read("picture", 2), np.arange(48).reshape(2, 2, 4, 3) + 2)
    summary = reductions.summary(run.tensor("weights", 1))
    assert (summary.count, summary.min, summary.max, summary.counts.sum()) == (24, -4, 7.5, 24)


def test_tensorboard_logs_of_torch(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("loss", 0.25, 5)
        writer.add_histogram("weights", BASE, 5)
        writer.add_image("picture", torch.ones(3, 2, 4), 5)
        writer.add_embedding(BASE, list("abcd"), tag="words", global_step=7)

    run = tensorlib.open(tmp_path)

    assert (run.read("loss"), run.read("picture").shape, run.steps("words")) == (0.25, (2, 4, 3), [7])
    assert_array_equal(run.read("words"), BASE)
    summary = reductions.summary(run.tensor("weights"))
    assert (summary.mean, summary.std) == pytest.approx((BASE.numpy().mean(), BASE.numpy().std()))
    with pytest.raises(TensorlibError, match="only a summary"):
        run.read("weights")


def npy_with(header):
    return b"\x93NUMPY\2\0" + struct.pack("<I", len(header)) + header


def zip_claiming(size):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.npy", b"0")
        archive.filelist[0].file_size = size
    return content.getvalue()


def doubling_lists():
    value = [np.ones(1)]
    for _ in range(60):
        value = [value, value]
    return pickle.dumps(value)


def expanded_tensor():
    content = io.BytesIO()
    torch.save(torch.ones(1).expand(2**20, 2**20), content)
    return content.getvalue()


PAST_LIMITS = {
    "huge.npy": lambda: npy_with(b"{'descr': '<f8', 'fortran_order': False, 'shape': (99999999, 9999)}"),
    "header.npy": lambda: b"\x93NUMPY\2\0\xff\xff\xff\x7f",
    "header.safetensors": lambda: struct.pack("<Q", 2**38) + b"{" * 99,
    "nested.safetensors": lambda: struct.pack("<Q", 60_005) + b'{"a":' + b"[" * 60_000,
    "count.gguf": lambda: b"GGUF" + struct.pack("<IQQ", 3, 2**50, 0),
    "bomb.npz": lambda: zip_claiming(2**31),
    "deep.pkl": lambda: b"\x80\x02N" + b"\x85" * 50_000 + b".",
    "doubling.pkl": doubling_lists,
    "string.pkl": lambda: b"\x80\x04\x96" + struct.pack("<Q", 2**40) + b"." * 9,
    "expanded.pt": expanded_tensor,
    "offsets.safetensors": lambda: (
        struct.pack("<Q", len(header := json.dumps({"w": {"dtype": "F32", "shape": [9], "data_offsets": [0, 4]}})))
        + header.encode()
        + bytes(36)
    ),
}


@pytest.mark.parametrize("name", PAST_LIMITS)
def test_files_past_a_limit_are_refused_before_allocating(name, tmp_path):
    (tmp_path / name).write_bytes(PAST_LIMITS[name]())
    tracemalloc.start()
    try:
        with pytest.raises(TensorlibError, match=name):
            tensorlib.open(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()
