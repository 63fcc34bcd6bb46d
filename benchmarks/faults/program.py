"""How a training program declares what is wrong with it, if anything."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Program:
    train: Callable  # A faulty program takes `bug`, and is its own mended twin when that is False.
    causes: tuple[str, ...] = ()
    kind: str = ""  # For a healthy program, what looks odd about it.
    where: str = ""  # A regular expression for the layer or parameter at fault, if the bug lies in one.
    onset: int = 0  # The first update, counted from 0, at which the bug is in effect.
    ranks: int = 1  # With more than one, it runs in so many processes, whose gloo group is ready.

    @property
    def name(self):
        return f"{self.train.__module__.split('.')[-2]}/{self.train.__name__}"


def faulty(*causes, where="", onset=0, ranks=1):
    return lambda train: Program(train, causes, where=where, onset=onset, ranks=ranks)


def healthy(kind, ranks=1):
    return lambda train: Program(train, kind=kind, ranks=ranks)


def programs_of(*sets):
    found = []
    for name in sets:
        package = importlib.import_module(f"benchmarks.faults.{name}")
        for module in pkgutil.iter_modules(package.__path__):
            declared = vars(importlib.import_module(f"{package.__name__}.{module.name}")).values()
            found += [value for value in declared if isinstance(value, Program)]
    return found
