"""Trainings that were written without sight of the rules. The benchmark runs all of them, with their mended twins."""

import pytest

import tensorlib
from benchmarks.faults.program import programs_of
from benchmarks.faults.recording import alarms, is_in_place, names_every_cause, record
from tensorlib.core.selection import Selection
from tensorlib.figures import finding_figures
from tensorlib.figures.render import pictures
from tests.support.pictures import is_drawn_on

FIXED_TWINS = [program for program in programs_of("first") if program.causes][::6]


def named(programs):
    return [pytest.param(program, id=program.name) for program in programs]


@pytest.mark.slow
@pytest.mark.parametrize("program", named(program for program in programs_of("first") if program.causes))
def test_the_first_finding_names_the_cause_its_place_and_its_step(program, tmp_path):
    run = tensorlib.open(record(program, tmp_path / "run", bug=True))
    findings = tensorlib.check(run)
    first = findings[0]

    assert (first.rule in program.causes, first.kind, first.cause) == (True, "cause", None)
    assert names_every_cause(program, findings)
    assert is_in_place(program, first)
    assert first.name in run.names()
    assert ("lower" in first.advice.lower() and "rate" in first.message) == ("too high" in first.message)
    proof = finding_figures.proof_figure(Selection(run), first)
    assert is_drawn_on(pictures.png_of(proof)) and (proof.title.subject, proof.title.what) != ("loss", "curve")
    assert run.notes == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "program", named(program for program in programs_of("second") if program.kind) + named(FIXED_TWINS)
)
def test_a_run_that_only_looks_odd_and_a_fixed_program_get_no_warning(program, tmp_path):
    findings = tensorlib.check(tensorlib.open(record(program, tmp_path, bug=False)))
    assert [finding.message for finding in alarms(findings)] == []
