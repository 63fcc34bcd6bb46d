"""Says what is wrong with a model."""
