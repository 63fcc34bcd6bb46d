"""Says what is wrong with a model."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from tensorlib.health import rules as rules
from tensorlib.health.evidence import RULES, Evidence, LacksData
from tensorlib.health.ranking import ranked
from tensorlib.health.thresholds import Thresholds
from tensorlib.model import Finding, Progress, Skipped, TensorlibError, no_progress
from tensorlib.run import Run
from tensorlib.sources import as_run


@dataclass(frozen=True)
class Report:
    findings: list[Finding]
    checked: list[str]
    unchecked: dict[str, str]  # Each rule that couldn't run, and what it needs.
    left_out: list[str]
    skipped: list[Skipped]


def check(run: Run, *, thresholds: Mapping[str, float] | None = None, mute: Iterable[str] = ()) -> list[Finding]:
    """Everything that the rules find, with the likeliest cause first."""
    return examine(
        as_run(run), Thresholds.of(thresholds or {}), [mute] if isinstance(mute, str) else list(mute)
    ).findings


def examine(run: Run, limits: Thresholds, mute: Iterable[str] = (), progress: Progress = no_progress) -> Report:
    muted = set(mute)
    if unknown := muted - RULES.keys():
        raise TensorlibError(f"There is no rule {min(unknown)!r}. Choose from {', '.join(RULES)}.")
    # Reading every tensor once is about half of the work.
    evidence = Evidence(run, limits, lambda done, total: progress(500 * done // total, 1000))
    findings: list[Finding] = []
    checked, unchecked = [], {}
    # non-finite goes first, muted or not: it tells the others from which step on to keep silent.
    for at, rule in enumerate(sorted(RULES.values(), key=lambda rule: rule.id != "non-finite")):
        progress(500 + 500 * at // len(RULES), 1000)
        try:
            fresh = list(rule.find(evidence)) if rule.id not in muted or rule.id == "non-finite" else []
        except LacksData as lack:
            unchecked[rule.id] = f"needs {lack}"
        except TensorlibError as error:
            unchecked[rule.id] = str(error)
        else:
            if rule.id not in muted:
                checked.append(rule.id)
                findings += [replace(finding, rule=rule.id, advice=rule.advice) for finding in fresh]
    in_order = ranked(findings, lambda finding: run.tensor(finding.name, finding.step).layer)
    return Report(in_order, checked, unchecked, evidence.left_out, run.skipped + evidence.unreadable)
