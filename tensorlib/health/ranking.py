"""Puts the likeliest cause first, and points each effect at it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tensorlib.health.finding import BASES, EXACT, REMAINING, Finding
from tensorlib.health.rule import RuleKind
from tensorlib.health.rulebook import RULES

SEVERITIES = ("error", "warning", "note")
_FIRST_STEPS = 8  # Some mistakes take a few steps to show, and are there from the start all the same.


@dataclass(frozen=True)
class Place:
    """Where in the network a finding lies. One about the loss or the whole training has no layers."""

    layers: frozenset[str] = frozenset()
    span: tuple[int, int] | None = None  # Its first and last layer in the order of computation, where that is known.
    is_of_gradients: bool = False


def ranked(findings: list[Finding], place_of: Callable[[Finding], Place]) -> list[Finding]:
    if any(one.severity != "note" and one.kind != RuleKind.OUTCOME and one.basis != REMAINING for one in findings):
        findings = [finding for finding in findings if finding.basis != REMAINING]
    ordered = sorted(findings, key=_precedence)
    places = [place_of(finding) for finding in ordered]
    parents: dict[int, int] = {}

    def root_of(at: int) -> int:
        while at in parents:
            at = parents[at]
        return at

    by_rule: dict[str, list[int]] = {}
    for at, finding in enumerate(ordered):
        by_rule.setdefault(finding.rule, []).append(at)
    in_layer = {(one.rule, layer): at for at, one in reversed(list(enumerate(ordered))) for layer in places[at].layers}
    for at, finding in reversed(list(enumerate(ordered))):
        declared = RULES[finding.rule]
        near = [in_layer.get((rule, layer)) for rule in declared.explained_in_layer_by for layer in places[at].layers]
        causes = [one for one in near if one is not None and _is_in_time(ordered[one], finding)]
        further = (one for rule, own in by_rule.items() if finding.rule in RULES[rule].explains for one in own[:50])
        causes += sorted(one for one in further if _explains(ordered[one], finding, places[one], places[at]))
        # Of two that could explain each other, the later gives way.
        if (cause := next((one for one in causes if root_of(one) != at), None)) is not None:
            parents[at] = cause
    families: dict[int, list[Finding]] = {at: [one] for at, one in enumerate(ordered) if at not in parents}
    for at in sorted(parents):
        families[root_of(at)].append(ordered[at])
    flat: list[Finding] = []
    for head, *effects in sorted(families.values(), key=lambda family: min(map(_gravity, family))):
        at = len(flat)
        flat += [head, *(replace(effect, cause=at) for effect in sorted(effects, key=_gravity))]
    return flat


def _gravity(finding: Finding) -> int:
    return SEVERITIES.index(finding.severity)


def _onset(finding: Finding) -> int:
    return max(finding.step or 0, _FIRST_STEPS)


def _precedence(finding: Finding) -> tuple[int, ...]:
    is_cause = finding.kind == RuleKind.CAUSE
    basis = BASES.index(finding.basis) if is_cause else len(BASES)
    onset = 0 if finding.severity == "note" else _onset(finding) if is_cause else finding.step or 0
    return finding.severity == "note", basis, onset, RULES[finding.rule].priority


def _is_in_time(cause: Finding, effect: Finding) -> bool:
    onset = _onset if cause.kind == RuleKind.CAUSE else lambda finding: finding.step or 0
    return RULES[effect.rule].shows_before_its_cause or onset(cause) <= onset(effect)


def _explains(cause: Finding, effect: Finding, its_place: Place, effects_place: Place) -> bool:
    if cause is effect or cause.severity == "note" or not _is_in_time(cause, effect):
        return False
    is_sure = effect.basis == EXACT and effect.rule not in RULES[cause.rule].accounts_for
    if effect.kind == RuleKind.CAUSE and (effect.severity == "note" or is_sure):
        return False
    if not RULES[cause.rule].is_local or not effects_place.layers or its_place.layers & effects_place.layers:
        return True
    if its_place.span is None or effects_place.span is None:
        return False
    # A layer that passes nothing on starves the gradients on both sides of it.
    return effects_place.is_of_gradients or its_place.span[0] <= effects_place.span[0]


def folded(findings: list[Finding]) -> list[tuple[Finding, list[Finding]]]:
    """Each cause with its effects, for display."""
    effects: dict[int | None, list[Finding]] = {}
    for finding in findings:
        effects.setdefault(finding.cause, []).append(finding)
    return [(finding, effects.get(at, [])) for at, finding in enumerate(findings) if finding.cause is None]
