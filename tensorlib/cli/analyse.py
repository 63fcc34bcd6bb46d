"""The commands that print what they find."""

from argparse import Namespace
from dataclasses import asdict

from tensorlib.analysis import tabulation
from tensorlib.analysis.compare import comparing
from tensorlib.analysis.compare.pairing import Rules, Side
from tensorlib.analysis.embeddings import matrices, vocabulary
from tensorlib.analysis.predictions import metrics, scoring
from tensorlib.cli.output import as_json, print_json, print_table, progress_bar, say, warn, warn_of
from tensorlib.core.entry import Omission
from tensorlib.core.errors import TensorlibError
from tensorlib.core.run import Run
from tensorlib.core.selection import Selection
from tensorlib.core.tensor import Tensor, dequantising_remark
from tensorlib.core.text import listing, number, plural, shape_text
from tensorlib.health import checking
from tensorlib.health.ranking import SEVERITIES, folded
from tensorlib.health.rulebook import checked_rule_ids, checked_thresholds
from tensorlib.health.verdict import verdict_of
from tensorlib.semantics.task import saved_with, triplet_around, triplets_among
from tensorlib.sources import labels
from tensorlib.sources.opening import open_run

_MOST_ROWS = 20


def run_at(path: str, options: Namespace, as_stored: bool = False) -> Run:
    run = open_run(path, dtype=options.dtype, shape=options.shape)
    return run if as_stored else run.dequantised()


def selection_of(options: Namespace, as_stored: bool = False) -> Selection:
    run = run_at(options.path, options, as_stored)
    return Selection(run, options.step, options.mode, options.worker, getattr(options, "match", None))


def chosen(selection: Selection) -> list[Tensor]:
    run, tensors = selection.run, selection.tensors()
    if not tensors:
        raise TensorlibError(
            f"No tensor of {run.location} matches. It has {listing(run.names(), 5)}; widen the choice."
        )
    return tensors


def vocabulary_of(run: Run, tensor: Tensor, path: str | None) -> labels.Labels | None:
    return labels.of_path(path, tensor.shape[0]) if path else vocabulary.found_labels(run, tensor)


def stats(options: Namespace) -> int:
    selection = selection_of(options, as_stored=True)
    run, tensors = selection.run, chosen(selection)
    with progress_bar("Reading") as progress:
        rows, failed = tabulation.statistics(tensors, options.per_channel, progress)
    if failed and not rows:
        raise TensorlibError(failed[0].reason)
    skipped = run.skipped_so_far() + failed
    apart = [item for item in run.left_out_so_far() if item.kind is Omission.NO_TENSORS]
    if options.json:
        print_json({"tensors": rows, "skipped": as_json(skipped), "without_tensors": as_json(apart)})
        return 0
    several = [key for key, present in (("mode", run.modes()), ("worker", run.workers())) if len(present) > 1]
    columns = [
        "name",
        "label",
        "step",
        *several,
        "channel",
        "shape",
        "dtype",
        *tabulation.COUNTS,
        *tabulation.STATISTICS,
    ]
    print_table([row | {"shape": shape_text(row["shape"])} for row in rows], columns)
    warn_of(skipped)
    if quantised := {
        tensor.name for tensor in tensors if tensor.entry.real and tensor.entry.content.dtype != "float32"
    }:
        warn(f"For {plural(len(quantised), 'quantised tensor')}, these are the stored numbers rather than real values.")
    return 0


def check(options: Namespace) -> int:
    limits = checked_thresholds(dict(options.set))
    muted = checked_rule_ids(rule for listed in options.mute for rule in listed.split(","))
    with progress_bar("Checking") as progress:
        run = run_at(options.path, options)
        report = checking.examine(run, limits, muted, progress)
    if options.json:
        findings = [asdict(finding) for finding in report.findings]
        print_json(
            {
                "verdict": str(verdict_of(report)),
                "findings": findings,
                "checked": report.checked,
                "unchecked": report.unchecked,
                "passed_over": report.passed_over,
                "muted": report.muted,
                "skipped": as_json(report.skipped),
                "without_tensors": as_json(run.without_tensors),
                "notes": run.notes,
            }
        )
    else:
        _print_report(report)
        for note in run.notes:
            say(f"About this run: {note}")
        if apart := run.without_tensors:
            say(
                f"Not opened, or without tensors: {plural(len(apart), 'file')}, such as notes and plots; --json "
                f"lists them."
            )
    failing = SEVERITIES[: SEVERITIES.index(options.fail_on) + 1]
    return int(any(finding.severity in failing for finding in report.findings))


def _print_report(report: checking.Report) -> None:
    verdict = verdict_of(report)
    for line in [verdict.headline, *verdict.details] if report.findings else [str(verdict)]:
        say(line)
    advised = set()
    for cause, effects in folded(report.findings):
        say(f"{cause.severity:8}{cause.rule}: {cause.message}")
        if cause.advice not in advised:
            say(f"        {cause.advice}")
        advised.add(cause.advice)
        for effect in effects[:5]:
            say(f"        > {effect.severity} {effect.rule}: {effect.message}")
        if len(effects) > 5:
            say(f"        > and {len(effects) - 5:,} more effects; --json lists them")
    if report.unchecked:
        say(f"{plural(len(report.unchecked), 'other rule')} would need data that isn't here; --json lists them.")
    warn_of(report.skipped)


def compare(options: Namespace) -> int:
    a = Side(
        run_at(options.a, options),
        options.step if options.step_a is None else options.step_a,
        options.worker_a or options.worker,
    )
    b = Side(
        run_at(options.b, options),
        options.step if options.step_b is None else options.step_b,
        options.worker_b or options.worker,
    )
    rules = Rules(options.match, options.rename, options.by_order, options.mode)
    with progress_bar("Comparing") as progress:
        result = comparing.between(
            a, b, rules, comparing.Tolerance(options.rtol, options.atol, options.ignore_layout), progress
        )
    if options.json:
        print_json(asdict(result) | {"skipped": as_json(result.skipped)})
        return int(comparing.differs(result))
    say(comparing.verdict(result))
    for side, run in ("A", a.run), ("B", b.run):
        for remark in dequantising_remark(run.as_of(None)):
            say(f"In {side}: {remark}")
    if differing := [asdict(pair) for pair in result.pairs if not pair.close]:
        print_table(differing[:_MOST_ROWS], ["name", "step", "max_abs", "max_rel", "cosine", "sqnr_db", "note"])
        if len(differing) > _MOST_ROWS:
            say(f"and {len(differing) - _MOST_ROWS:,} more; --json lists them")
    for title, items in comparing.unpaired(result).items():
        say(f"{title}: {listing(items, _MOST_ROWS)}")
    warn_of(result.skipped)
    return int(comparing.differs(result))


def score(options: Namespace) -> int:
    selection = selection_of(options)
    run = selection.run
    guesses = triplets_among(run, selection.latest())
    name = options.prediction or next(
        (guess.prediction for guess in guesses if options.task in (None, guess.task)), None
    )
    if name is None:
        raise TensorlibError(f"No tensor of {run.location} looks like a prediction. Name one with --prediction.")
    prediction = selection.tensor(name)
    guess = triplet_around(
        run, prediction, run.as_of(prediction.step, prediction.frame.mode, prediction.frame.worker), options.target
    )
    task = options.task or guess.task
    answers = scoring.answers(task, prediction, saved_with(run, prediction, guess.target))
    if (
        task == "segmentation"
        and options.ignore == metrics.IGNORE
        and answers.wanted is not None
        and metrics.is_binary_mask(answers.wanted)
    ):
        warn(
            f"{guess.target} holds only 0 and 255, and 255 is being ignored. If it means foreground, "
            "pass --ignore none."
        )
    scores = metrics.score(task, answers, options.classes, options.ignore).metrics
    if options.json:
        print_json(
            {"metrics": scores, "task": task, "target": guess.target, "prediction": name, "step": prediction.step}
        )
        return 0
    say(f"{task}: {name} against {guess.target}, {plural(len(answers.predicted), 'sample')}")
    for key, value in scores.items():
        say(f"{key:16}{' '.join(number(item) for item in value) if isinstance(value, list) else number(value, 6)}")
    return 0


def neighbours(options: Namespace) -> int:
    selection = selection_of(options)
    run = selection.run
    tensor = (
        selection.tensor(options.tensor)
        if options.tensor
        else next(iter(matrices.candidates(selection.latest())), None)
    )
    if tensor is None or len(tensor.shape) != 2:
        raise TensorlibError(f"{options.tensor or run.location} is no matrix, and has none. Name one with --tensor.")
    names = vocabulary.row_labels(tensor, vocabulary_of(run, tensor, options.vocab))
    nearest = matrices.neighbours(tensor, vocabulary.row_of(options.of, names), options.k, options.metric == "distance")
    rows = [{"label": names.names[neighbour.index], **asdict(neighbour)} for neighbour in nearest]
    if options.json:
        print_json({"neighbours": rows})
    else:
        print_table(rows, ["label", "index", "cosine", "distance"])
    return 0
