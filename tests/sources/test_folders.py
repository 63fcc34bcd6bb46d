import json

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import tensorlib
from tensorlib import TensorlibError
from tensorlib.semantics.axes import channel_axis
from tensorlib.sources import opening
from tests.support.files import WRITERS, save_all

LAYOUTS = [
    (["step_10/fc.weight", "step_2/fc.weight"], {"fc.weight": [2, 10]}),
    (["epoch1/grads/conv1", "epoch12/grads/conv1"], {"grads/conv1": [1, 12]}),
    (["layer2/000100", "layer2/000000"], {"layer2": [0, 100]}),
    (["100/w", "20/w"], {"w": [20, 100]}),
    (["fc_2_step50", "fc_2_step1000"], {"fc_2": [50, 1000]}),
    (["iter-3_hidden", "iter-4_hidden"], {"hidden": [3, 4]}),
    (["epoch=0-step=7/w", "epoch=1-step=14/w"], {"w": [7, 14]}),
    (["epoch1/step_0/w", "epoch2/step_0/w"], {"epoch1/w": [0], "epoch2/w": [0]}),
    (["layer10", "layer2"], {"layer2": [], "layer10": []}),
    (["layers/0/weight", "layers/1/weight"], {"layers/0/weight": [], "layers/1/weight": []}),
    (["layer1.0.conv", "layer1.1.conv"], {"layer1.0.conv": [], "layer1.1.conv": []}),
    (["client_0_Sequential_1", "timestep3"], {"client_0_Sequential_1": [], "timestep3": []}),
    (["labels", "step_5/w"], {"labels": [], "w": [5]}),
]


@pytest.mark.parametrize(("files", "expected"), LAYOUTS)
def test_steps_are_found_and_not_imagined(files, expected, tmp_path):
    run = tensorlib.open(save_all(tmp_path, dict.fromkeys(files, np.zeros(2))))
    assert [(name, run.steps(name)) for name in run.names()] == list(expected.items())


def test_reading_by_step(tmp_path):
    run = tensorlib.open(save_all(tmp_path, {"step_1/w": [1], "step_2/w": [2, 2], "step_3/v": [3], "labels": [9]}))

    assert run.read("w").tolist() == [2, 2]
    assert run.read("w", 1).tolist() == [1]
    assert run.read("labels", 2).tolist() == [9]
    assert run.info("w", 1).shape == (1,)
    assert (run.steps(), run.modes(), run.workers()) == ([1, 2, 3], [], [])
    with pytest.raises(TensorlibError, match="Its steps are 1, 2"):
        run.read("w", 3)
    with pytest.raises(TensorlibError, match="no tensor named 'x'"):
        run.read("x")
    with pytest.raises(TensorlibError, match="not a regular expression"):
        run.names("(")


def test_an_endless_pattern_is_stopped():
    with pytest.raises(TensorlibError, match="took over"):
        tensorlib.open({"a" * 60 + "!": [1]}).names("(a|aa)+$")


def test_only_the_steps_asked_for_are_opened(tmp_path):
    run = tensorlib.open(save_all(tmp_path, {f"step_{step}/w": [step] for step in range(50)}))
    assert run.read("w", 7) == 7
    assert sum(frame.loaded for frame in run.frames) == 2


def test_bad_files_are_listed_and_hide_nothing(tmp_path):
    save_all(tmp_path, {"good": [1], "cut": np.zeros(100), "words": ["a"]})
    (tmp_path / "cut.npy").write_bytes((tmp_path / "cut.npy").read_bytes()[:200])
    (tmp_path / "empty.pt").touch()
    (tmp_path / "pointer.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "notes.txt").write_text("not a tensor")
    (tmp_path / "._good.npy").write_bytes(b"\0\5\x16\7")
    (tmp_path / "loop").symlink_to(tmp_path)

    run = tensorlib.open(tmp_path)

    assert run.names() == ["good"]
    causes = {"cut.npy": "cut short", "empty.pt": "empty", "pointer.bin": "git lfs pull", "words.npy": "text"}
    assert {item.path for item in run.skipped} == {str(tmp_path / name) for name in causes}
    assert all(causes[item.path.rpartition("/")[2]] in item.reason and item.path in item.reason for item in run.skipped)


def test_checkpoints_make_one_run(tmp_path):
    for step in 500, 1000:
        folder = tmp_path / f"checkpoint-{step}"
        folder.mkdir()
        save_file({"w": np.full(2, step)}, folder / "model.safetensors")
        torch.save({"lr": 0.1}, folder / "training_args.bin")
    assert tensorlib.open(tmp_path).names() == ["w"]

    torch.save({"state": torch.ones(1)}, tmp_path / "checkpoint-1000/optimizer.pt")
    run = tensorlib.open(tmp_path)
    assert (run.names(), run.steps("model/w"), run.skipped) == (["model/w", "optimizer/state"], [500, 1000], [])


def test_a_model_folder_shows_one_copy(tmp_path):
    save_file({"w": np.ones(2)}, tmp_path / "model.safetensors")
    torch.save({"w": torch.ones(2)}, tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_text("{}")
    run = tensorlib.open(tmp_path)
    assert run.names() == ["w"]
    assert "pytorch_model.bin" in run.notes[0]


@pytest.mark.parametrize("with_index", [True, False])
def test_a_missing_shard_is_named(with_index, tmp_path):
    folder = WRITERS["sharded_safetensors"](tmp_path)
    lost = next(folder.glob("model-00002-*"))
    lost.unlink()
    if not with_index:
        next(folder.glob("*.json")).unlink()
    run = tensorlib.open(folder)
    assert len(run.names()) == 2
    assert [item.path for item in run.skipped] == [str(lost)]


@pytest.mark.parametrize("named", ["../secret.safetensors", "{}/secret.safetensors"])
def test_an_index_cannot_lead_outside(named, tmp_path):
    save_file({"secret": np.ones(1)}, tmp_path / "secret.safetensors")
    (tmp_path / "model").mkdir()
    index = tmp_path / "model/model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"secret": named.format(tmp_path)}}))
    for path in index, index.parent:
        with pytest.raises(TensorlibError, match="outside its folder"):
            tensorlib.open(path)


def test_a_folder_of_runs_offers_them(tmp_path):
    save_all(tmp_path / "runs", {"a/step_1/w": [1], "b/step_1/w": [2]})
    save_all(tmp_path / "one", {"attn/000100": [1], "mlp/000100": [2]})
    assert opening.runs_in(str(tmp_path / "runs")) == [str(tmp_path / "runs" / name) for name in "ab"]
    assert opening.runs_in(str(tmp_path / "one")) == []


def test_a_mapping_opens():
    model = torch.nn.Linear(3, 2).bfloat16()
    run = tensorlib.open({"model": model.state_dict(), "note": "text", "layers": [np.ones(2), np.zeros(3)]})

    assert run.names() == ["model/weight", "model/bias", "layers/0", "layers/1"]
    assert (run.info("model/weight").dtype, run.info("model/bias").role) == ("bfloat16", "bias")
    np.testing.assert_array_equal(run.read("model/weight").astype("f4"), model.weight.detach().float())
    assert [item.path for item in run.skipped] == ["note"]


ROLES = {
    "weight": [
        "weights/fc.weight",
        "fc.weight",
        "dense/kernel:0",
        "input_layernorm.weight",
        "output.dense.weight",
        "W1",
    ],
    "bias": ["fc.bias", "weights/fc.bias", "lstm.bias_ih_l0"],
    "gradient": ["gradients/fc.weight", "fc.weight.grad", "grads/conv1", "gradients/conv2d/kernelGrad"],
    "activation": ["activations/relu1", "relu1_output_0", "hidden"],
    "buffer": ["bn.running_var", "bn/moving_mean:0", "bn.num_batches_tracked"],
    "optimizer state": ["optimizer/state/7/exp_avg_sq"],
    "input": ["input", "images"],
    "target": ["labels"],
    "prediction": ["logits"],
    "loss": ["loss", "val_loss", "loss/train"],
    "unknown": ["layer2", "upgrade"],
}


@pytest.mark.parametrize("role", ROLES)
def test_roles_come_from_words(role):
    run = tensorlib.open(dict.fromkeys(ROLES[role], np.zeros(1)))
    assert {name: run.info(name).role for name in run.names()} == dict.fromkeys(ROLES[role], role)


def test_kernel_layouts_are_guessed():
    shapes = {"conv.weight": (8, 4, 3, 3), "conv/kernel": (3, 3, 4, 8), "dw/depthwise_kernel": (3, 3, 8, 1)}
    shapes |= {"c_fc.weight": (4, 8), "c_fc.bias": (8,), "c_proj.weight": (8, 8), "c_proj.bias": (8,)}
    run = tensorlib.open({name: np.zeros(shape) for name, shape in shapes.items()})
    assert [channel_axis(run.tensor(name)) for name in shapes if "bias" not in name] == [0, 3, 2, 1, 1]
