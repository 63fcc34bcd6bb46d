"""The figure that proves a finding."""

from dataclasses import replace

import numpy as np

from tensorlib.core.selection import Selection
from tensorlib.figures import evidence_figures, value_figures
from tensorlib.figures.catalogue import FIGURES
from tensorlib.figures.figure_types import Figure, Lines
from tensorlib.health import checking
from tensorlib.health.finding import Finding
from tensorlib.sources.opening import parts_of


def curve(selection: Selection, name: str, step: int | None) -> Lines:
    """Plots a logged curve and marks a finding's step, unless the curve begins there."""
    (figure,) = value_figures.curves(selection, [name])
    is_inside = step is not None and any(line.xs[0] < step for line in figure.lines)
    values = np.concatenate([np.zeros(0), *(np.asarray(line.ys, float) for line in figure.lines)])
    values = values[np.isfinite(values)]
    is_wide = bool(values.size and values.min() > 0 and values.max() > 20 * np.median(values))
    marks = {step: "from here", **figure.marks} if step is not None and is_inside else figure.marks
    return replace(figure, marks=marks, log=is_wide)


def proof_figure(selection: Selection, finding: Finding) -> Figure | None:
    """Draws the figure that the finding's link opens in the app."""
    kind = checking.exhibit_of(selection.run, finding)
    if kind and (figure := evidence_figures.exhibit(*_in_its_own_run(selection, finding), kind)):
        return figure
    proven = checking.proof_of(selection.run, finding)
    if proven is None:
        return None
    proof, tensor = proven
    if proof.figure == "curve" or tensor is None:
        return curve(replace(selection, worker=finding.worker), proof.curve, finding.step)
    prove = FIGURES[proof.figure].prove
    assert prove
    return prove(replace(selection, mode=finding.mode, worker=finding.worker), tensor, proof)


def _in_its_own_run(selection: Selection, finding: Finding) -> tuple[Selection, Finding]:
    """In a folder of runs, the samples and the facts belong to one of them."""
    part = parts_of(selection.run).get(finding.run) if finding.run and finding.rule != "odd-run" else None
    if part is None:
        return selection, finding
    return replace(selection, run=part), replace(finding, name=finding.name.removeprefix(f"{finding.run}/"), run=None)
