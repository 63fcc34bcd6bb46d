"""How a model's weights are doing."""
