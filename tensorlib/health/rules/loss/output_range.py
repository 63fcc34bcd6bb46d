"""Finds a last activation whose range doesn't hold the values that the model is to give."""

import math
from itertools import pairwise, permutations

import numpy as np

from tensorlib.core.facts import LossPath
from tensorlib.core.text import number
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT
from tensorlib.health.measurement import Measurement
from tensorlib.health.rule import warning
from tensorlib.health.rules.loss.paths import REARRANGING, judged_by_graph, line_of
from tensorlib.health.training import DISTANCES

_RANGES = {"sigmoid": (0, 1), "softmax": (0, 1), "tanh": (-1, 1), "relu": (0, math.inf)}
_BEYOND_REACH = 0.2  # Noise may take targets this share of their range past the output's.
_LEAST_GENERATED = 1  # A single value is a discriminator's own verdict.


def _last_activation(path: LossPath) -> str:
    """Return the bounded function whose output a distance compares with the targets."""
    pairs = pairwise(node.operation for node in path if node.operation not in REARRANGING)
    return next((earlier for later, earlier in pairs if later in DISTANCES and earlier in _RANGES), "")


def of_a_regression(evidence: Evidence) -> Measurement | None:
    targets = [target for _, target in evidence.targets if target.kind in ("squares", "distances") and target.chance]
    match = judged_by_graph(evidence, _last_activation)
    if match is None or not targets or any(batch.terms > 1 for _, batch in evidence.batches):
        return None
    step, path, function, _ = match
    (least, most), low, high = _RANGES[function], *np.median([(target.min, target.max) for target in targets], 0)
    if max(least - low, high - most) <= _BEYOND_REACH * (high - low):
        return None
    finding = warning(
        "loss",
        step,
        f"The targets run from {number(low, 3)} to {number(high, 3)}, and the output comes from a {function}, which "
        f"can't go {f'below {least}' if least - low > high - most else f'above {most}'}.",
        f"Remove the last {function}, or scale the targets into its range.",
        basis=EXACT,
        source=line_of(path),
        evidence={"min": low, "max": high},
    )
    return Measurement(match.share, finding)


def of_a_generator(evidence: Evidence) -> Measurement | None:
    """A discriminator's first input is mostly the real data, which has the shape of the generator's output."""
    passes = evidence.training.by_module(lambda facts: facts.operations) if evidence.training.is_adversarial else []
    for (step, name, generator), (_, _, discriminator) in permutations(passes, 2):
        function, real = generator.output_function, discriminator.input
        if (
            function
            and real
            and real.is_measured
            and math.prod(real.shape[1:]) == math.prod(generator.output_shape[1:]) > _LEAST_GENERATED
        ):
            least, most = _RANGES[function]
            if max(least - real.min, real.max - most) > _BEYOND_REACH * (real.max - real.min) > 0:
                finding = warning(
                    "loss",
                    step,
                    f"The real samples run from {number(real.min, 3)} to {number(real.max, 3)}, and the output of "
                    f"{name} comes from a {function}, which stays between {least} and {most}. That tells them apart.",
                    f"Scale the data to that range, or remove the last {function}.",
                    basis=EXACT,
                    evidence={"min": real.min, "max": real.max},
                )
                return Measurement(1, finding)
    return None
