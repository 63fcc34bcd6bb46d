"""Writes the same arrays in every format, each with its own library."""

import pickle
import shutil
import time
from pathlib import Path

import numpy as np

FIXTURES = Path(__file__).parents[1] / "fixtures"
ARRAYS = {
    "weight": np.arange(24, dtype=np.float32).reshape(2, 3, 4) / 4 - 2,
    "odd": np.array([[0.5, np.nan], [np.inf, -np.inf]], np.float32),
    "ids": np.array([-3, 0, 2**40]),
}
WRITERS = {}


def save_all(folder, arrays):
    """Each array as <folder>/<name>.npy."""
    for name, array in arrays.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(folder / f"{name}.npy", array)
    time.sleep(0.03)  # Results from a file that is younger than a clock tick aren't stored.
    return folder


def writer(file):
    def register(write):
        def written(folder):
            write(folder / file)
            return folder / file

        WRITERS[write.__name__] = written

    return register


def as_torch():
    import torch

    return {name: torch.from_numpy(array) for name, array in ARRAYS.items()}


@writer("dump")
def npy_folder(path):
    save_all(path, {name: np.asfortranarray(array) for name, array in ARRAYS.items()})


@writer("dump.zip")
def zipped_folder(path):
    shutil.make_archive(str(path.with_suffix("")), "zip", save_all(path.parent / "loose", ARRAYS))


@writer("arrays.npz")
def npz(path):
    np.savez(path, **ARRAYS)


@writer("arrays.npz")
def compressed_npz(path):
    np.savez_compressed(path, **{name: array.astype(array.dtype.newbyteorder(">")) for name, array in ARRAYS.items()})


@writer("dict.npy")
def pickled_dict(path):
    np.save(path, ARRAYS)


@writer("arrays.pkl")
def plain_pickle(path):
    path.write_bytes(pickle.dumps(ARRAYS, 5))


@writer("model.pt")
def pytorch(path):
    import torch

    torch.save(as_torch(), path)


@writer("model.pth")
def legacy_pytorch(path):
    import torch

    torch.save(as_torch(), path, _use_new_zipfile_serialization=False)


@writer("model.safetensors")
def safetensors(path):
    from safetensors.numpy import save_file

    save_file(ARRAYS, path)


@writer("sharded")
def sharded_safetensors(path):
    from huggingface_hub import save_torch_state_dict

    path.mkdir()
    save_torch_state_dict(as_torch(), path, max_shard_size=30)


@writer("arrays.h5")
def hdf5(path):
    import h5py

    with h5py.File(path, "w") as file:
        for name, array in ARRAYS.items():
            file.create_dataset(name, data=array, compression="gzip" if name == "weight" else None)


@writer("model.onnx")
def onnx(path):
    from onnx import helper, numpy_helper, save

    tensors = [numpy_helper.from_array(ARRAYS[name], name) for name in ("weight", "odd")]
    tensors.append(helper.make_tensor("ids", 7, [3], ARRAYS["ids"].tolist()))
    save(helper.make_model(helper.make_graph([], "graph", [], [], tensors)), path)


@writer("model.gguf")
def gguf(path):
    from gguf import GGUFWriter

    file = GGUFWriter(path, "llama")
    file.add_token_list(["a", "b"])
    for name, array in ARRAYS.items():
        file.add_tensor(name, array)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


@writer("bundle")
def tensorflow(path):
    shutil.copytree(FIXTURES / "tensorflow/contract", path)


@writer("events.out.tfevents.0.test")
def events(path):
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter
    from tensorboard.util.tensor_util import make_tensor_proto

    event = Event(wall_time=1, step=3)
    for name, array in ARRAYS.items():
        event.summary.value.add(tag=name, tensor=make_tensor_proto(array))
    with path.open("wb") as file:
        RecordWriter(file).write(event.SerializeToString())


@writer("recording")
def recording(path):
    import torch

    import tensorlib

    with tensorlib.Recorder(path, torch.nn.Identity()) as recorder:
        recorder.step(ARRAYS)
