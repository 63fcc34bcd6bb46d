"""Detects trained weights that are used in a model which is built differently."""

from collections.abc import Iterator

from tensorlib.core.text import at_line
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT
from tensorlib.health.measurement import Measurement
from tensorlib.health.rule import RuleKind, rule, warning
from tensorlib.health.tensor_statistics import MissingData


@rule(
    "model-mismatch",
    RuleKind.CAUSE,
    "the weights are loaded into a model that is built differently",
    signal="settings",
    proof=proofs.Shown("differences"),
)
def model_mismatch(evidence: Evidence) -> Iterator[Measurement]:
    """Count the settings in which the trained model's layers differ from those of a copy with its weights.

    The trained weights are used in a model whose layers have other settings, such as `batch_first`, an `eps` or an
    activation. It is a note if that model scores well. It needs a recording.
    """
    uses = [
        event.source
        for _, event in evidence.training.weights_history
        if event.use == "evaluated" and not event.is_trained_model
        if any(group.is_trained and group.origin and group.origin.step is not None for group in event.groups)
    ]
    if not uses:
        raise MissingData("a recording in which the trained weights are used in another model")
    for step, differences in evidence.training.noted(lambda facts: facts.differences):
        first = max(differences, key=lambda difference: difference.is_from_a_library)
        if first.source not in uses:
            continue
        tests = [test for test in evidence.samples.evaluated if test.last.source == first.source]
        harms = [evidence.samples.does_far_worse(test) for test in tests if test.last.loss is not None]
        # A script's own attribute may be a counter, so only a bad score shows that it matters.
        is_harmful = any(harms) if harms else first.is_from_a_library
        finding = warning(
            "loss",
            step,
            f"The model that is used{at_line(first.source)} has the trained weights, and is built differently: "
            f"{'.'.join(filter(None, [first.layer, first.setting]))} is {first.used}, and was {first.trained} in "
            "training.",
            "Build both with one function and one configuration. A state dict holds no settings.",
            "warning" if is_harmful else "note",
            basis=EXACT,
            source=first.source,
        )
        yield Measurement(len(differences), finding)
        return
