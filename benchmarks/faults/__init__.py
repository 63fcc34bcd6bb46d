"""Real trainings with planted bugs, and healthy ones, to measure how often `check` is right."""

from benchmarks.faults.symptoms import measure

__all__ = ["measure"]
