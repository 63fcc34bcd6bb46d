"""Checkpoints that lie in several parts, and what trainings leave beside them."""

import json
import os
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from safetensors.torch import save_file
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import tensorlib
from tensorlib.sources import opening
from tests.support.files import save_all

pytestmark = pytest.mark.filterwarnings("ignore")
RANK = """
import sys, torch, torch.distributed as dist
from torch.distributed import checkpoint
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

rank, folder = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", init_method=f"file://{folder}/.store", rank=rank, world_size=2)
mesh, whole = init_device_mesh("cpu", (2,)), torch.arange(105.0).reshape(5, 7, 3)
places = {"rows": Shard(0), "columns": Shard(1), "copied": Replicate()}
state = {name: distribute_tensor(whole, mesh, [place]) for name, place in places.items()}
state["one_row"] = distribute_tensor(whole[:1].bfloat16(), mesh, [Shard(0)])
for step in 10, 20:
    everything = {"model": state, "step": torch.tensor(step), "name": "a"}
    checkpoint.save(everything, checkpoint_id=f"{folder}/run/step_{step}")
torch.save(state, f"{folder}/rank{rank}.pt")
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_a_checkpoint_sharded_over_ranks(tmp_path):
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, str(rank), tmp_path], env=env) for rank in range(2)]
    assert [rank.wait(120) for rank in ranks] == [0, 0]
    run, whole = tensorlib.open(tmp_path / "run"), np.arange(105, dtype="f4").reshape(5, 7, 3)

    assert (run.steps(), run.read("step", 10), run.skipped) == ([10, 20], 10, [])
    assert_array_equal(run.read("model.one_row").astype("f4"), whole[:1])
    for name in "model.rows", "model.columns", "model.copied":
        assert_array_equal(run.read(name), whole, strict=True)
        with run.tensor(name).data.open() as values:
            assert_array_equal(values(50, 71), np.arange(50, 71))
    shard = tensorlib.open(tmp_path / "rank1.pt")
    assert_array_equal(shard.read("columns"), whole[:, 4:])
    assert "shard of a DTensor of 5×7×3" in shard.tensor("columns").entry.note
    assert tensorlib.open(tmp_path / "run/step_10/__0_0.distcp").names() == run.names()

    (tmp_path / "run/step_20/__1_0.distcp").unlink()
    assert {(found.rule, found.severity) for found in tensorlib.check(tmp_path / "run/step_20")} >= {
        ("unreadable", "error")
    }


@pytest.mark.slow
def test_an_exported_program(tmp_path):
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3)).to(memory_format=torch.channels_last).eval()
    torch.export.save(torch.export.export(model, (torch.ones(1, 2, 4, 4),)), tmp_path / "model.pt2")
    run = tensorlib.open(tmp_path / "model.pt2")

    assert run.skipped == []
    for name, tensor in model.state_dict().items():
        assert_array_equal(run.read(name), tensor.numpy(), strict=True)


def test_a_split_gguf_opens_by_its_first_file(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama", split_max_tensors=1)
    for at in range(3):
        writer.add_tensor(f"w{at}", np.full(4, at, "f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    first, second, third = sorted(tmp_path.iterdir())

    assert tensorlib.open(first).names() == tensorlib.open(tmp_path).names() == ["w0", "w1", "w2"]
    assert "one shard of several" in tensorlib.open(second).notes[0]
    third.unlink()
    assert [item.path for item in tensorlib.open(first).skipped] == [str(third)]


def stepped_optimizer(model, parameters):
    optimizer = torch.optim.Adam(parameters)
    model(torch.randn(5, 3)).square().sum().backward()
    optimizer.step()
    return optimizer


@pytest.mark.parametrize("how", ["named", "in order", "regrouped", "sorted file"])
def test_optimizer_state_gets_its_parameters_names_only_where_they_can_be_told(how, tmp_path):
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    given = {
        "named": list(model.named_parameters())[::-1],
        "regrouped": [{"params": model[at].parameters()} for at in (2, 1, 0)],
    }
    optimizer = stepped_optimizer(model, given.get(how, model.parameters()))
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    (save_file if how == "sorted file" else torch.save)(model.state_dict(), tmp_path / "model.bin")
    run = tensorlib.open(tmp_path)

    told = [name for name, _ in model.named_parameters() if run.names(f"state/{name}/exp_avg$")]
    assert told == (list(model.state_dict()) if how in ("named", "in order") else ["0.weight"])
    for name in told:
        assert_array_equal(
            run.read(f"optimizer/state/{name}/exp_avg"), optimizer.state[model.get_parameter(name)]["exp_avg"]
        )
    assert [run.info(f"optimizer/state/0/{key}").role for key in ("step", "exp_avg")] == [
        "bookkeeping",
        "optimizer state",
    ]


@pytest.mark.slow
def test_a_trainers_folder(cli, capsys, tmp_path):
    import transformers

    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=20, n_embd=16, n_layer=1, n_head=2, n_positions=8)
    )
    data = [{"input_ids": (ids := torch.arange(at % 10, at % 10 + 8)), "labels": ids} for at in range(64)]
    how = {
        "max_steps": 60,
        "logging_steps": 5,
        "save_steps": 30,
        "eval_steps": 20,
        "eval_strategy": "steps",
        "learning_rate": 5e-3,
    }
    trainer = transformers.Trainer(
        model, transformers.TrainingArguments(tmp_path, report_to=[], **how), train_dataset=data, eval_dataset=data
    )
    trainer.train()
    capsys.readouterr()
    run = tensorlib.open(tmp_path)

    for key, asked in {"loss": ["loss"], "grad_norm": ["gradient_norm"], "eval_loss": ["loss", "eval"]}.items():
        expected = [(record["step"], record[key]) for record in trainer.state.log_history if key in record]
        assert list(zip(*run.curve(key), strict=True)) == list(zip(*run.curve(*asked), strict=True)) == expected
    assert (run.steps(), run.skipped, opening.runs_in(str(tmp_path))) == ([30, 60], [], [])
    assert {run.info(name).role for name in run.names("rng_state|scheduler|training_args")} == {"bookkeeping"}
    assert "loss-diverged" in cli("check", tmp_path, "--json").json["checked"]
    assert [found for found in tensorlib.check(run) if found.severity != "note"] == []


@pytest.mark.slow
def test_lightnings_metrics(tmp_path):
    from lightning.pytorch.loggers import CSVLogger

    for scale in 1, 1e4:
        logger = CSVLogger(tmp_path)
        for step in range(50):
            logger.log_metrics(
                {"train_loss_step": (scale if step >= 30 else 1) / (step + 1), "epoch": step // 10}, step
            )
            logger.log_metrics({"val_loss": 2 / (step + 1)} if step % 10 == 9 else {}, step)
        logger.save()
    run = tensorlib.open(tmp_path / "lightning_logs/version_0")

    assert_array_equal(run.curve("loss"), [np.arange(50), 1 / np.arange(1, 51)])
    assert run.curve("val_loss")[0].tolist() == [9, 19, 29, 39, 49]
    found = tensorlib.check(tmp_path)[0]
    assert (found.rule, found.run, found.step) == ("loss-diverged", "lightning_logs/version_1", 30)


@pytest.mark.parametrize(("norms", "severity"), [([1, np.inf, 1, 1], "note"), ([1, 1, np.nan, np.nan], "error")])
def test_a_logged_norm_that_overflows_is_an_error_only_if_it_stays_so(norms, severity, tmp_path):
    records = [{"step": 100 * at, "loss": 1 / at, "grad_norm": norm} for at, norm in enumerate(norms, 1)]
    (tmp_path / "trainer_state.json").write_text(json.dumps({"log_history": records}))
    (found,) = tensorlib.check(tmp_path)
    assert (found.name, found.severity, found.step) == ("grad_norm", severity, 300 if severity == "error" else 200)


@pytest.mark.parametrize("purge_step", [None, 3, 6])
def test_a_restart_is_read_as_tensorboard_reads_it(purge_step, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for attempt, steps in enumerate([range(9), range(6, 8)]):
        with SummaryWriter(tmp_path / "log", purge_step=purge_step if attempt else None) as writer:
            for step in steps:
                writer.add_scalar("loss", attempt + step / 8, step)
                writer.add_scalars("other", {}, step)
        next((tmp_path / "log").iterdir()).rename(tmp_path / f"events.out.tfevents.{attempt}")
    expected = {event.step: event.value for event in EventAccumulator(str(tmp_path)).Reload().Scalars("loss")}
    expected.pop(8, None)  # Without a purge, TensorBoard keeps this step of the abandoned attempt.
    assert dict(zip(*tensorlib.open(tmp_path).curve("loss"), strict=True)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("file", ["model.keras", "model.weights.h5"])
def test_keras_variables_have_their_true_names(file, tmp_path):
    import keras
    from keras import layers

    inner = keras.Sequential(
        [layers.Dense(4, name="inside"), layers.LayerNormalization(center=False, name="scaled")], name="block"
    )
    stack = [layers.Normalization(name="prepare"), inner, layers.BatchNormalization(scale=False, name="centred")]
    stack += [
        layers.BatchNormalization(scale=False, center=False, name="bare"),
        layers.GroupNormalization(2, name="groups"),
    ]
    model = keras.Sequential([keras.Input((3,)), *stack])
    expected = {}
    for at, variable in enumerate(model.weights):
        variable.assign(np.full(variable.shape, at))
        expected["/".join(variable.path.split("/")[-2:])] = at
    (model.save if file.endswith(".keras") else model.save_weights)(tmp_path / file)
    run = tensorlib.open(tmp_path / file)

    if file.endswith(".h5"):  # Without the settings, a lone variable could be either.
        for name in "scaled/gamma", "centred/beta":
            expected[name.split("/")[0] + "/gamma_or_beta"] = expected.pop(name)
    assert {tensor.label.removeprefix("block/"): tensor.data.read().flat[0] for tensor in run.tensors()} == expected
    assert run.names("block/inside/kernel")


def test_kinds_of_tensors_in_folders_are_one_run(tmp_path):
    for kind in "weights", "grads":
        save_all(tmp_path, {f"{kind}/step_{step}/fc": np.full((2, 2), step) for step in (1, 2)})
    assert opening.runs_in(str(tmp_path)) == []
    assert [(tensor.name, tensor.role) for tensor in tensorlib.open(tmp_path).as_of(2)] == [
        ("grads/fc", "gradient"),
        ("weights/fc", "weight"),
    ]


def test_what_is_newly_read_beside_a_model_leaves_its_names_alone(tmp_path):
    import pickle

    torch.save({"w": torch.ones(2)}, tmp_path / "model.pt")
    (tmp_path / "history.pkl").write_bytes(pickle.dumps({"accuracy": [at / 10 for at in range(10)]}))
    np.savetxt(tmp_path / "confusion.csv", np.eye(2), delimiter=",")
    assert tensorlib.open(tmp_path).names() == ["confusion", "history/accuracy", "w"]
