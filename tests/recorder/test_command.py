"""`tensorloupe record`, and jobs of several processes."""

import contextlib
import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import tensorlib
from tests.support.app import running

pytestmark = pytest.mark.slow

RECORD = [sys.executable, "-m", "tensorlib.cli", "record"]
SCRIPT = """
import sys
import torch
import neighbour

torch.manual_seed(0)
net = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(net.parameters(), 0.1)
for x in torch.utils.data.DataLoader(torch.randn(20, 2), 4, num_workers=1):
    optimizer.zero_grad()
    net(x).square().mean().backward()
    optimizer.step()
print(__name__, sys.argv[1:], net.weight.tolist())
sys.exit(3)
"""


@pytest.mark.parametrize("target", [["train.py"], ["-m", "train"]])
def test_a_script_runs_as_it_does_alone(target, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "neighbour.py").touch()
    alone, recorded = (
        subprocess.run([*start, *target, "--out", "own", "-m"], cwd=tmp_path, capture_output=True, text=True)
        for start in ([sys.executable], [*RECORD, "--out", "run", "--every", "2"])
    )

    assert (recorded.returncode, recorded.stdout) == (3, alone.stdout)
    assert all(words in recorded.stderr for words in ("Recording into", "first save took", "To look, run"))
    assert tensorlib.open(tmp_path / "run").steps("weight") == [0, 2, 4]


def test_a_script_s_own_error_is_shown_without_our_frames(tmp_path):
    (tmp_path / "train.py").write_text("raise KeyError('mine')")
    done = subprocess.run([*RECORD, "--out", "run", "train.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count('File "'), "KeyError: 'mine'" in done.stderr) == (1, 1, True)


DISTRIBUTED = """
import datetime, os, sys
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

rank = int(os.environ["RANK"])
dist.init_process_group("gloo", f"file://{sys.argv[2]}/meeting", datetime.timedelta(seconds=60), 2, rank)
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Linear(6, 2))
torch.save(model[0].weight.detach(), f"{sys.argv[2]}/whole_{rank}.pt")
if sys.argv[1] == "sharded":
    for part in model[0], model[2], model:
        fully_shard(part, mesh=init_device_mesh("cpu", (2,)))
else:
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(5):
    model(torch.full((3, 4), float("nan") if (step, rank) == (3, 1) else rank + 1.0)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.parametrize("kind", ["replicated", "sharded"])
def test_two_ranks_with_a_nan_on_one(kind, tmp_path):
    (tmp_path / "train.py").write_text(DISTRIBUTED)
    command = [*RECORD, "--out", tmp_path / "run", "--every", 2, tmp_path / "train.py", kind, tmp_path]
    shared = {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(running(command, env={**shared, "RANK": rank, "LOCAL_RANK": rank})) for rank in "01"
        ]
        assert [rank.wait(120) for rank in ranks] == [0, 0], ranks[0].output() + ranks[1].output()
    run, whole = tensorlib.open(tmp_path / "run"), torch.load(tmp_path / "whole_0.pt")

    if kind == "sharded":
        assert "0.weight" not in run.names()
        assert_array_equal(
            np.concatenate([run.read("shards/0.weight", 0, worker=worker) for worker in run.workers()]), whole
        )
    else:
        assert_array_equal(run.read("0.weight", 0, worker="worker_1"), whole)
    first = tensorlib.check(run)[0]
    assert (first.rule, first.name, first.step, first.worker) == ("non-finite", "input", 3, "worker_1")
    assert run.tensor("activations/1", 2, worker="worker_1").shape == (3, 6)


OWN_MAIN = """
import atexit, os, pickle, sys
import torch

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) + (torch.ones(3) if sys.argv[1] == "error" else 0)

atexit.register(lambda: print(pickle.loads(pickle.dumps(model)), sys.path[0], sys.flags))
model = Net(4, 2)
print(sorted(globals()), __file__, __spec__, __package__, type(__loader__))
os.chdir("/")
model(torch.ones(3, 4)).sum().backward()
raise KeyboardInterrupt
"""


@pytest.mark.parametrize("ending", ["error", "interrupt"])
def test_a_script_keeps_its_main_module_its_traceback_and_its_status(ending, tmp_path):
    (tmp_path / "train.py").write_text(OWN_MAIN)
    alone, recorded = (
        subprocess.run([*start, "train.py", ending], cwd=tmp_path, capture_output=True, text=True)
        for start in (
            [sys.executable],
            [sys.executable, "-c", "from tensorlib.cli import main; main()", *RECORD[3:], "--out", "run"],
        )
    )

    def own_lines(done):
        return [
            line for line in done.stderr.splitlines() if "train.py" in line or "tensorlib" in line or "Error" in line
        ]

    assert (recorded.returncode, recorded.stdout, own_lines(recorded)) == (
        alone.returncode,
        alone.stdout,
        own_lines(alone),
    )
    assert str(tmp_path / "train.py") in alone.stdout and own_lines(alone)


def test_the_options_are_flags(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "neighbour.py").touch()
    flags = "--max-bytes 1e6 --exclude bias --summary-only ^grad --mean 1,2 --task regression --no-extra-passes"
    subprocess.run([*RECORD, "--out", "run", *flags.split(), "train.py"], cwd=tmp_path, capture_output=True)
    run = tensorlib.open(tmp_path / "run")

    assert (run.names("bias"), run.tensor("gradients/weight").has_values) == ([], False)
    assert (run.settings["mean"], run.settings["task"]) == ([1, 2], "regression")


def test_a_wrong_option_is_refused_before_the_script_starts(tmp_path, cli):
    (tmp_path / "train.py").touch()
    result = cli("record", "--out", tmp_path / "run", "--include", "(", tmp_path / "train.py")
    assert (result.status, (tmp_path / "run").exists()) == (2, False)
