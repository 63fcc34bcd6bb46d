"""Puts the likeliest cause first, and points each effect at it."""

from collections.abc import Callable
from dataclasses import replace

from tensorlib.model import Finding

SEVERITIES = ("error", "warning", "note")

_NO_GRADIENT = ("all-zero", "vanishing-gradient")
_STARVED = {*_NO_GRADIENT, "update-ratio", "loss-stalled", "precision"}
_BLOWN_UP = {"loss-diverged", "exploding-gradient", "update-ratio", "dead-units", "saturated", "outliers", "low-rank"}
_BLOWN_UP |= {"duplicate-channels", "dead-channels", "overfit", *_STARVED}
# What each rule's fault can bring about later on. At the same step, the rule listed first is taken for the cause.
EFFECTS: dict[str, set[str]] = {
    "non-finite": set(),
    "input-scale": {"input-scale", *_BLOWN_UP},
    "loss-diverged": {"non-finite", *_BLOWN_UP},
    "exploding-gradient": {"non-finite", *_BLOWN_UP},
    "dead-channels": {"dead-units", "all-zero", "low-rank"},
    "saturated": {"saturated", *_STARVED},
    "dead-units": {"dead-units", *_STARVED},
    "all-zero": _STARVED,
    "vanishing-gradient": _STARVED,
    "update-ratio": _BLOWN_UP,
    "frozen": {"loss-stalled"},
    "overfit": set(),
    "loss-stalled": set(),
    "precision": set(),
    "duplicate-channels": set(),
    "outliers": set(),
    "low-rank": set(),
}
# Batch norm divides a dead channel's gradient by the root of its tiny variance.
_CAUSES_IN_LAYER = {
    "frozen": _NO_GRADIENT,
    "exploding-gradient": ("dead-channels",),
    "duplicate-channels": ("low-rank",),
}
_PRIORITY = {rule: at for at, rule in enumerate(EFFECTS)}


def ranked(findings: list[Finding], layer_of: Callable[[Finding], str]) -> list[Finding]:
    in_time = sorted(findings, key=lambda finding: (finding.step or 0, _priority(finding)))
    in_layer = {(finding.rule, layer_of(finding)): at for at, finding in reversed(list(enumerate(in_time)))}
    families: list[list[Finding]] = []
    family_of: dict[int, list[Finding]] = {}
    first_of_rule: dict[str, list[Finding]] = {}
    attached: list[tuple[Finding, int]] = []
    for at, finding in enumerate(in_time):
        near = [in_layer.get((rule, layer_of(finding))) for rule in _CAUSES_IN_LAYER.get(finding.rule, ())]
        # A weight is frozen from the last step at which it still moved, which is before its cause shows.
        near_causes = [
            cause
            for cause in near
            if cause is not None and (finding.rule == "frozen" or (in_time[cause].step or 0) <= (finding.step or 0))
        ]
        if near_causes:
            attached.append((finding, near_causes[0]))
            continue
        family = next((own for rule, own in first_of_rule.items() if finding.rule in EFFECTS.get(rule, ())), None)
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
    return _PRIORITY.get(finding.rule, len(_PRIORITY))


def folded(findings: list[Finding]) -> list[tuple[Finding, list[Finding]]]:
    """Each cause with its effects, for display."""
    effects: dict[int | None, list[Finding]] = {}
    for finding in findings:
        effects.setdefault(finding.cause, []).append(finding)
    return [(finding, effects.get(at, [])) for at, finding in enumerate(findings) if finding.cause is None]
