"""Detects a loss function that is given another kind of output than it expects."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from tensorlib.core.facts import LossOperation, LossPath
from tensorlib.core.text import at_line
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT
from tensorlib.health.measurement import Measurement
from tensorlib.health.rule import RuleKind, rule, warning
from tensorlib.health.rules.loss import output_range
from tensorlib.health.rules.loss.paths import (
    LINEAR_OPERATIONS,
    REARRANGING,
    Match,
    judged_by_graph,
    judged_by_values,
    line_of,
)

_TAKING_LOGITS = ("log_softmax", "softmax", "logsumexp")
_TARGET_SELECTING = ("nll_loss", "gather", "index", "mul", "binary_cross_entropy", "log_softmax")
_SEVERAL_CLASSES = 1.1  # For each sample, on average.
_KL_DIV_PATTERN = (("sub", -1), ("mul", 1))
# Each mistake has a description and a fix.
_INPUT_MISTAKES = {
    "softmax": ("is given probabilities, and applies softmax to them again", "Give it the logits: remove the softmax"),
    "sigmoid": ("wants logits, and is given a sigmoid's output, which is between 0 and 1", "Remove the sigmoid"),
    "relu": ("wants logits, and is given a ReLU's output, which is never negative", "Remove the last ReLU"),
    "sigmoid twice": (
        "is given probabilities, and applies a sigmoid to them again",
        "Give it the logits: remove the sigmoid",
    ),
    "one class": (
        "is given a softmax over a single value, which is always 1",
        "Use a sigmoid, or an output for each class",
    ),
    "no log": ("wants log-probabilities, and is given other values", "Give it the log_softmax of the logits"),
    "over the batch": (
        "is given a softmax over another axis than the classes",
        "Take it over the classes: change the softmax's dim",
    ),
    "view": (
        "is given scores that a view has scrambled, since it doesn't move the axis of the classes",
        "Move that axis with permute or transpose",
    ),
    "overlap": (
        "is a ratio of overlaps, as Dice is, and is given logits, which aren't between 0 and 1",
        "Apply a sigmoid or a softmax first",
    ),
    "swapped": ("is given the targets first, and the model's output second", "Swap the two arguments"),
    "several classes": (
        "takes a softmax, which can favour only one class, and samples have several",
        "Use binary_cross_entropy_with_logits",
    ),
}


def _is_over_the_batch(path: LossPath) -> bool:
    for index, node in enumerate(path):
        above, shape = [parent.operation for parent in path[:index]], node.shape
        if "softmax" not in node.operation or len(shape) < 2 or set(above) & set(REARRANGING):
            continue
        # A square matrix of similarities is rightly normalised both ways.
        if node.dim == 0 and (
            above[-1:] == ["nll_loss"] or (shape[0] != shape[1] and set(above) & set(_TARGET_SELECTING))
        ):
            return True
    return False


def _misses_the_labels(path: LossPath) -> bool:
    """CTC wants the labels on the last axis, and its input may have been transposed since the softmax."""
    nodes = [node for node in path if node.operation not in REARRANGING]
    return any(
        later.operation == "ctc_loss"
        and earlier.operation == "log_softmax"
        and earlier.dim is not None
        and earlier.shape[earlier.dim] != path[path.index(later) + 1].shape[-1]
        for later, earlier in pairwise(nodes)
    )


def _is_an_overlap_of_logits(path: LossPath) -> bool:
    """The sum of a layer's output under a mask is divided by something that also depends on that output."""
    *above, product, layer = [LossOperation("", [])] * 2 + [node for node in path if node.operation not in REARRANGING]
    is_masked = (product.operation, product.sign, product.has_one_grad_input) == ("mul", 1, True) and len(
        product.shape
    ) > 0
    is_a_ratio = any(node.operation == "div" and not (node.has_one_grad_input or node.operand) for node in above)
    return is_masked and is_a_ratio and above[-1].operation == "sum" and layer.operation in LINEAR_OPERATIONS


def _wrong_input(path: LossPath) -> str:
    if _is_over_the_batch(path) or _misses_the_labels(path):
        return "over the batch"
    if path[-1].operation == "view" and path[-1].dim is not None:
        return "view"
    if any(
        node.operation.startswith("binary_cross_entropy") and node.operand and node.has_one_grad_input for node in path
    ):
        return "swapped"
    if _is_an_overlap_of_logits(path):
        return "overlap"
    if any("softmax" in node.operation and node.dim is not None and node.shape[node.dim :][:1] == [1] for node in path):
        return "one class"
    nodes = [node for node in path if node.operation not in REARRANGING]
    for later, earlier in pairwise(nodes):
        consumer, producer = later.operation, earlier.operation
        if consumer in _TAKING_LOGITS and producer in ("softmax", "sigmoid", "relu"):
            return str(producer)
        if consumer in ("binary_cross_entropy_with_logits", "sigmoid", "log_sigmoid") and producer in (
            "sigmoid",
            "relu",
        ):
            return "sigmoid twice" if producer == "sigmoid" else "relu"
    return ""


def _missing_log(evidence: Evidence) -> Match | None:
    """Whatever lies between the last layer and a negative log-likelihood, one part of it must be a logarithm."""
    for step, paths in evidence.training.loss_paths:
        nll_paths = [path for path in paths if any(node.operation in ("nll_loss", "ctc_loss") for node in path)]
        # kl_div leaves only a difference and a product, and goes below zero only if it isn't given logarithms.
        if evidence.loss and evidence.loss.late < 0 and not evidence.loss.has_moving_target:
            steps = ([(node.operation, node.sign) for node in path] for path in paths)
            nll_paths += [path for path, nodes in zip(paths, steps, strict=True) if _KL_DIV_PATTERN in pairwise(nodes)]
        has_log = any("log" in node.operation for path in paths for node in path)
        if nll_paths and not has_log and all(path[-1].operation in LINEAR_OPERATIONS for path in nll_paths):
            return Match(step, nll_paths[0], "no log", len(nll_paths) / len(paths))
    return None


def _several_classes(evidence: Evidence) -> Match | None:
    counts = [batch.classes_per_sample for _, batch in evidence.batches if batch.classes_per_sample]
    if not counts or np.mean(counts) < _SEVERAL_CLASSES:
        return None
    return judged_by_graph(
        evidence, lambda path: "several classes" * any(node.operation == "log_softmax" for node in path)
    )


def _source_of(evidence: Evidence, path: LossPath, mistake: str) -> tuple[str | None, str]:
    """Return the source line of the faulty call, and the module's name if the call is a module."""
    function = "sigmoid" if "sigmoid" in mistake else "relu" if mistake == "relu" else "softmax"
    sources = [node.source for node in path if node.operation.endswith(function)][-1:]
    if mistake in ("view", "swapped", "overlap"):
        return line_of(path), ""
    if mistake == "no log" or any(sources):
        return next(filter(None, sources), line_of(path)), ""
    passes = evidence.training.by_module(lambda facts: facts.operations)
    lasts = (
        operations.last_calls.get(function) or operations.last_calls.get("log_softmax") for _, _, operations in passes
    )
    last = next(filter(None, lasts), None)
    return (last.source, last.layer if last.is_module else "") if last else (line_of(path), "")


@rule(
    "loss-input",
    RuleKind.CAUSE,
    "the loss is given the wrong kind of output",
    signal="path_share",
    proof=proofs.Shown("loss-graph"),
)
def loss_input(evidence: Evidence) -> Iterator[Measurement]:
    """Measure the share of the autograd graph's paths from the model that give the loss the wrong kind of values.

    A softmax, sigmoid or ReLU comes before a loss that wants logits; logits go where it wants log-probabilities; a
    softmax runs over the batch, over one value, or for samples with several classes; a view scrambles the classes; the
    arguments are swapped; Dice is given logits; or the last activation can't reach the targets, or a GAN's real
    samples. It needs a recording; or the saved output, target and loss.
    """
    if bounded := output_range.of_a_regression(evidence) or output_range.of_a_generator(evidence):
        yield bounded
        return
    if match := judged_by_graph(evidence, _wrong_input) or _missing_log(evidence) or _several_classes(evidence):
        step, path, mistake, _ = match
        line, module = _source_of(evidence, path, mistake)
        order = " → ".join(node.operation for node in reversed(path[-4:]))
        measured = f"Its graph runs {order}."
    elif saved := judged_by_values(evidence, *_INPUT_MISTAKES):
        (step, mistake, output, target), line, module = saved, None, ""
        measured = f"That, worked out from {output.name} and {target.name}, gives the saved loss."
    else:
        return
    wrong, advice = _INPUT_MISTAKES[mistake]
    name = evidence.loss.name if evidence.loss else "loss"
    finding = warning(
        name,
        step,
        f"The loss {wrong}. {measured}",
        f"{advice}{f', in the module {module}' if module else at_line(line)}.",
        basis=EXACT,
        source=line,
    )
    yield Measurement(match.share if match else 1, finding)
