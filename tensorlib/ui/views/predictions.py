"""The sections of the predictions page."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import streamlit as st

from tensorlib.export import files
from tensorlib.imaging import colours, raster
from tensorlib.imaging.colours import Scale
from tensorlib.imaging.pictures import PRESETS, Normalisation
from tensorlib.model import TASKS, Array, Progress, Role, Skipped
from tensorlib.predictions import metrics, triplets
from tensorlib.predictions.metrics import Scores
from tensorlib.predictions.panels import Batch, Card, Look
from tensorlib.predictions.triplets import Triplet
from tensorlib.reduce import stored
from tensorlib.run import Run, evenly
from tensorlib.tensors import Tensor
from tensorlib.text import number, plural
from tensorlib.ui import cached, charts, components, params, tables
from tensorlib.ui.view import View, toolbar
from tensorlib.ui.views import labels

_NONE = "none"
_MOST_CLASSES = 40  # In the confusion matrix and the legend.
_STRIP_STEPS = 12
_TITLES = {"accuracy": "Accuracy", "miou": "Mean IoU", "pixel_accuracy": "Pixel accuracy", "abs_rel": "Abs. rel. error"}
_TITLES |= {"rmse": "RMSE", "delta1": "δ < 1.25", "psnr": "PSNR, dB", "mae": "Mean abs. error"}


def choose_triplet(view: View) -> tuple[Triplet, Tensor] | None:
    whole = {tensor.name: tensor for tensor in view.everything if tensor.has_values and tensor.shape}
    guesses = [guess.prediction for guess in triplets.guess(view.run, view.everything)]
    likely = [name for name in guesses if any(tensor.name == name for tensor in view.tensors)] or guesses
    options = list(
        dict.fromkeys([*likely, *(name for name, tensor in whole.items() if not tensor.is_parameter_shaped)])
    )[:5000]
    name = params.select(
        "Prediction",
        "prediction",
        options if likely else [_NONE, *options],
        gone="prediction",
        width=340,
        clears=["task", "target", "input", "cell", "follow", "samples_page"],
    )
    if name not in whole:
        return None
    with_steps = [tensor for tensor in whole.values() if tensor.step in (whole[name].step, None)]
    guess, names = (
        triplets.around(view.run, whole[name], with_steps),
        [_NONE, *(t.name for t in with_steps if t.role is not Role.GRADIENT)],
    )
    task = params.select("Task", "task", TASKS, guess.task, width=160, clears=["cell"])
    with st.popover("Tensors", icon=":material/swap_horiz:"):
        target, given = (
            params.select(key.title(), key, names, own or _NONE)
            for key, own in (("target", guess.target), ("input", guess.input))
        )
    return Triplet(task, name, None if target == _NONE else target, None if given == _NONE else given), whole[name]


def choose_look(view: View, task: str) -> Look:
    look = replace(Look.recorded(view.run), most_side=192)
    with st.popover("Display", icon=":material/tune:"):
        look = replace(look, normalisation=_normalisation(look.normalisation))
        if task in ("classification", "segmentation"):
            names = labels.choose("Class names", "classes", view.run, None, None, lambda: None)
        if task == "segmentation":
            opacity = params.slider("Opacity over the input, %", "opacity", range(0, 101, 10), 70) / 100
            ignore = params.text("Ignore label", "ignore", placeholder="255, or none")
            palette = params.text("Palette", "palette", placeholder="black #e69f00 teal …")
            ignored = (
                None if ignore == _NONE else int(ignore) if ignore.removeprefix("-").isdecimal() else metrics.IGNORE
            )
            look = replace(look, opacity=opacity, ignore=ignored, palette=colours.parse_palette(palette))
        if task == "depth":
            colour_map = params.select("Colour map", "colours", ["magma", "viridis", "cividis", "jet", "grey"])
            most = params.typed_numbers("Maximum depth", "max_depth", placeholder="The target's")
            look = replace(
                look,
                colour_map=colour_map,
                max_depth=most[0] if most and most[0] > 0 else None,
                log_depth=params.toggle("Log scale", "log"),
            )
    if task in ("classification", "segmentation") and (chosen := names()):
        return replace(look, class_names=tuple(chosen.names))
    return replace(look, class_names=()) if params.get("classes") == _NONE else look


def _normalisation(recorded: Normalisation) -> Normalisation:
    with st.container(horizontal=True):
        source = params.select(
            "De-normalise by", "normalise", [*(["recorded"] if recorded.mean else []), "range", *PRESETS, "typed"]
        )
        order = params.select("Colours", "colour_order", ["RGB", "BGR", "grey"])
        channels = params.select("Channels", "channels", ["guessed", "first", "last"])
    mean, std = (recorded.mean, recorded.std) if source == "recorded" else PRESETS.get(source, ((), ()))
    if source == "typed":
        with st.container(horizontal=True):
            mean, std = params.typed_numbers("Mean", "mean") or (0.0,), params.typed_numbers("Std", "std") or (1.0,)
    return Normalisation(tuple(mean), tuple(std), order, None if channels == "guessed" else channels == "last")


@dataclass(frozen=True, eq=False)
class Scored:
    """A batch without its pictures."""

    size: int
    scores: Scores | None
    labels: tuple[Array, Array] | None  # Of a classification: targets and predictions.
    classes: list[int]
    depth_scale: Scale | None
    binary_mask: bool


def _scored(run: Run, triplet: Triplet, prediction: Tensor, look: Look) -> Scored:
    batch = Batch(run, triplet, prediction, look)
    wanted, segmenting = batch.answers.wanted, triplet.task == "segmentation"
    pairs = (wanted, batch.answers.predicted) if triplet.task == "classification" and wanted is not None else None
    binary = segmenting and wanted is not None and metrics.is_binary_mask(wanted)
    return Scored(
        batch.size, batch.scores, pairs, batch.classes_present() if segmenting else [], batch.depth_scale, binary
    )


def _cards(run: Run, triplet: Triplet, prediction: Tensor, look: Look, samples: Sequence[int]) -> list[Card]:
    batch = Batch(run, triplet, prediction, look)
    return [batch.card(sample) for sample in samples if sample < batch.size]


def _strip(
    run: Run, triplet: Triplet, history: Sequence[Tensor], look: Look, sample: int, progress: Progress
) -> list[Card]:
    found = stored.for_each(lambda prediction: _cards(run, triplet, prediction, look, [sample]), history, progress)
    return [card for cards in found if not isinstance(cards, Skipped) for card in cards]


def show(view: View, triplet: Triplet, prediction: Tensor, look: Look) -> None:
    scored = cached.get(_scored, view.run, triplet, prediction, look, doing="Scoring")
    question = "The target holds only 0 and 255. 255 means"
    if scored.binary_mask and params.segments(question, "mask", ["Ignore", "Foreground"]) == "Foreground":
        look = replace(look, ignore=None)
        scored = cached.get(_scored, view.run, triplet, prediction, look, doing="Scoring")
    if scored.scores:
        _metrics(view, triplet, scored.scores, scored.size, look)
    else:
        st.caption("There is no target, so nothing is scored. Choose one under Tensors.")
    followed = _samples(view, triplet, prediction, look, scored)
    history = [tensor for tensor in view.history(prediction.name) if tensor.step is not None]
    if len(history) > 1 and followed is not None:
        st.subheader(f"Sample {followed} through training")
        strip = cached.get(_strip, view.run, triplet, evenly(history, _STRIP_STEPS), look, followed, cached.PROGRESS)
        last = "input" if triplet.task == "classification" else "prediction"
        strip = [
            replace(card, panels={key: pixels for key, pixels in card.panels.items() if key == last}) for card in strip
        ]
        now = next((at for at, card in enumerate(strip) if card.step == prediction.step), None)
        components.cards(
            "strip",
            strip,
            [f"step {card.step:,}" for card in strip],
            88,
            now,
            lambda at: params.put(step=strip[at].step),
        )
        if not prediction.name.startswith("samples/"):
            st.caption("This is a position in each step's batch, which may hold other samples from step to step.")


def _metrics(view: View, triplet: Triplet, scores: Scores, size: int, look: Look) -> None:
    with st.container(horizontal=True, gap="large", vertical_alignment="bottom"):
        for key, title in _TITLES.items():
            if key in scores.metrics:
                st.metric(title, number(scores.metrics[key], 4), width="content")
        st.metric("Samples", f"{size:,}", width="content")
        st.space("stretch")
        tables.download(
            "samples",
            [{"sample": at, **{key: float(own[at]) for key, own in scores.by_sample.items()}} for at in range(size)],
        )
    history = cached.get(
        triplets.over_steps,
        view.run,
        triplet,
        view.mode,
        view.worker,
        look.ignore,
        cached.PROGRESS,
        doing="Scoring every step",
    )
    keys = list(history[0][1]) if len(history) > 1 else []
    by_class = triplet.task in ("classification", "segmentation")
    columns = st.columns(max(len(keys) + by_class, 2), gap="medium")
    for column, key in zip(columns, keys, strict=False):
        with column:
            curve = [step for step, _ in history], [figures[key] for _, figures in history]
            charts.show(charts.lines({key: curve}, f"{_TITLES[key]} over steps"))
    if by_class:
        with columns[len(keys)]:
            (_confusion if triplet.task == "classification" else _overlaps)(scores, look)


def _confusion(scores: Scores, look: Look) -> None:
    wanted, predicted, counts = scores.confusion.T
    present = sorted({*wanted.tolist(), *predicted.tolist()})
    mistakes = {
        label: int(counts[(wanted != predicted) & ((wanted == label) | (predicted == label))].sum())
        for label in present
    }
    shown = sorted(sorted(present, key=lambda label: -mistakes[label])[:_MOST_CLASSES])
    if not shown:
        return
    matrix = np.zeros((len(shown), len(shown)))
    for target, answer, count in scores.confusion.tolist():
        if target in shown and answer in shown:
            matrix[shown.index(target), shown.index(answer)] = count
    names = [look.class_name(label) for label in shown]
    components.heat_map(
        "confusion",
        "samples",
        matrix,
        Scale(0, max(float(matrix.max()), 1)),
        ("target", names),
        ("predicted", names),
        matrix == 0,
        lambda cell: params.put(cell=f"{shown[cell[0]]} {shown[cell[1]]}", samples_page=None),
        write_values=True,
    )
    if len(shown) < len(present):
        st.caption(f"The {len(shown)} most confused of {len(present):,} classes.")


def _overlaps(scores: Scores, look: Look) -> None:
    known = sorted((iou, label) for label, iou in enumerate(scores.metrics["iou"]) if iou is not None)
    rows = [
        {"name": look.class_name(label), "value": iou, "colour": f"rgb{colours.class_colour(label, look.palette)}"}
        for iou, label in known
    ]
    charts.show(
        charts.ranking(rows[:20], "IoU by class" if len(rows) <= 20 else f"IoU of the worst 20 of {len(rows)} classes")
    )


def _samples(view: View, triplet: Triplet, prediction: Tensor, look: Look, scored: Scored) -> int | None:
    """Gives the sample to follow."""
    cell = params.numbers("cell") if scored.labels else ()
    with toolbar():
        st.subheader("Samples", width="stretch")
        worst_first = (
            scored.scores
            and params.segments("Order", "order", ["Worst first", "In order"], label_visibility="collapsed")
            == "Worst first"
        )
        order = scored.scores.worst_first if scored.scores and worst_first else np.arange(scored.size)
        if scored.labels and len(cell) == 2:
            order = order[(scored.labels[0][order] == cell[0]) & (scored.labels[1][order] == cell[1])]
            st.button(
                f"Show all, not {plural(len(order), 'sample')} of one cell",
                on_click=lambda: params.put(cell=None),
                icon=":material/close:",
            )
        page = params.page_of("samples_page", len(order), 14 if triplet.task == "classification" else 4, "samples")
    cards = cached.get(_cards, view.run, triplet, prediction, look, order[page.start : page.stop].tolist())
    followed = params.index("follow", scored.size)
    followed = cards[0].sample if followed is None and cards else followed
    legend = [
        ("ignored", colours.rgb(colours.HOLE))
        if label == look.ignore
        else (look.class_name(label), colours.class_colour(label, look.palette))
        for label in scored.classes[:200]
    ] + ([("no depth", colours.rgb(colours.HOLE))] if scored.depth_scale else [])
    components.cards(
        "samples",
        cards,
        [f"sample {card.sample}" for card in cards],
        112,
        next((at for at, c in enumerate(cards) if c.sample == followed), None),
        lambda at: params.put(follow=cards[at].sample),
        legend,
        scored.depth_scale,
    )
    pictures = [(f"{card.sample} {title}", pixels) for card in cards for title, pixels in card.panels.items()]
    if pictures:
        captions, pixels = zip(*pictures, strict=True)
        sheet = partial(raster.sheet, files.caption(prediction), "", pixels, captions, scored.depth_scale)
        st.download_button("PNG", sheet, "samples.png", on_click="ignore", type="tertiary", icon=":material/download:")
    return followed
