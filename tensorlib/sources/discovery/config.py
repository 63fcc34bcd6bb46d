"""What a Hugging Face model's config.json says about its tensors."""

import json

from tensorlib.core.errors import SourceError
from tensorlib.core.meaning import Layout, ModelFacts
from tensorlib.sources.io.trees import Tree

_MOST_BYTES = 2**24
_WITH_TRANSPOSED_MATRICES = ("gpt2", "openai-gpt", "imagegpt")


def facts_in(tree: Tree) -> ModelFacts:
    """The facts only inform guesses, so a file that is absent or of some other kind gives none."""
    try:
        config = json.loads(tree.contents("config.json", _MOST_BYTES))
    except (SourceError, ValueError, RecursionError):
        return ModelFacts()
    if not isinstance(config, dict):
        return ModelFacts()

    def size(*keys: str) -> int | None:
        return next((config[key] for key in keys if isinstance(config.get(key), int)), None)

    layout = Layout.IN_OUT if config.get("model_type") in _WITH_TRANSPOSED_MATRICES else None
    return ModelFacts(
        size("hidden_size", "n_embd", "d_model"), size("num_attention_heads", "n_head", "num_heads"), layout
    )
