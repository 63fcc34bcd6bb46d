"""Records a program as `tensorloupe record` would, and judges what `check` makes of it."""

import os
import random
import re
import warnings
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO

import numpy as np
import torch

from benchmarks.faults.program import programs_of
from tests.support.training import recording


def record(program, folder, bug, seed=0):
    if program.ranks == 1:
        _train(program, folder, bug, seed)
    else:
        torch.multiprocessing.spawn(_train_as_rank, (program.name, folder, bug, seed), program.ranks)
    return folder


def _train(program, folder, bug, seed):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002 (the programs draw from it)
    with (
        warnings.catch_warnings(action="ignore"),
        redirect_stderr(StringIO()),
        redirect_stdout(StringIO()),
        recording(folder),
    ):
        program.train(bug) if program.causes else program.train()


def _train_as_rank(rank, name, folder, bug, seed):
    (program,) = [program for program in programs_of(name.partition("/")[0]) if program.name == name]
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = f"file://{folder}.store"
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=program.ranks)
    _train(program, folder, bug, seed)
    torch.distributed.destroy_process_group()


def alarms(findings):
    return [finding for finding in findings if finding.severity != "note"]


def leads_with_a_cause(program, findings):
    return bool(alarms(findings)) and findings[0].rule in program.causes


def names_every_cause(program, findings):
    return set(program.causes) <= {finding.rule for finding in alarms(findings)}


def is_in_place(program, finding):
    """Whether it names the layer at fault, where there is one, and no step before the bug."""
    names = " ".join([finding.name, *finding.others, finding.message])
    return bool(re.search(program.where, names)) and finding.step >= program.onset - 1
