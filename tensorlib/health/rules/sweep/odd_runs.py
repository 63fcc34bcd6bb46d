"""Detects a run whose loss is worse than that of the other runs in its folder."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from tensorlib.analysis.sweeps import members
from tensorlib.core.data import Array
from tensorlib.core.selection import Threshold, Thresholds
from tensorlib.core.text import listing, number
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence, RunOutline
from tensorlib.health.finding import Finding
from tensorlib.health.loss_curve import LEAST_POINTS, LossCurve
from tensorlib.health.measurement import TINY, Measurement
from tensorlib.health.rule import RuleKind, rule
from tensorlib.health.tensor_statistics import LEAST_SAVES, MissingData
from tensorlib.semantics.sweep_names import is_a_seed
from tensorlib.sources.discovery.settings import Setting

ODD_SPREADS = Threshold("odd_spreads", 6)

_LEAST_RUNS, _WINDOWS = 4, 20
_RERUN_TOLERANCE = 1e-3
_MAD_TO_STD = 1.5  # This turns a median absolute deviation into a standard deviation.
_LEAST_SPREAD_OF_LEVEL = 0.02  # The spread is never less than this share of the loss,
_LEAST_SPREAD_OF_RANGE = 0.005  # plus this share of its range.
_SPIKE_MARGIN = 3  # A single window counts at this multiple of the threshold.


@rule(
    "odd-run",
    RuleKind.CAUSE,
    "one run departs from the rest",
    signal="robust_z_score",
    proof=proofs.Shown("other-runs"),
    thresholds=(ODD_SPREADS,),
)
def odd_run(evidence: Evidence) -> Iterator[Measurement]:
    """Measure a run's distance from the median loss of the others, in robust standard deviations.

    One run's loss is far above the others', measured against how much they differ among themselves. Reruns count once.
    It names the step and the settings that differ. It needs four runs or more of one model.
    """
    return departing(evidence.parts, evidence.limits)


def departing(parts: Mapping[str, RunOutline], limits: Thresholds) -> Iterator[Measurement]:
    by_model: dict[object, dict[str, LossCurve]] = {}
    for name, part in parts.items():
        if part.loss and len(part.loss.values) >= LEAST_POINTS:
            curves = by_model.setdefault(part.model, {})
            # A rerun of one seed would make the runs seem to agree more closely than they do.
            if not any(_is_a_rerun(part.loss, other) for other in curves.values()):
                curves[name] = part.loss
    if not (groups := [curves for curves in by_model.values() if len(curves) >= _LEAST_RUNS]):
        raise MissingData(f"a folder of {_LEAST_RUNS} or more different runs of one model, each with a loss")
    return itertools.chain.from_iterable(_departing_among(trained, parts, limits) for trained in groups)


def _is_a_rerun(ours: LossCurve, theirs: LossCurve) -> bool:
    shared = min(len(ours.values), len(theirs.values))
    return bool(np.allclose(ours.values[:shared], theirs.values[:shared], rtol=_RERUN_TOLERANCE, atol=0))


def _departing_among(
    trained: Mapping[str, LossCurve], parts: Mapping[str, RunOutline], limits: Thresholds
) -> Iterator[Measurement]:
    held_out = {
        name: curve for name in trained if (curve := parts[name].evaluation_loss) and len(curve.values) >= LEAST_SAVES
    }
    settings = {name: parts[name].settings for name in trained}
    named = set()
    for label, curves in (("loss", trained), ("evaluation loss", held_out)):
        departures = list(_departures(curves, limits[ODD_SPREADS]))
        odd = {name for name, *_ in departures}
        ordinary = [theirs for name, theirs in settings.items() if name not in odd]
        for name, step, spreads, value, usual in departures:
            if name not in named:
                named.add(name)
                differing = _differing(settings[name], ordinary)
                finding = Finding(
                    "",
                    "warning",
                    curves[name].name,
                    step,
                    [],
                    f"Its {label} departs from that of the other {len(curves) - 1} runs at step {step:,}, and reaches "
                    f"{number(value, 3)} where they have about {number(usual, 3)}.",
                    advice=f"It differs in {listing(differing, 4)}."
                    if differing
                    else "No recorded setting sets it apart. Compare its data and its code with the others'.",
                    mode=curves[name].mode,
                    worker=curves[name].worker,
                    run=name,
                    evidence={"loss": value, "usual_loss": usual},
                )
                yield Measurement(spreads, finding)


def _window_means(curve: LossCurve, edges: Array) -> Array:
    """Return the mean loss in each window, or NaN where the run has no step. The shape is (len(edges) - 1,)."""
    windows = np.searchsorted(edges, curve.steps, "right") - 1
    inside = (windows >= 0) & (windows < len(edges) - 1)
    sums, counts = (np.bincount(windows[inside], weights, len(edges) - 1) for weights in (curve.values[inside], None))
    return np.where(counts > 0, sums / np.maximum(counts, 1), np.nan)


def _departures(curves: Mapping[str, LossCurve], limit: float) -> Iterator[tuple[str, int, float, float, float]]:
    """Yield each outlying run, the step where it departs, its widest gap, and its loss and the others' there."""
    if len(curves) < _LEAST_RUNS:
        return
    first, last = (np.median([curve.steps[end] for curve in curves.values()]) for end in (0, -1))
    edges = np.linspace(first, last + 1, _WINDOWS + 1)
    means = np.array([_window_means(curve, edges) for curve in curves.values()])
    shared = np.isfinite(means).sum(0) >= _LEAST_RUNS
    means, starts = means[:, shared], edges[:-1][shared]
    for index, name in enumerate(curves) if shared.sum() >= LEAST_SAVES else ():
        others = np.delete(means, index, 0)
        usual = np.nanmedian(others, 0)
        spread = _MAD_TO_STD * np.nanmedian(np.abs(others - usual), 0)
        # A few runs may agree by chance, so the spread is taken over neighbouring windows, and is never tiny.
        spread = np.max([np.pad(spread, 1, "edge")[shift : shift + len(spread)] for shift in range(3)], 0)
        gaps = np.nan_to_num(
            (means[index] - usual)
            / (
                np.maximum(spread, _LEAST_SPREAD_OF_LEVEL * np.abs(usual))
                + _LEAST_SPREAD_OF_RANGE * np.ptp(usual)
                + TINY
            )
        )
        late = gaps[-max(len(gaps) // 3, 2) :]
        worst = int(gaps.argmax())
        # A run that only starts further back, as one from scratch does among fine-tunes, has no spike.
        is_a_spike = gaps[worst] > _SPIKE_MARGIN * limit and np.any(means[index, :worst] < means[index, worst])
        if np.median(late) > limit or (is_a_spike and np.median(late) > -limit):
            begins = int(np.argmax(gaps > min(limit, gaps[worst] / 2)))
            step = _first_step_apart(name, curves, starts[begins], starts[begins] + edges[1] - edges[0])
            yield name, step, float(gaps[worst]), float(means[index, worst]), float(usual[worst])


def _first_step_apart(name: str, curves: Mapping[str, LossCurve], start: float, stop: float) -> int:
    """Return the first step in a window at which the run's gap to the others reaches its mean gap there."""
    curve = curves[name]
    part = slice(*curve.steps.searchsorted([start, stop]))
    theirs = [np.interp(curve.steps[part], peer.steps, peer.values) for other, peer in curves.items() if other != name]
    gaps = curve.values[part] - np.median(theirs, 0)
    return int(curve.steps[part][np.argmax(gaps * np.sign(gaps.mean()) >= abs(gaps.mean()))])


def _differing(settings: Mapping[str, Setting], ordinary: list[Mapping[str, Setting]]) -> list[str]:
    """Describe the settings that no ordinary run shares, starting with those on which the others agree."""
    differences = []
    for key in members.differing([settings, *ordinary]):
        counts = Counter(theirs.get(key) for theirs in ordinary)
        if key in settings and not is_a_seed(key) and not counts[settings[key]]:
            values = [value for value, _ in counts.most_common() if value is not None]
            differences.append(
                (len(values), f"{key} ({settings[key]}, where the others have {listing(values, 3) or 'none'})")
            )
    return [text for _, text in sorted(differences, key=lambda pair: pair[0])]
