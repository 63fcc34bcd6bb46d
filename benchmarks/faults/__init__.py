"""Real trainings with planted bugs, and healthy ones, to measure how often `check` is right."""

from benchmarks.faults.rates import measure

__all__ = ["measure"]
