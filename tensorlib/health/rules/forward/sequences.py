"""Detects a model that can't see a sequence's content, or its order."""

from collections.abc import Iterator

from tensorlib.core.text import at_line, plural
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT
from tensorlib.health.measurement import Measurement
from tensorlib.health.outcome import Outcome
from tensorlib.health.rule import RuleKind, rule, warning
from tensorlib.health.rules.forward import experiments
from tensorlib.health.rules.forward.batch_mixing import output_name
from tensorlib.health.tensor_statistics import RECORDING, MissingData

_SEQUENCES = f"{RECORDING} of a model of sequences that could be probed"


@rule(
    "unread-input",
    RuleKind.CAUSE,
    "the output ignores an input, or most of one",
    signal="unread_share",
    proof=proofs.Shown("reading"),
)
def unread_input(evidence: Evidence) -> Iterator[Measurement]:
    """Measure the share of the inputs, or of a sequence's positions, that the output doesn't depend on.

    In a test, an input changes no output. Or the one output for a sequence has a gradient at half of its real positions
    or fewer, in one piece or two. It is a note if it reads several, and the model learns. It needs a recording.
    """
    if unread := next(experiments.unread_inputs(evidence), None):
        yield unread
        return
    if not (
        evidence.training.readings or any(found.inputs for found in evidence.training.dry_run.experiments.values())
    ):
        raise MissingData(_SEQUENCES)
    for step, source, reading in evidence.training.readings:
        # A branch that starts at zero reads nothing at the first step.
        if not reading.is_partial or step == evidence.training.audits[0].step:
            continue
        spans = [f"{first:,}" if first == last else f"{first:,} to {last:,}" for first, last in reading.spans]
        where = f" ({' and '.join(spans)})" if spans else ""
        finding = warning(
            output_name(evidence),
            evidence.training.audits[0].step,
            f"The output for a sequence{at_line(source)} depends on only {reading.read:,} of its "
            f"{plural(reading.length, 'position')}{where}{', and on its padding' if reading.padding_share else ''}.",
            "Check that the mask is the right argument, and the right way round: torch's layers take True for padding. "
            "In a recurrent or a causal model, only the last state has seen everything.",
            # A window of attention, or a short memory, may be enough for the task.
            "warning" if reading.read < 2 or evidence.outcome <= Outcome.POOR else "note",
            basis=EXACT,
            source=source,
            evidence={"read": reading.read, "length": reading.length},
        )
        yield Measurement(1 - reading.read / reading.length, finding)
        return


@rule(
    "position-encoding",
    RuleKind.CAUSE,
    "positions are encoded along the batch",
    signal="positions",
    proof=proofs.Shown("position-table"),
)
def position_encoding(evidence: Evidence) -> Iterator[Measurement]:
    """Count the positions of a sample that get one and the same row of a table of positions.

    A table of the model's is added with one row for each sample, rather than for each position. It needs a recording.
    """
    probes = [probe for _, _, probe in evidence.training.by_module(lambda facts: facts.dependence)]
    if not any(probe.position_table for probe in probes):
        raise MissingData(f"{_SEQUENCES}, with a table of positions")
    for probe in probes:
        batch_sizes = {mixing.others + 1 for mixing in probe.mixing if not mixing.affected}
        if (table := probe.position_table) and batch_sizes == {table.rows} != {table.repeats}:
            finding = warning(
                output_name(evidence),
                evidence.training.audits[0].step,
                f"The table that is added{at_line(table.source)} gives one row to each of the batch's "
                f"{plural(table.rows, 'sample')}, so all {table.repeats:,} positions of a sample get the same one.",
                "Slice the table by the sequence's length, and add it along that axis. See whether the batch is first.",
                basis=EXACT,
                source=table.source,
                evidence={"rows": table.rows},
            )
            yield Measurement(table.repeats, finding)
            return
