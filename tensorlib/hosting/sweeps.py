"""Keeps several runs up to date with their files, and checks them one after another."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from tensorlib.analysis.sweeps.members import SweepRun
from tensorlib.core.data import Progress, no_progress
from tensorlib.core.errors import TensorlibError
from tensorlib.core.run import Run
from tensorlib.core.selection import Thresholds
from tensorlib.health import checking
from tensorlib.health.evidence import RunOutline
from tensorlib.health.finding import Finding
from tensorlib.health.rule import RuleKind
from tensorlib.health.rulebook import RULES
from tensorlib.health.rules.sweep import odd_runs
from tensorlib.health.tensor_statistics import MissingData
from tensorlib.health.verdict import verdict_of
from tensorlib.reduce.engine import parallel, stop_if_abandoned

Opener = Callable[[str, Run | None], Run]  # It is given a location, and its last opening.

_LEAST_PAUSE_SECONDS = 1.0


class _Throttle:
    """Spaces out repeated work, pausing for a multiple of the time that it took."""

    def __init__(self, pause_ratio: float) -> None:
        self._pause_ratio, self._due = pause_ratio, 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def done(self, started: float) -> None:
        now = time.monotonic()
        self._due = now + max(self._pause_ratio * (now - started), _LEAST_PAUSE_SECONDS)


class Sweep:
    def __init__(self, listed: Callable[[], Mapping[str, str]], opened: Opener) -> None:
        """`listed` gives each run's name, by its location."""
        self._listed, self.opened = listed, opened
        self._numbers: dict[str, int] = {}
        self._lock = threading.Lock()
        self.pace = _Throttle(1)
        self.members: list[SweepRun] | None = None
        self.failures: dict[str, str] = {}  # Why each of the others didn't open.
        self.checks: dict[tuple[Thresholds, tuple[str, ...]], Checks] = {}  # The key is (thresholds, muted rules).

    def read(self, progress: Progress = no_progress) -> None:
        """Opens the runs that are new or have changed."""
        with self._lock:
            started, names = time.monotonic(), self._listed()
            known = {member.location: member for member in self.members or ()}
            for location in names:
                self._numbers.setdefault(location, len(self._numbers))

            def member(location: str) -> SweepRun | str:
                earlier = known.get(location)
                try:
                    if earlier and not earlier.run.files.changed():
                        return earlier if earlier.name == names[location] else replace(earlier, name=names[location])
                    run = self.opened(location, earlier.run if earlier else None)
                    return SweepRun.of(names[location], location, self._numbers[location], run)
                except TensorlibError as error:
                    return str(error)

            results = dict(zip(names, parallel(member, list(names), progress), strict=True))
            self.failures = {location: result for location, result in results.items() if isinstance(result, str)}
            self.members = [result for result in results.values() if isinstance(result, SweepRun)]
            self.pace.done(started)


@dataclass(frozen=True)
class _Checked:
    version: str
    level: str
    serious: Sequence[Finding] = ()
    outline: RunOutline = field(default_factory=lambda: RunOutline(None, None, {}, None))


class Checks:
    """The findings for each of a sweep's runs that has been checked so far."""

    def __init__(self, sweep: Sweep, limits: Thresholds, muted: Sequence[str]) -> None:
        self._sweep, self._limits, self._muted = sweep, limits, muted
        self._checked: dict[str, _Checked] = {}
        self.odd: dict[str, Finding] = {}
        self._pace = _Throttle(3)
        self.why_not_compared = ""
        self.is_complete = False

    def _stale(self) -> list[SweepRun]:
        members = self._sweep.members or []
        new = [member for member in members if member.location not in self._checked]
        if new or not self._pace.is_due:
            return new
        return [member for member in members if self._checked[member.location].version != member.run.version]

    @property
    def is_due(self) -> bool:
        return not self.is_complete or bool(self._stale())

    def check(self, progress: Progress = no_progress) -> None:
        started = time.monotonic()
        for member in self._stale():
            stop_if_abandoned()
            self._checked[member.location] = self._check_member(member)
        present = [member.location for member in self._sweep.members or () if member.location in self._checked]
        odd: dict[str, Finding] = {}
        self.why_not_compared = "the rule odd-run is muted"
        if "odd-run" not in self._muted:
            try:
                outlines = {location: self._checked[location].outline for location in present}
                findings = map(odd_runs.odd_run.finding_of, odd_runs.departing(outlines, self._limits))
                odd = {finding.run or "": finding for finding in findings}
                self.why_not_compared = ""
            except MissingData as missing:
                self.why_not_compared = f"that needs {missing}"
        self.odd, self.is_complete = odd, True
        self._pace.done(started)

    def _check_member(self, member: SweepRun) -> _Checked:
        with suppress(TensorlibError):
            run = self._sweep.opened(member.location, None)
            report, evidence = checking.examine_one(run, self._limits, self._muted)
            serious = [finding for finding in report.findings if finding.cause is None and finding.severity != "note"]
            return _Checked(member.run.version, verdict_of(report).level, serious[:1], evidence.outline)
        return _Checked(member.run.version, "partial")

    def findings_of(self, member: SweepRun) -> list[Finding]:
        """Return a run's leading finding and any departure from the other runs, the more informative first."""
        serious = self._checked[member.location].serious if member.location in self._checked else ()
        odd = [self.odd[member.location]] if member.location in self.odd else []
        explaining = [finding for finding in serious if finding.kind == RuleKind.CAUSE or finding.severity == "error"]
        return [*serious, *odd] if explaining else [*odd, *serious]

    def badge_of(self, member: SweepRun) -> tuple[str, str]:
        """Return a run's severity level and a short label."""
        if member.location not in self._checked:
            return "waiting", "checking…"
        if findings := self.findings_of(member):
            leading = findings[0]
            return leading.severity, "departs from the rest" if leading.rule == "odd-run" else RULES[leading.rule].title
        level = self._checked[member.location].level
        return level, "nothing found" if level == "clear" else "no all-clear"
