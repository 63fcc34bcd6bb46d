"""Puts the likeliest cause first, and points each effect at it."""

from collections.abc import Callable
from dataclasses import replace

from tensorlib.health.finding import Finding
from tensorlib.health.rulebook import RULES

SEVERITIES = ("error", "warning", "note")


def ranked(findings: list[Finding], layer_of: Callable[[Finding], str]) -> list[Finding]:
    in_time = sorted(findings, key=lambda finding: (finding.step or 0, _priority(finding)))
    in_layer = {(finding.rule, layer_of(finding)): at for at, finding in reversed(list(enumerate(in_time)))}
    families: list[list[Finding]] = []
    family_of: dict[int, list[Finding]] = {}
    first_of_rule: dict[str, list[Finding]] = {}
    attached: list[tuple[Finding, int]] = []
    for at, finding in enumerate(in_time):
        declared = RULES[finding.rule]
        near = [in_layer.get((other, layer_of(finding))) for other in declared.explained_in_layer_by]
        near_causes = [
            cause
            for cause in near
            if cause is not None
            and (declared.shows_before_its_cause or (in_time[cause].step or 0) <= (finding.step or 0))
        ]
        if near_causes:
            attached.append((finding, near_causes[0]))
            continue
        family = next((own for other, own in first_of_rule.items() if finding.rule in RULES[other].explains), None)
        if family is None or (finding.rule == "non-finite" and finding.severity == "note"):
            families.append(family := [])
        family.append(finding)
        family_of[at] = family
        if finding.severity != "note":
            first_of_rule.setdefault(finding.rule, family)
    for finding, cause_at in attached:
        family_of[cause_at].append(finding)
    families.sort(key=lambda family: (min(SEVERITIES.index(f.severity) for f in family), _priority(family[0])))
    flat: list[Finding] = []
    for cause, *effects in families:
        at = len(flat)
        effects.sort(key=lambda effect: SEVERITIES.index(effect.severity))
        flat += [cause, *(replace(effect, cause=at) for effect in effects)]
    return flat


def _priority(finding: Finding) -> int:
    return RULES[finding.rule].priority


def folded(findings: list[Finding]) -> list[tuple[Finding, list[Finding]]]:
    """Each cause with its effects, for display."""
    effects: dict[int | None, list[Finding]] = {}
    for finding in findings:
        effects.setdefault(finding.cause, []).append(finding)
    return [(finding, effects.get(at, [])) for at, finding in enumerate(findings) if finding.cause is None]
