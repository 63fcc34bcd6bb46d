"""Runs the rules."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

from tensorlib.core.data import Progress, no_progress
from tensorlib.core.display import Displayed
from tensorlib.core.entry import Skipped
from tensorlib.core.errors import TensorlibError
from tensorlib.core.roles_and_axes import Role
from tensorlib.core.run import Run
from tensorlib.core.selection import Thresholds
from tensorlib.core.tensor import Tensor, dequantising_remark
from tensorlib.core.text import listing
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.experiments import Attempt, attempts_in
from tensorlib.health.finding import SEVERITIES, Finding
from tensorlib.health.measurement import Measurement
from tensorlib.health.proofs import Exhibit, Proof, Shown
from tensorlib.health.ranking import Location, folded, ranked
from tensorlib.health.rule import NotJudged, Rule, RuleKind
from tensorlib.health.rulebook import RULES, checked_rule_ids, checked_thresholds
from tensorlib.health.tensor_statistics import MissingData, NotProbed
from tensorlib.semantics.graphs import traced_graph
from tensorlib.semantics.names import layer_of
from tensorlib.semantics.network import layer_name, network_of
from tensorlib.sources.opening import as_run, parts_of

_FOLDER_RULES = ("unreadable", "odd-run")
_NOT_CHECKED = "Not checked for"
_UNSAVED_STEPS = 10  # A run that outlasts its only save by this many steps gets a remark.


@dataclass(frozen=True)
class Report:
    findings: list[Finding]
    checked: list[str]
    unchecked: dict[str, str]  # Each rule that couldn't run, and what it needs.
    passed_over: list[str]
    skipped: list[Skipped]
    muted: list[str]
    remarks: list[str] = field(default_factory=list)  # Remarks on what the run holds.
    dequantised: list[str] = field(default_factory=list)  # This holds one sentence if any weights were dequantised.
    failed: list[str] = field(default_factory=list)  # The rules that raised an error of their own.
    is_recording: bool = False
    experiments: list[Attempt] = field(default_factory=list)  # What `tensorloupe test` tried, and what it couldn't.


class Findings(Displayed, list[Finding]):
    """A list that a notebook shows with its verdict."""

    report: Report | None = None

    def __repr__(self) -> str:
        return self._as_text()


def check(run: Run, *, thresholds: Mapping[str, float] | None = None, mute: Iterable[str] = ()) -> Findings:
    """Run every rule and return the findings, with the likeliest cause first."""
    muted = checked_rule_ids([mute] if isinstance(mute, str) else mute)
    report = examine(as_run(run), checked_thresholds(thresholds or {}), muted)
    findings = Findings(report.findings)
    findings.report = report
    return findings


def examine(run: Run, limits: Thresholds, muted: Sequence[str] = (), progress: Progress = no_progress) -> Report:
    if parts := parts_of(run):
        return _examine_folder(run, parts, limits, muted, progress)
    return examine_one(run, limits, muted, progress)[0]


def examine_one(
    run: Run, limits: Thresholds, muted: Sequence[str], progress: Progress = no_progress
) -> tuple[Report, Evidence]:
    # Reading every tensor once is about half of the work.
    evidence = Evidence.gathered(run, limits, lambda done, total: progress(500 * done // total, 1000))
    return _run_rules(
        evidence, RULES.values(), muted, lambda done, total: progress(500 + 500 * done // total, 1000)
    ), evidence


def _examine_folder(
    run: Run, parts: Mapping[str, Run], limits: Thresholds, muted: Sequence[str], progress: Progress
) -> Report:
    """Check each run on its own, then the whole folder for unreadable files and outlying runs."""
    reports, outlines, unreadable = {}, {}, list[Skipped]()
    for index, (name, part) in enumerate(parts.items()):
        progress(index, len(parts))
        reports[name], evidence = examine_one(part, limits, [*muted, *_FOLDER_RULES])
        outlines[name] = evidence.outline
        unreadable += [*evidence.unreadable, *evidence.damaged_facts]
    folder_report = _run_rules(
        Evidence(run, limits, {}, tuple(unreadable), outlines),
        [RULES[rule] for rule in _FOLDER_RULES],
        muted,
        no_progress,
    )
    families = [
        [replace(finding, run=name or finding.run) for finding in (cause, *effects)]
        for name, report in [*reports.items(), ("", folder_report)]
        for cause, effects in folded(report.findings)
    ]
    names, findings = {*run.names(), *run.logged_names()}, list[Finding]()
    for family in sorted(families, key=lambda family: min(SEVERITIES.index(finding.severity) for finding in family)):
        head = len(findings)
        findings += [
            replace(_with_folder_names(finding, names), cause=head if index else None)
            for index, finding in enumerate(family)
        ]
    all_reports = [*reports.values(), folder_report]
    checked = [rule for rule in RULES if any(rule in report.checked for report in all_reports)]
    unchecked = {rule: why for report in all_reports for rule, why in report.unchecked.items() if rule not in checked}
    passed_over = folder_report.passed_over + [
        f"{what}, in {name or 'the folder'}" for name, report in reports.items() for what in report.passed_over
    ]
    missing = folder_report.unchecked.get("odd-run")
    remarks = [f"The runs weren't compared with each other: that {missing}."] if missing else []
    remarks += dict.fromkeys(
        text for report in reports.values() for text in report.remarks if text.startswith(_NOT_CHECKED)
    )
    failed = list(dict.fromkeys(rule for report in all_reports for rule in report.failed))
    return Report(
        findings,
        checked,
        unchecked,
        passed_over,
        folder_report.skipped,
        list(muted),
        remarks,
        folder_report.dequantised,
        failed,
        any(report.is_recording for report in reports.values()),
        [attempt for report in reports.values() for attempt in report.experiments],
    )


def _with_folder_names(finding: Finding, names: Collection[str]) -> Finding:
    """Return the finding with its tensors named as they are in the whole folder."""
    prefix = f"{finding.run}/" if finding.run else ""

    def full_name(name: str) -> str:
        if prefix + name in names:
            return prefix + name
        return min(
            (candidate for candidate in names if candidate.startswith(prefix) and candidate.endswith(f"/{name}")),
            key=len,
            default=name,
        )

    message = f"In {finding.run}: {finding.message}" if finding.run else finding.message
    return replace(finding, name=full_name(finding.name), others=list(map(full_name, finding.others)), message=message)


def _run_rules(evidence: Evidence, rules: Collection[Rule], muted: Sequence[str], progress: Progress) -> Report:
    run = evidence.run
    findings: list[Finding] = []
    passed_over: list[str] = []
    checked, unchecked, failed = [], {}, []
    not_probed: dict[str, list[str]] = {}
    for index, rule in enumerate(rules):
        progress(index, len(rules))
        if rule.id in muted:
            continue
        try:
            results = list(rule.find(evidence))
        except MissingData as missing:
            unchecked[rule.id] = f"needs {missing}"
        except TensorlibError as error:
            unchecked[rule.id] = str(error)
            passed_over.append(f"The rule {rule.id}, which failed: {error}".removesuffix("."))
        except NotProbed as obstacle:
            unchecked[rule.id] = f"wasn't checked, as {obstacle}"
            not_probed.setdefault(str(obstacle), []).append(rule.id)
        except Exception as error:  # One rule's bug must neither hide the others' findings nor pass for an all-clear.
            if isinstance(error, MemoryError):
                raise
            unchecked[rule.id] = f"failed with {type(error).__name__}: {error}"
            passed_over.append(f"The rule {rule.id}, which {unchecked[rule.id]}")
            failed.append(rule.id)
        else:
            checked.append(rule.id)
            measured = (result for result in results if isinstance(result, Measurement) and not result.is_below_least)
            findings += [_in_its_training(rule.finding_of(measurement), evidence) for measurement in measured]
            passed_over += [result.what for result in results if isinstance(result, NotJudged)]
    dequantised = dequantising_remark(run.tensors())
    in_order = ranked(findings, partial(_location_of, run))
    remarks = [f"{_NOT_CHECKED} {' or '.join(rules)}, as {why}." for why, rules in not_probed.items()]
    remarks += _remarks(evidence)
    return Report(
        in_order,
        checked,
        unchecked,
        passed_over,
        evidence.skipped,
        list(muted),
        remarks,
        dequantised,
        failed,
        bool(evidence.training.worker),
        list(attempts_in(evidence.training)),
    )


def _remarks(evidence: Evidence) -> list[str]:
    if others := [log.training for log in evidence.run.logs if log.training and not log.is_superseded]:
        return [f"The curves of {listing(others, 3)} were searched only for NaN. Open one by itself to check it."]
    if evidence.training.log.curves and not (
        evidence.loss or evidence.fallback_losses or evidence.non_finite.is_lasting
    ):
        return ["No curve is named as a loss, so the curves were searched only for NaN."]
    saved, logged = evidence.run.listed_steps("train"), max(evidence.training.curve("loss"), default=0)
    if len(saved) != 1 or logged < saved[0] + _UNSAVED_STEPS or not evidence.training.worker:
        return []
    return [f"Tensors were saved only at step {saved[0]:,} of {logged:,}. To have later ones checked, save more often."]


def _in_its_training(finding: Finding, evidence: Evidence) -> Finding:
    if finding.mode is None and finding.step is not None and evidence.training.worker:
        finding = replace(finding, mode="train", worker=evidence.training.worker)
    finding = replace(finding, code=evidence.training.code_at(finding.source))
    if finding.kind == RuleKind.MECHANISM and finding.severity == "warning":
        finding = replace(finding, severity=evidence.learning.mechanism_severity)
    return finding


def subject_of(run: Run, finding: Finding) -> Tensor | None:
    """Return the tensor that a finding names, at its step or the next save, or None if it was never saved."""
    with suppress(TensorlibError):
        if finding.step is None or finding.step in run.listed_steps(finding.mode, finding.worker):
            return run.tensor(finding.name, finding.step, finding.mode, finding.worker)
    saves = run.history(finding.name, finding.mode, finding.worker)
    return next((tensor for tensor in saves if (tensor.step or 0) >= (finding.step or 0)), saves[-1] if saves else None)


def _location_of(run: Run, finding: Finding) -> Location:
    tensor = None if finding.rule == "unreadable" else subject_of(run, finding)
    if tensor is None or tensor.role is Role.LOSS or tensor.role.is_model_io:
        return Location()
    network = network_of(tensor)
    layers = frozenset([layer_name(tensor), *map(layer_of, finding.others)])
    positions = [network.positions[layer] for layer in layers if layer in network.layers] if network.order_known else []
    span, graph = (min(positions), max(positions)) if positions else None, traced_graph(run) if positions else None
    nodes = (
        [graph.node_of(tensor), *(graph.node_of_layer(layer_of(name)) for name in finding.others[:16])] if graph else []
    )
    return Location(layers, span, tensor.role, graph, tuple(nodes))


def exhibit_of(run: Run, finding: Finding) -> Exhibit | None:
    """Return the kind of figure that shows a finding from a recording's facts and samples, if it has one."""
    proof = RULES[finding.rule].proof
    if finding.exhibit:
        return cast(Exhibit, finding.exhibit)
    return proof.exhibit if isinstance(proof, Shown) and (finding.run or run.log().worker) else None


def proof_of(run: Run, finding: Finding) -> tuple[Proof, Tensor | None] | None:
    """Return the figure and the tensor that show a finding, or None if nothing can be drawn."""
    tensor, logged = subject_of(run, finding), run.logged_names()
    proof = RULES[finding.rule].proof(finding, tensor) if tensor else Proof("curve", curve=finding.name)
    if proof.figure == "curve":
        usual = run.log(finding.worker).own_name("train", proof.curve)
        names = f"{finding.run}/{proof.curve}", proof.curve, finding.name, usual, "loss"
        shown = [name for name in names if name in logged]
        if shown and finding.rule != "unreadable":
            return replace(proof, curve=shown[0]), tensor
        proof = Proof("over-steps")
    if tensor is None:
        return None
    return proofs.drawable(proof, tensor, len(run.history(finding.name, finding.mode, finding.worker))), tensor
