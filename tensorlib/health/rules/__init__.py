"""The rules. Each is a function of the evidence; `@rule` registers it."""

from tensorlib.health.rules import activations, gradients, loss, numbers, structure, weights

__all__ = ["activations", "gradients", "loss", "numbers", "structure", "weights"]
