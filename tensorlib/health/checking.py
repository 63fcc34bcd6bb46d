"""Runs the rules."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from tensorlib.core.data import Progress, no_progress
from tensorlib.core.entry import Skipped
from tensorlib.core.errors import TensorlibError
from tensorlib.core.run import Run
from tensorlib.core.selection import Thresholds
from tensorlib.core.tensor import Tensor
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence, LacksData
from tensorlib.health.finding import Finding
from tensorlib.health.proofs import Proof
from tensorlib.health.ranking import ranked
from tensorlib.health.rule import PassedOver
from tensorlib.health.rulebook import RULES, checked_rule_ids, checked_thresholds
from tensorlib.semantics.network import layer_name
from tensorlib.sources.opening import as_run


@dataclass(frozen=True)
class Report:
    findings: list[Finding]
    checked: list[str]
    unchecked: dict[str, str]  # Each rule that couldn't run, and what it needs.
    passed_over: list[str]
    skipped: list[Skipped]


def check(run: Run, *, thresholds: Mapping[str, float] | None = None, mute: Iterable[str] = ()) -> list[Finding]:
    """Everything that the rules find, with the likeliest cause first."""
    muted = checked_rule_ids([mute] if isinstance(mute, str) else mute)
    return examine(as_run(run), checked_thresholds(thresholds or {}), muted).findings


def examine(run: Run, limits: Thresholds, muted: Sequence[str] = (), progress: Progress = no_progress) -> Report:
    # Reading every tensor once is about half of the work.
    evidence = Evidence.gathered(run, limits, lambda done, total: progress(500 * done // total, 1000))
    findings: list[Finding] = []
    passed_over: list[str] = []
    checked, unchecked = [], {}
    for at, one in enumerate(RULES.values()):
        progress(500 + 500 * at // len(RULES), 1000)
        if one.id in muted:
            continue
        try:
            results = list(one.find(evidence))
        except LacksData as lack:
            unchecked[one.id] = f"needs {lack}"
        except TensorlibError as error:
            unchecked[one.id] = str(error)
        else:
            checked.append(one.id)
            findings += [replace(r, rule=one.id, advice=one.advice) for r in results if isinstance(r, Finding)]
            passed_over += [result.what for result in results if isinstance(result, PassedOver)]
    in_order = ranked(findings, lambda finding: layer_name(subject_of(run, finding)))
    return Report(in_order, checked, unchecked, passed_over, [*run.skipped, *evidence.unreadable])


def subject_of(run: Run, finding: Finding) -> Tensor:
    return run.tensor(finding.name, finding.step, finding.mode, finding.worker)


def proof_of(run: Run, finding: Finding) -> Proof:
    tensor = subject_of(run, finding)
    saves = len(run.history(finding.name, finding.mode, finding.worker))
    return proofs.drawable(RULES[finding.rule].proof(finding, tensor), tensor, saves)
