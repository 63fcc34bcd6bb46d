"""Figures of predictions and their scores."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from tensorlib.analysis.predictions import metrics, scoring
from tensorlib.analysis.predictions.metrics import Scores
from tensorlib.core.data import Array, Progress, no_progress
from tensorlib.core.errors import TensorlibError
from tensorlib.core.meaning import Role, Subrole
from tensorlib.core.run import Run, evenly
from tensorlib.core.selection import Selection
from tensorlib.core.tensor import Tensor
from tensorlib.figures import colours, panels, pixels
from tensorlib.figures.colours import Scale
from tensorlib.figures.kinds import (
    Card,
    Cards,
    Column,
    HeatMap,
    Line,
    Lines,
    NamedValues,
    Table,
    Ticks,
    Title,
    paging_remark,
    remarks_of,
    thinning_remark,
    unread_remarks,
)
from tensorlib.figures.panels import Look, ScoredBatch
from tensorlib.reduce import reductions
from tensorlib.semantics.task import Triplet, are_of_one_batch, triplets_among

METRIC_TITLES = {
    "accuracy": "Accuracy",
    "miou": "Mean IoU",
    "pixel_accuracy": "Pixel accuracy",
    "abs_rel": "Abs. rel. error",
    "rmse": "RMSE",
    "delta1": "δ < 1.25",
    "psnr": "PSNR, dB",
    "mae": "Mean abs. error",
}
_MOST_CONFUSED, _MOST_RANKED, _MOST_IN_LEGEND = 40, 20, 200
_STRIP_STEPS = 12


@dataclass(frozen=True, eq=False)
class Scored:
    """A batch without its pictures."""

    size: int
    scores: Scores | None
    labels: tuple[Array, Array] | None  # The targets and the predictions of a classification.
    binary_mask: bool

    def samples(self, worst_first: bool, cell: Sequence[float] = ()) -> list[int]:
        """All of them, or those in one cell of the confusion matrix."""
        order = self.scores.worst_first if self.scores and worst_first else np.arange(self.size)
        if self.labels and len(cell) == 2:
            order = order[(self.labels[0][order] == cell[0]) & (self.labels[1][order] == cell[1])]
        return [int(sample) for sample in order]


def scored(run: Run, triplet: Triplet, prediction: Tensor, look: Look) -> Scored:
    batch = ScoredBatch(run, triplet, prediction, look)
    wanted = batch.answers.wanted
    if wanted is None:
        return Scored(batch.size, None, None, binary_mask=False)
    labels = (wanted, batch.answers.predicted) if triplet.task == "classification" else None
    return Scored(batch.size, batch.scores, labels, triplet.task == "segmentation" and metrics.is_binary_mask(wanted))


def sample_scores(prediction: Tensor, scores: Scores) -> Table:
    rows = [
        {"sample": sample, **{key: float(values[sample]) for key, values in scores.by_sample.items()}}
        for sample in range(len(scores.badness))
    ]
    columns = Column("sample", "count"), *(Column(key, "number") for key in scores.by_sample)
    return Table(title=sample_scores_title(prediction), columns=columns, cells=rows)


def sample_scores_title(prediction: Tensor) -> Title:
    return Title.of(prediction, "scores of each sample")


def metrics_over_steps(
    selection: Selection, triplet: Triplet, ignore: int | None, progress: Progress = no_progress
) -> list[Lines]:
    saves = len(selection.history(triplet.prediction))
    history = scoring.over_steps(selection.run, triplet, selection.mode, selection.worker, ignore, progress)
    steps = [step for step, _ in history]
    return [
        Lines(
            title=Title.over(triplet.prediction, METRIC_TITLES[key], steps),
            lines=(Line(f"against {triplet.target}", steps, [scores[key] for _, scores in history]),),
            y_title=key,
            remarks=remarks_of(paging_remark(len(steps), saves, "steps")),
        )
        for key in (history[0][1] if len(history) > 1 else ())
    ]


def confusion(prediction: Tensor, scores: Scores, look: Look) -> HeatMap | None:
    mistakes: Counter[int] = Counter()
    for target, answer, count in scores.confusion.tolist():
        mistakes.update(dict.fromkeys((target, answer), count if target != answer else 0))
    shown = sorted(sorted(sorted(mistakes), key=lambda label: -mistakes[label])[:_MOST_CONFUSED])
    if not shown:
        return None
    matrix, place = np.zeros((len(shown), len(shown)), np.int64), {label: at for at, label in enumerate(shown)}
    for target, answer, count in scores.confusion.tolist():
        if target in place and answer in place:
            matrix[place[target], place[answer]] = count
    names = [look.class_name(label) for label in shown]
    is_partial = len(shown) < len(mistakes)
    return HeatMap(
        title=Title.of(prediction, "confusion matrix"),
        values=matrix,
        absent=matrix == 0,
        scale=Scale(0, max(float(matrix.max()), 1)),
        measure="samples",
        down=Ticks("target", shown, names),
        across=Ticks("predicted", shown, names),
        write_values=True,
        remarks=remarks_of(f"The {len(shown)} most confused of {len(mistakes):,} classes." if is_partial else None),
    )


def overlaps(prediction: Tensor, scores: Scores, look: Look) -> NamedValues:
    known = sorted((iou, label) for label, iou in enumerate(scores.metrics["iou"]) if iou is not None)
    worst = known[:_MOST_RANKED]
    names = tuple(look.class_name(label) for _, label in worst)
    return NamedValues(
        title=Title.of(prediction, "IoU by class"),
        names=names,
        values=tuple(iou for iou, _ in worst),
        groups=names,
        colours={look.class_name(label): f"rgb{colours.class_colour(label, look.palette)}" for _, label in worst},
        name_title="class",
        value_title="IoU",
        style="bars",
        remarks=remarks_of(f"The worst {len(worst)} of {len(known):,} classes." if len(worst) < len(known) else None),
    )


def samples(run: Run, triplet: Triplet, prediction: Tensor, look: Look, chosen: Sequence[int]) -> Cards:
    return cards_of(ScoredBatch(run, triplet, prediction, look), prediction, chosen)


def cards_of(batch: ScoredBatch, prediction: Tensor, chosen: Sequence[int]) -> Cards:
    look, hole = batch.look, colours.rgb(colours.HOLE)
    legend = [
        ("ignored", hole)
        if label == look.ignore
        else (look.class_name(label), colours.class_colour(label, look.palette))
        for label in batch.classes_present[:_MOST_IN_LEGEND]
    ]
    return Cards(
        title=Title.of(prediction, f"sample {chosen[0]}" if len(chosen) == 1 else "samples"),
        cards=tuple(batch.card(sample) for sample in chosen),
        headings=tuple(f"sample {sample}" for sample in chosen),
        legend=(("no depth", hole),) if batch.depth_scale else tuple(legend),
        scale=batch.depth_scale,
    )


def through_training(
    selection: Selection, triplet: Triplet, look: Look, sample: int, progress: Progress = no_progress
) -> Cards:
    kept = "input" if triplet.task == "classification" else "prediction"

    def card_at(prediction: Tensor) -> Card | None:
        batch = ScoredBatch(selection.run, triplet, prediction, look)
        if sample >= batch.size:
            return None
        card = batch.card(sample)
        return replace(card, panels={name: panel for name, panel in card.panels.items() if name == kept})

    history = selection.history(triplet.prediction)
    results = reductions.for_each(card_at, evenly(history, _STRIP_STEPS), progress)
    cards = [result for result in results if isinstance(result, Card)]
    caveat = "This is a position in each step's batch, which may hold other samples from step to step."
    return Cards(
        title=Title.over(triplet.prediction, f"sample {sample}", [card.step for card in cards]),
        cards=tuple(cards),
        headings=tuple(f"step {card.step:,}" for card in cards),
        remarks=remarks_of(
            None if history[-1].subrole is Subrole.FIXED_SAMPLE else caveat,
            thinning_remark(len(results), len(history)),
            *unread_remarks(results),
        ),
    )


def ends_of(run: Run, tensor: Tensor, ends: Sequence[Tensor], sample: int) -> Card | None:
    """The input and the prediction of the batch that a layer's output came from."""
    look = replace(Look.recorded(run), most_side=256)
    batch = {end.name: end for end in ends if are_of_one_batch(end, tensor)}
    for triplet in triplets_among(run, list(batch.values())):
        try:
            found = ScoredBatch(run, triplet, batch[triplet.prediction], look)
        except TensorlibError:
            continue
        if sample < found.size:
            return found.card(sample)
    for end in batch.values():
        if end.role is Role.INPUT and (picture := panels.input_picture(end, sample, look.normalisation)) is not None:
            return Card(sample, end.step, {"input": pixels.fitted(picture, look.most_side)})
    return None


def one_end(card: Card | None, end: Literal["input", "prediction"]) -> Cards | None:
    if card is None or not (end in card.panels or (end == "prediction" and card.top)):
        return None
    own: dict[str, Array] = {name: panel for name, panel in card.panels.items() if name == end}
    shown = Card(card.sample, card.step, own) if end == "input" else replace(card, panels=own)
    return Cards(title=Title.over(end, f"sample {card.sample}", [card.step]), cards=(shown,), headings=(end.title(),))
