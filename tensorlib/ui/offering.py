"""Which pages a run has something for. It is told from the headers alone, as every page waits for it."""

from tensorlib.analysis.detection.scenes import saves_with_boxes
from tensorlib.analysis.samples import review
from tensorlib.analysis.weights.layers import weights_among
from tensorlib.core.roles_and_axes import Role
from tensorlib.core.run import Run
from tensorlib.core.selection import Selection
from tensorlib.semantics.graphs import of_layers


def empty_pages(run: Run) -> set[str]:
    tensors = [tensor for tensor in run.as_of(None) if not tensor.is_scalar]
    # The user may know a prediction among tensors that we can't place.
    candidates = [tensor for tensor in tensors if tensor.role is Role.UNKNOWN or tensor.role.is_model_io]
    has_something = {
        "data": review.has_samples(run) or any(saves_with_boxes(Selection(run))),
        "model": len(list(of_layers(tensors))) > 1,
        "activations": tensors,
        "weight-health": weights_among(tensors),
        "predictions": candidates[1:] or any(tensor.role is Role.PREDICTION for tensor in tensors),
        "embeddings": any(len(tensor.shape) == 2 for tensor in tensors),
        "quantisation": tensors,
    }
    return {page for page, content in has_something.items() if not content}
