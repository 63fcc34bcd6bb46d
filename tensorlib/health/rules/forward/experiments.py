"""Judges what `tensorloupe test` measured by running the model on changed inputs."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tensorlib.core.facts import Experiments
from tensorlib.core.text import at_line, listing, number, plural
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import BASES, EXACT, Finding
from tensorlib.health.measurement import Measurement
from tensorlib.health.rule import warning

_ON_PURPOSE = re.compile(r"(training\s*=|,)\s*True")


def _experiments(evidence: Evidence) -> list[Experiments]:
    return list(evidence.training.dry_run.experiments.values())


def _finding(evidence: Evidence, message: str, advice: str, is_harmful: bool, /, **details: Any) -> Finding:
    step, severity = evidence.training.audits[0].step, "warning" if is_harmful else "note"
    return warning("loss", step, message, advice, severity, basis=EXACT, exhibit="experiments", **details)


def _percent(share: float) -> str:
    return f"{number(100 * share, 2)}%"


def unrepeatable(evidence: Evidence) -> Iterator[Measurement]:
    for found in (found for found in _experiments(evidence) if found.repeat.change):
        repeat, source = found.repeat, found.source
        differ = f"Two evaluations of one input differ by {_percent(repeat.change)}"
        if repeat.dropout:
            source = repeat.dropout.source
            message = f"{differ}, as a dropout of {repeat.dropout.p:g}{at_line(source)} stays on in eval mode."
            advice = "Pass training=self.training to a functional dropout, or a dropout_p of 0 when evaluating."
        elif repeat.keeps_state:
            message = f"{differ}, as the model{at_line(source)} keeps a state between passes."
            advice = "Unless each batch continues the one before, reset that state for each."
        else:
            message = f"{differ}, as the model{at_line(source)} draws random numbers in eval mode."
            advice = "Unless it samples on purpose, add the noise only while self.training is true."
        is_a_slip = repeat.dropout is not None and not _ON_PURPOSE.search(evidence.training.line_at(source))
        finding = _finding(evidence, message, advice, is_a_slip, source=source, evidence={"change": repeat.change})
        yield Measurement(1, finding)


def changed_by_padding(evidence: Evidence, limit: float) -> Iterator[Measurement]:
    for found in _experiments(evidence):
        if (effect := found.padding) is None:
            continue
        finding = _finding(
            evidence,
            f"The output for a row of {plural(effect.length, 'token')}{at_line(found.source)} changes when it is "
            f"padded to {effect.padded_length:,}, by {_percent(effect.change)} of how much the rows' outputs differ.",
            "Pad on the right, or pass position_ids that skip the padding."
            if effect.is_on_the_left
            else "Check that the mask reaches every attention, the right way round, and pool by it.",
            # A model that isn't told of its padding learns to live with it.
            effect.is_told,
            source=found.source,
            evidence={"change": effect.change},
        )
        yield Measurement(effect.change, finding, limit)


def unread_inputs(evidence: Evidence) -> Iterator[Measurement]:
    for found in _experiments(evidence):
        if unread := [effect.name for effect in found.inputs if not effect.is_read]:
            finding = _finding(
                evidence,
                f"No output of the model{at_line(found.source)} changes when each sample is given another's "
                f"{listing(unread, 3)}.",
                "Follow that input through forward: look for an overwritten result, or a layer that is all zero.",
                True,
                source=found.source,
                evidence={"change": 0},
            )
            # A model that reads none of its inputs may have died during the steps, of another cause.
            if len(unread) == len(found.inputs):
                finding = replace(finding, basis=BASES[-1], step=evidence.training.dry_run.steps - 1)
            yield Measurement(len(unread) / len(found.inputs), finding)


def lost_in_a_round_trip(evidence: Evidence) -> Iterator[Measurement]:
    for found in _experiments(evidence):
        if (trip := found.round_trip) and trip.change:
            lacking = f": it lacks {listing(trip.lost, 3)}" if trip.lost else ""
            finding = _finding(
                evidence,
                f"After a round trip through its state dict, the model's output is off by {_percent(trip.change)}"
                f"{lacking}.",
                "Keep layers in an nn.ModuleList, and other tensors with register_buffer.",
                trip.is_saved_so,
                source=trip.source or found.source,
                evidence={"change": trip.change},
            )
            yield Measurement(min(trip.change, 1), finding)
