"""Bugs that people reported, each rebuilt as a script that FIXED=1 mends, in the rounds in which they were drawn."""

import contextlib
import json
import logging
import multiprocessing
import os
import runpy
import sys
import warnings
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from unittest import mock

import tensorlib
from benchmarks.faults.recording import alarms
from tensorlib.core.errors import AbsentError, NoTensorsError
from tests.support.training import recording

ROUNDS = sorted((Path(__file__).parent / "reported").glob("round_*"))
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "TOKENIZERS_PARALLELISM": "false"}


@dataclass(frozen=True)
class Report:
    script: Path
    bug: str | None  # None for a healthy recipe.
    rules: tuple[str, ...]  # Those that would name it. They were chosen before the script was first recorded.
    is_early: bool  # Whether it can show before the first evaluation.


def reports_of(folder):
    listed = json.loads((folder / "reports.json").read_text("utf-8"))
    return [
        Report(folder / entry["script"], entry.get("bug"), tuple(entry.get("rules", ())), entry.get("early", True))
        for entry in listed
    ]


def record(script, folder, is_fixed):
    folder.mkdir(parents=True)
    with (
        mock.patch.dict(os.environ, OFFLINE, FIXED=str(int(is_fixed))),
        mock.patch.object(sys, "argv", [str(script)]),
        contextlib.chdir(folder),
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stderr(StringIO()),
        contextlib.redirect_stdout(StringIO()),
        recording(folder / "recording"),
    ):
        variables = runpy.run_path(str(script), run_name="__main__")  # They keep its model alive to the end.
    del variables
    return folder / "recording"


def first_alarm(recorded):
    """A script that never took a step leaves nothing to judge, which counts as a miss."""
    with contextlib.suppress(AbsentError, NoTensorsError):
        return next(iter(alarms(tensorlib.check(tensorlib.open(recorded)))), None)


def measure(folder):
    os.environ.update(OFFLINE, OMP_NUM_THREADS="1")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "lightning", "peft", "trl.trainer.sft_trainer"])
    for drawn in ROUNDS:
        runs = [(report, is_fixed) for report in reports_of(drawn) for is_fixed in (False, True)[not report.bug :]]
        jobs = [(report.script, folder / drawn.name / f"{report.script.stem}.{fixed}", fixed) for report, fixed in runs]
        with context.Pool(None, logging.disable, maxtasksperchild=1) as pool:
            firsts = dict(zip(runs, map(first_alarm, pool.starmap(record, jobs, 1)), strict=True))
        faulty, healthy = (
            {report: first for (report, fixed), first in firsts.items() if fixed == kind} for kind in (0, 1)
        )
        missed = {report: first for report, first in faulty.items() if not (first and first.rule in report.rules)}
        warned = {report: first for report, first in healthy.items() if first}
        yield f"{drawn.name}: the first finding names the cause", f"{len(faulty) - len(missed)} of {len(faulty)}"
        yield f"{drawn.name}: a healthy run gets a warning", f"{len(warned)} of {len(healthy)}"
        for label, wrong in ("missed", missed), ("warned of", warned):
            for report, first in wrong.items():
                yield f"  {label} {report.script.stem}", f"{first.rule}: {first.message}" if first else "no warning"
