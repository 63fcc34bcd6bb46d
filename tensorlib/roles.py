"""Guesses at what a tensor is and how its axes lie, for sources that don't say."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache

from tensorlib.model import Entry, Layout, Role, Shape

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_WRAPPER = re.compile(r"(?:(?<=[/.])|^)(?:module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_GRADIENT_MARK = re.compile(r"(?:(?<=/)|^)grad(?:ient)?s?[/_.]|[._/]grad(?:ient)?s?$|Grad$")
_KIND_FOLDER = re.compile(r"(?:(?<=/)|^)(?:weights|params|parameters|biases|buffers|activations|acts)/")
_LEAF = re.compile(
    r"[._/](?:weights?|kernel|depthwise_kernel|embeddings|bias(?:es)?|gamma|beta|scale|num_batches_tracked"
    r"|(?:running|moving)_(?:mean|var|variance)|outputs?(?:_\d+)?)(?::\d+)?$"
)

# Each rule is matched against the name's words, lower case and joined by spaces. The first to match wins.
_RULES = [
    (re.compile(pattern), role)
    for pattern, role in [
        (r"\b(optimizers?|optim|exp avg|momentum buffer|adam|lr schedulers?)\b|^opt state\b", Role.OPTIMIZER),
        (r"\bgrad(ient)?s?\b", Role.GRADIENT),
        (r"\b(running|moving) (mean|var|variance)$|\bbatches tracked$|^buffers\b|\bbatch stats\b", Role.BUFFER),
        (r"\b(masks?|position ids|inv freq|save counter|global step|masked bias|rng state)$", Role.BUFFER),
        (r"^(activations?|acts)\b(?!.* (weight|bias)$)", Role.ACTIVATION),
        (r"\b(bias|biases|beta)( (ih|hh) l( reverse)?)?$|^b$", Role.BIAS),
        (r"\b(weights?|kernel|gamma|embeddings?)( (ih|hh) l( reverse)?| g| v)?$|^w$", Role.WEIGHT),
        (r"^biases\b", Role.BIAS),
        (r"^(weights?|params|parameters)\b", Role.WEIGHT),
        (r"^((train|val|valid|validation|eval|test|total|batch|epoch|scalar) )?loss(es)?\b|\bloss$", Role.LOSS),
        (r"\b(labels?|targets?|ground truth|y true|gt)\b|^y$", Role.TARGET),
        (r"\b(logits|predictions?|preds?|probs|probabilities|y hat)\b|^outputs?$", Role.PREDICTION),
        (r"^((model|train|val|test|samples?) )?(inputs?|images?|imgs?|x|pixel values)( ids)?$", Role.INPUT),
        (r"\b(outputs?|out|inputs?|activations?|acts?|hidden|features?|relu|gelu|tanh|sigmoid)\b", Role.ACTIVATION),
    ]
]


@lru_cache(maxsize=262144)
def guess_role(name: str) -> Role:
    words = " ".join(_WORD.findall(name)).lower()
    return next((role for pattern, role in _RULES if pattern.search(words)), Role.UNKNOWN)


def unwrapped(name: str) -> str:
    """Without what DataParallel, torch.compile and the like put into names."""
    return _WRAPPER.sub("", name)


@lru_cache(maxsize=262144)
def parameter_of(name: str) -> str:
    """What a weight and its gradient have in common."""
    return _KIND_FOLDER.sub("", _GRADIENT_MARK.sub("", unwrapped(name))).removesuffix(":0")


@lru_cache(maxsize=262144)
def layer_of(name: str) -> str:
    """What a layer's weight, bias, buffers, gradients and output have in common."""
    return _LEAF.sub("", parameter_of(re.sub(r" \(.*\)$", "", name)))  # A label may end in its key.


def guess_layout(entry: Entry, beside: Mapping[str, Entry], usual_for_matrices: Layout) -> Layout:
    """From the name, the length of the layer's bias, and the small equal pair of axes."""
    shape = entry.content.shape or ()
    name = (entry.label or entry.name).lower()
    window_first, window_last = _is_window(shape[:2]), _is_window(shape[-2:])
    keras_name = re.search(r"kernel(grad)?(:\d+)?$", name) is not None
    if len(shape) >= 4 and window_first and not window_last:
        return keras_layout(name)
    if keras_name and not (len(shape) >= 4 and window_last and not window_first):
        return keras_layout(name)
    if len(shape) >= 3 and re.search(r"deconv|conv_?transpose|convt", name):
        return Layout.IN_OUT
    by_bias = _layout_by_bias(entry, beside)
    square_with_bias = len(shape) == 2 and shape[0] == shape[1] and _bias_length(entry, beside) == shape[0]
    return by_bias or (usual_for_matrices if square_with_bias else Layout.OUT_IN)


def keras_layout(name: str) -> Layout:
    if "depthwise" in name.lower():
        return Layout.LAST_DEPTHWISE
    return Layout.LAST_OUT_IN if "transpose" in name.lower() else Layout.LAST_IN_OUT


def refine_keras_layouts(entries: Sequence[Entry]) -> None:
    """Where no name says so, the length of the bias gives away a depthwise or a transposed kernel."""
    shapes = [(entry, entry.label or entry.name, entry.content.shape or ()) for entry in entries]
    biases = {layer_of(name): shape[0] for _, name, shape in shapes if len(shape) == 1 and "bias" in name}
    for entry, name, shape in shapes:
        if entry.layout is Layout.LAST_IN_OUT and len(shape) == 4:
            outputs = biases.get(layer_of(name), shape[2] if shape[3] == 1 < shape[0] else shape[3])
            if outputs != shape[3]:
                entry.layout = Layout.LAST_DEPTHWISE if outputs == shape[2] * shape[3] else Layout.LAST_OUT_IN


def usual_matrix_layout(entries: Mapping[str, Entry]) -> Layout:
    """How the matrices lie whose bias gives them away. Square ones are taken to lie likewise."""
    matrices = (entry for entry in entries.values() if len(entry.content.shape or ()) == 2)
    votes = Counter(filter(None, (_layout_by_bias(entry, entries) for entry in matrices)))
    return votes.most_common(1)[0][0] if votes else Layout.OUT_IN


def output_axis(layout: Layout, rank: int) -> int:
    axis = {Layout.OUT_IN: 0, Layout.IN_OUT: 1, Layout.LAST_IN_OUT: rank - 1}.get(layout, rank - 2)
    return min(max(axis, 0), max(rank - 1, 0))


def is_depthwise(layout: Layout, shape: Shape) -> bool:
    return len(shape) >= 3 and (layout is Layout.LAST_DEPTHWISE or (layout is Layout.OUT_IN and shape[1] == 1))


def guess_channel_axis(shape: Shape, channels_last: bool) -> int:
    """Of a batch of activations or pictures."""
    if len(shape) <= 2:
        return max(len(shape) - 1, 0)
    if len(shape) == 3:
        return 2
    square_in_middle, square_at_end = shape[1] == shape[2], shape[-1] == shape[-2]
    if square_in_middle != square_at_end:
        return len(shape) - 1 if square_in_middle else 1
    colours_at_end = shape[-1] in (1, 3) and shape[1] > 4
    return len(shape) - 1 if channels_last or colours_at_end else 1


def _is_window(sizes: Shape) -> bool:
    return len(sizes) == 2 and sizes[0] == sizes[1] <= 16


def _bias_length(entry: Entry, beside: Mapping[str, Entry]) -> int | None:
    bias = beside.get(re.sub(r"weight$", "bias", re.sub(r"weights$", "biases", entry.name)))
    shape = bias.content.shape if bias and bias is not entry else None
    return shape[0] if shape and len(shape) == 1 else None


def _layout_by_bias(entry: Entry, beside: Mapping[str, Entry]) -> Layout | None:
    shape, length = entry.content.shape or (), _bias_length(entry, beside)
    if len(shape) < 2 or (shape[0] == length) == (shape[1] == length):
        return None
    return Layout.OUT_IN if shape[0] == length else Layout.IN_OUT
