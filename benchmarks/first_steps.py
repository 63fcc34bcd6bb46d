"""How often `tensorloupe test` names a cause from 50 steps, and how often it warns of a healthy script."""

import os
import random
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.faults.program import programs_of
from benchmarks.faults.reports import OFFLINE, ROUNDS, first_alarm, reports_of
from benchmarks.timing import medians
from tensorlib.health.rule import Area
from tensorlib.health.rulebook import RULES
from tests.support.dry_runs import dry_run

STEPS = 50
_LIBRARIES = (__name__, "lightning", "peft", "trl.trainer.sft_trainer")


class Case(NamedTuple):
    name: str
    arguments: tuple
    causes: tuple[str, ...] | None  # None if it is healthy.


def train(target, is_faulty):
    if isinstance(target, Path):
        os.environ["FIXED"], sys.argv = str(int(not is_faulty)), [str(target)]
        runpy.run_path(str(target), run_name="__main__")
        return
    (program,) = [program for program in programs_of(target.partition("/")[0]) if program.name == target]
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)  # noqa: NPY002 (the programs draw from it)
    program.train(is_faulty) if program.causes else program.train()


def cases_of_programs():
    """A bug can show early if it begins within the steps, on one rank, and is of no evaluation or checkpoint."""
    for program in (program for program in programs_of("first", "second", "aside") if program.ranks == 1):
        is_late = all(RULES[rule].area in (Area.EVALUATION, Area.CHECKPOINTS) for rule in program.causes)
        if program.onset < STEPS and not is_late:
            yield Case(program.name, (program.name, True), program.causes)
        yield Case(program.name, (program.name, False), None)


def cases_of_reports(folder):
    for report in (report for report in reports_of(folder) if report.is_early or not report.bug):
        if report.bug:
            yield Case(report.script.stem, (report.script, True), report.rules)
        yield Case(report.script.stem, (report.script, False), None)


def first_alarms(cases, folder):
    os.environ.update(OFFLINE, OMP_NUM_THREADS="1")

    def tested(case):
        out = folder / f"{case.name.replace('/', '.')}.{'healthy' if case.causes is None else 'faulty'}"
        return first_alarm(dry_run(train, case.arguments, out, STEPS, _LIBRARIES))

    with ThreadPoolExecutor(2) as pool:
        return dict(zip(cases, pool.map(tested, cases), strict=True))


def rates(label, firsts):
    faulty, healthy = (
        {case: first for case, first in firsts.items() if (case.causes is None) == kind} for kind in (0, 1)
    )
    missed = {case: first for case, first in faulty.items() if not (first and first.rule in case.causes)}
    warned = {case: first for case, first in healthy.items() if first}
    yield f"{label}: the first finding names the cause", f"{len(faulty) - len(missed)} of {len(faulty)}"
    yield f"{label}: a healthy script gets a warning", f"{len(warned)} of {len(healthy)}"
    for verb, wrong in ("missed", missed), ("warned of", warned):
        for case, first in wrong.items():
            yield f"  {verb} {case.name}", f"{first.rule}: {first.message}" if first else "no warning"


_TIMED = """
import sys, torch
from benchmarks.recorder import training
step = training(32)
rows = torch.utils.data.TensorDataset(torch.randint(1000, (32 * int(sys.argv[1]), 65)))
for (tokens,) in torch.utils.data.DataLoader(rows, 32):
    step(tokens)
"""


def cost(folder):
    """The plain script has data for the steps alone, and the tested one for a hundred times as many."""
    (script := folder / "train.py").write_text(_TIMED)

    def run(*words):
        subprocess.run([sys.executable, *map(str, words)], capture_output=True, env=os.environ | {"PYTHONPATH": "."})

    plain, tested = medians(
        lambda: run(script, STEPS),
        lambda: run("-m", "tensorlib.cli", "test", "--out", folder / "timed", script, 100 * STEPS),
        rounds=2,
    )
    return f"a test beside {STEPS} plain steps", f"{tested / plain:.1f} times ({tested:.1f} and {plain:.1f} s)"


def measure(folder):
    yield cost(folder)
    for reported in ROUNDS[-1].with_name("early"), ROUNDS[-1]:
        yield from rates(reported.name, first_alarms(list(cases_of_reports(reported)), folder / reported.name))
    yield from rates("planted", first_alarms(list(cases_of_programs()), folder))
