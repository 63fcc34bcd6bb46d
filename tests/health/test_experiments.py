"""What `tensorloupe test` finds by its experiments, each on a script with the bug and on its mended twin."""

import pytest
import torch
from numpy.testing import assert_allclose

import tensorlib
from benchmarks.faults.recording import alarms
from tensorlib.core.selection import Selection
from tensorlib.figures import dry_run_figures, finding_figures
from tensorlib.figures.render import pictures
from tests.support import early_bugs
from tests.support.dry_runs import dry_run
from tests.support.pages import opened
from tests.support.pictures import is_drawn_on

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("script", "rule", "words"), early_bugs.CASES, ids=lambda value: getattr(value, "__name__", "")
)
def test_the_bug_is_named_and_its_twin_is_quiet(script, rule, words, tmp_path):
    faulty, mended = (tensorlib.open(dry_run(script, (bug,), tmp_path / str(bug), 20)) for bug in (True, False))
    first, quiet = alarms(tensorlib.check(faulty))[0], tensorlib.check(mended)

    assert (first.rule, words in first.message) == (rule, True), first.message
    assert is_drawn_on(pictures.png_of(finding_figures.proof_figure(Selection(faulty), first)))
    assert (alarms(quiet), rule in quiet.report.checked, mended.notes) == ([], True, [])
    assert not any("failed" in attempt.text for attempt in quiet.report.experiments)


@pytest.mark.usefixtures("started_plainly")
def test_the_schedule_that_is_run_ahead_is_the_real_one(tmp_path):
    folder = dry_run(early_bugs.scheduled, (), tmp_path / "run", 20)
    optimizer = torch.optim.Adam([torch.ones(1)], 0.01)
    scheduler, rates = early_bugs.warm_up_and_cosine(optimizer), []
    for _ in range(1250):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    (line,) = dry_run_figures.schedule(Selection(tensorlib.open(folder))).lines

    assert line.xs[-1] == 1249
    assert_allclose(line.ys, [rates[step] for step in line.xs], rtol=1e-6)
    shown = {figure.title.what for figure in opened("overview", run=folder).figures.values()}
    assert shown >= {"the schedule, run ahead", "one batch, repeated", "experiments", "broken samples"}


def test_a_batch_that_is_drawn_at_random_is_fitted_even_at_a_low_rate(tmp_path):
    (line,) = dry_run_figures.fit(
        Selection(tensorlib.open(dry_run(early_bugs.without_a_loader, (), tmp_path / "a")))
    ).lines
    assert line.ys[-1] < 0.2 * line.ys[0]


def test_a_data_set_that_is_made_for_each_epoch_is_scanned_and_fitted(tmp_path):
    run = tensorlib.open(dry_run(early_bugs.with_a_new_data_set_for_each_epoch, (), tmp_path / "run"))
    findings, (fit,) = tensorlib.check(run), dry_run_figures.fit(Selection(run)).lines
    assert (alarms(findings), fit.ys[-1] < fit.ys[0]) == ([], True)
    assert any("all 256 samples" in attempt.text for attempt in findings.report.experiments)


def test_layers_that_wait_to_be_unfrozen_are_no_fault(tmp_path):
    findings = tensorlib.check(dry_run(early_bugs.unfreezing_gradually, (), tmp_path / "run"))
    assert (alarms(findings), [finding.severity for finding in findings if finding.rule == "frozen"]) == ([], ["note"])


@pytest.mark.parametrize("harm", early_bugs.HARMS)
def test_a_checkpoint_survives(harm, tmp_path):
    (checkpoint := tmp_path / "models/best.safetensors").parent.mkdir()
    checkpoint.write_bytes(b"trained")
    run = tensorlib.open(dry_run(early_bugs.harming, (harm, str(checkpoint)), tmp_path / "run"))
    assert (checkpoint.read_bytes(), "ended after 10 steps" in run.notes[0]) == (b"trained", True)


def test_a_script_s_own_recorder_is_kept_from_its_folder(tmp_path):
    dry_run(early_bugs.recording_itself, (tmp_path / "real",), tmp_path / "run")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
