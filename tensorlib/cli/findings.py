"""What `check` and `test` share: their flags for the rules, their report as text or JSON, and their exit status."""

from argparse import Namespace
from collections import Counter
from dataclasses import asdict
from itertools import groupby
from typing import Any

from tensorlib.cli.output import as_json, say, warn_of
from tensorlib.core.run import Run
from tensorlib.core.selection import Thresholds
from tensorlib.core.text import plural
from tensorlib.health.checking import Report
from tensorlib.health.finding import SEVERITIES, Finding
from tensorlib.health.ranking import folded
from tensorlib.health.rulebook import checked_rule_ids, checked_thresholds
from tensorlib.health.verdict import Verdict, verdict_of

_MOST_EFFECTS, _MOST_NOTES = 5, 3


def limits_and_muted(options: Namespace) -> tuple[Thresholds, tuple[str, ...]]:
    limits = checked_thresholds(dict(options.set))
    muted = checked_rule_ids(rule for listed in options.mute for rule in listed.split(","))
    return limits, muted


def exit_status(report: Report, fail_on: str) -> int:
    failing = SEVERITIES[: SEVERITIES.index(fail_on) + 1]
    return 1 if any(finding.severity in failing for finding in report.findings) else 2 if report.failed else 0


def report_as_json(report: Report, run: Run | None) -> dict[str, Any]:
    verdict = verdict_of(report)
    return {
        "verdict": str(verdict),
        "headline": verdict.headline,
        "stages": {stage.stage.value: stage.status for stage in verdict.stages},
        "findings": [asdict(finding) for finding in report.findings],
        "checked": report.checked,
        "unchecked": report.unchecked,
        "experiments": [attempt._asdict() for attempt in report.experiments],
        "passed_over": report.passed_over,
        "muted": report.muted,
        "skipped": as_json(report.skipped),
        "without_tensors": as_json(run.without_tensors if run else []),
        "notes": run.notes if run else [],
    }


def print_findings(report: Report) -> None:
    verdict = verdict_of(report)
    for line in [verdict.headline, *verdict.details] if report.findings else [str(verdict)]:
        say(line)
    advised = set()
    # A test's checklist stays short. Notes on the network's insides are left to `check` and the app.
    hidden = ("note", "mechanism") if report.experiments else None

    def is_shown(finding: Finding) -> bool:
        return (finding.severity, finding.kind) != hidden

    families, seen = [family for family in folded(report.findings) if is_shown(family[0])], Counter[str]()
    notes = Counter(cause.rule for cause, _ in families if cause.severity == "note")
    if left_out := sum(not is_shown(finding) for finding in report.findings):
        say(f"Not shown: {plural(left_out, 'note')} on the network's insides. `tensorloupe check` prints those.")
    for cause, all_effects in families:
        effects = list(filter(is_shown, all_effects))
        seen[cause.rule] += cause.severity == "note"
        if seen[cause.rule] > _MOST_NOTES and notes[cause.rule] > _MOST_NOTES + 1:
            if seen[cause.rule] == _MOST_NOTES + 1:
                say(f"note    {cause.rule}: {notes[cause.rule] - _MOST_NOTES:,} more of this kind; --json lists them")
            continue
        say(f"{cause.severity:8}{cause.rule}: {cause.message}")
        for line in (cause.code or "").splitlines():
            say(f"        {line}")
        if cause.advice not in advised:
            say(f"        {cause.advice}")
        advised.add(cause.advice)
        for effect in effects[:_MOST_EFFECTS]:
            say(f"        > {effect.severity} {effect.rule}: {effect.message}")
        if len(effects) > _MOST_EFFECTS:
            say(f"        > and {len(effects) - _MOST_EFFECTS:,} more effects; --json lists them")
    say("")
    _print_checklist(report, verdict) if report.experiments else _print_stages(verdict)
    warn_of(report.skipped)


def _print_stages(verdict: Verdict) -> None:
    for stage in verdict.stages:
        if stage.status != "not seen":
            say(f"{stage.stage:13}{stage.status:10}{stage.text}")
    unseen = [stage for stage in verdict.stages if stage.status == "not seen"]
    for way, stages in groupby(unseen, lambda stage: stage.way_to_see):
        say(f"Not seen: {', '.join(stage.stage for stage in stages)}. {way}")


def _print_checklist(report: Report, verdict: Verdict) -> None:
    for stage in verdict.stages:
        say(f"{stage.stage:13}{stage.status:10}{stage.text}")
        for attempt in (attempt for attempt in report.experiments if attempt.stage == stage.stage):
            say(f"{'':13}{'tried' if attempt.is_done else 'untested':10}{attempt.text}")
