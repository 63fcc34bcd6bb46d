"""Arranges the facts that a recorder logged about a training for the rules."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from tensorlib.analysis.timeline import weights_events
from tensorlib.core.facts import (
    Counts,
    DryRun,
    Facts,
    LossPath,
    OptimizerStats,
    ParameterGroup,
    ParameterStats,
    Reading,
    WeightsEvent,
)
from tensorlib.core.run import Run
from tensorlib.semantics.curve_names import suggest_moving_target

Fact = TypeVar("Fact")

_NO_OPTIMIZER = OptimizerStats("", [ParameterGroup()])
DISTANCES = ("mse_loss", "smooth_l1_loss", "huber_loss", "sub")
_LEAST_TURNS = 3  # Optimizers that alternate this often are adversarial.


@dataclass(frozen=True, eq=False)
class Audit:
    """A step at which the recorder measured the parameters and the optimizers."""

    step: int
    counts: Counts
    parameters: Mapping[str, ParameterStats]
    optimizers: Sequence[OptimizerStats]

    def optimizer_of(self, name: str | None) -> OptimizerStats:
        """Return the optimizer that holds a parameter, or a blank one if none does."""
        held_by = self.parameters[name].held_by if name and self.optimizers else None
        return self.optimizers[held_by[0]] if held_by else _NO_OPTIMIZER

    @property
    def typical_weight(self) -> str | None:
        """Return the name of the weight with the median update ratio."""
        held = [name for name, stats in self.parameters.items() if stats.held_by]
        names = sorted(self.update_ratios, key=self.update_ratios.__getitem__) or held
        return names[len(names) // 2] if names else None

    def group_of(self, name: str | None) -> ParameterGroup:
        held_by = self.parameters[name].held_by if name and self.optimizers else None
        return self.optimizer_of(name).groups[held_by[1] if held_by else 0]

    @cached_property
    def update_ratios(self) -> dict[str, float]:
        """Return each weight's update norm over its own norm, leaving out weights that were initialised to zero."""
        ratios = {
            name: stats.update / stats.size
            for name, stats in self.parameters.items()
            if stats.update and stats.first_size and stats.size
        }
        chosen = [name for name in ratios if self.parameters[name].is_matrix] or ratios
        return {name: ratios[name] for name in chosen if math.isfinite(ratios[name])}

    @property
    def update_ratio(self) -> float:
        return float(np.median(list(self.update_ratios.values()))) if self.update_ratios else 0.0


def _is_a_log_probability(operations: list[str]) -> bool:
    """It is picked from those of the discrete actions, or is the log density of `torch.distributions.Normal`."""
    return bool({"gather", "index"} & set(operations)) or "div neg pow sub" in " ".join(operations)


def _weights_log_probabilities(path: LossPath) -> bool:
    operations = [node.operation for node in path]
    for index, node in enumerate(path):
        weighs = node.operation == "mul" and node.has_one_grad_input and _is_a_log_probability(operations[index + 1 :])
        # An episode's terms may be weighted one by one, and then joined.
        if weighs and (not node.sign or {"cat", "stack"} & set(operations[:index])):
            return True
    return False


def _fits_action_values(path: LossPath) -> bool:
    """Q-learning picks one output for each sample, and fits it to a target that the network itself keeps moving."""
    return any(later.operation in DISTANCES and earlier.operation == "gather" for later, earlier in pairwise(path))


class Training:
    """The facts that one worker recorded, by default the first worker."""

    def __init__(self, run: Run, worker: str | None = None) -> None:
        self.log = run.log(worker)
        self.worker = self.log.worker or None
        logged = self.log.facts()
        self.damaged = logged.damaged
        self._facts = sorted(((step, facts) for (_, step), facts in logged.steps.items()), key=lambda pair: pair[0])
        self._curves: dict[str, dict[int, float]] = {}

    def noted(self, fact: Callable[[Facts], Fact | None]) -> list[tuple[int, Fact]]:
        """Return a (step, value) pair for each step at which a fact was recorded."""
        return [(step, value) for step, facts in self._facts if (value := fact(facts)) is not None]

    def by_module(self, fact: Callable[[Facts], Mapping[str, Fact] | None]) -> list[tuple[int, str, Fact]]:
        return [(step, name, value) for step, mapping in self.noted(fact) for name, value in mapping.items()]

    def last(self, fact: Callable[[Facts], Fact | None]) -> Fact | None:
        return next((value for _, value in reversed(self.noted(fact))), None)

    @cached_property
    def audits(self) -> list[Audit]:
        return [
            Audit(step, facts.counts, facts.parameters or {}, facts.optimizers or ())
            for step, facts in self._facts
            if facts.counts
        ]

    @cached_property
    def latest(self) -> Audit | None:
        """Return the state at the end of the training, or else at the last audit."""
        if not self.audits:
            return None
        last = self.audits[-1]
        for step, facts in reversed(self._facts):
            if step >= last.step and facts.final_counts:
                parameters = dict(last.parameters)
                for name, final in (facts.final_parameters or {}).items():
                    if (stats := parameters.get(name)) is not None:
                        stuck = stats.stuck if final.stuck is None else final.stuck
                        parameters[name] = replace(stats, size=final.size, moved=final.moved, stuck=stuck)
                return Audit(
                    step if facts.final_parameters else last.step, facts.final_counts, parameters, last.optimizers
                )
        return last

    @cached_property
    def weights_history(self) -> list[tuple[int, WeightsEvent]]:
        return weights_events(self.log.facts())

    @cached_property
    def dry_run(self) -> DryRun:
        """Return what `tensorloupe test` found out, which for any other run is nothing."""
        return self.last(lambda facts: facts.dry_run) or DryRun(0)

    @cached_property
    def loss_paths(self) -> list[tuple[int, list[LossPath]]]:
        return self.noted(lambda facts: facts.loss_paths or None)

    @cached_property
    def readings(self) -> list[tuple[int, str | None, Reading]]:
        """Return the step, the line and the result of the last probe of each model that sums up a sequence."""
        probes = self.by_module(lambda facts: facts.dependence)
        last = {name: (step, probe) for step, name, probe in probes if not probe.is_experiment}
        return [(step, probe.source, probe.reading) for step, probe in last.values() if probe.reading]

    @cached_property
    def is_adversarial(self) -> bool:
        """Return whether optimizers take turns, as in a GAN or an actor and its critic, or a gradient is reversed."""
        takes_turns = self.latest is not None and self.latest.counts.optimizer_switches >= _LEAST_TURNS
        return takes_turns or bool(self.last(lambda facts: facts.reverses_gradients))

    @cached_property
    def is_weighted_by_rewards(self) -> bool:
        """Return whether log-probabilities are weighted by more than masks and labels, or action values are fitted."""
        if not self.worker:
            return suggest_moving_target({name for _, name in self.log.curves})
        return self.fits_action_values or any(
            _weights_log_probabilities(path) for _, paths in self.loss_paths for path in paths
        )

    @cached_property
    def fits_action_values(self) -> bool:
        return any(_fits_action_values(path) for _, paths in self.loss_paths for path in paths)

    @cached_property
    def weighs_each_target(self) -> bool:
        """Return whether the script takes each target's loss, so that it may mask some of them itself."""
        nodes = (node for _, paths in self.loss_paths for path in paths for node in path)
        return any(node.operation.startswith("nll_loss") and node.shape for node in nodes)

    def line_at(self, source: str | None) -> str:
        return next((line for line in (self.code_at(source) or "").splitlines() if line.startswith(">")), "")

    def code_at(self, source: str | None) -> str | None:
        excerpt = self.last(lambda facts: (facts.code or {}).get(source or ""))
        if source is None or excerpt is None:
            return None
        lines = textwrap.dedent("\n".join(excerpt.lines)).split("\n")
        width = len(str(excerpt.first_line + len(lines) - 1))
        return "\n".join(
            f"{'>' if source.endswith(f':{number}') else ' '} {number:>{width}}  {line}"
            for number, line in enumerate(lines, excerpt.first_line)
            if line
        )

    def curve(self, name: str) -> Mapping[int, float]:
        if name not in self._curves:
            self._curves[name] = dict(self.log.usual("train", name).points())
        return self._curves[name]
