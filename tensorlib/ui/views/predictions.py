"""The sections of the predictions page."""

import re
from dataclasses import replace
from functools import partial

import streamlit as st

from tensorlib.analysis.predictions import metrics
from tensorlib.analysis.predictions.metrics import Scores
from tensorlib.core.meaning import TASKS, Role
from tensorlib.core.tensor import Tensor
from tensorlib.core.text import number, plural
from tensorlib.figures import colours, of_predictions
from tensorlib.figures.of_predictions import Scored
from tensorlib.figures.panels import Look
from tensorlib.figures.pixels import PRESETS, Normalisation
from tensorlib.semantics.task import Triplet, triplet_around, triplets_among
from tensorlib.ui import cached, controls, corrections, params, show
from tensorlib.ui.view import View, toolbar
from tensorlib.ui.views import label_files

_NONE = "none"
_MOST_OPTIONS = 5000


def choose_triplet(view: View) -> tuple[Triplet, Tensor] | None:
    readable = {tensor.name: tensor for tensor in view.everything if tensor.has_values and tensor.shape}
    guesses = [guess.prediction for guess in triplets_among(view.run, view.everything)]
    matches = {tensor.name for tensor in view.tensors}
    likely = [name for name in guesses if name in matches] or guesses
    others = [name for name, tensor in readable.items() if not tensor.role.is_parameter_shaped]
    options = list(dict.fromkeys([*(likely or [_NONE]), *others]))[:_MOST_OPTIONS]
    about_it = ["task", "target", "input", "cell", "follow", "samples_page", "mask"]
    name = controls.select("Prediction", "prediction", options, gone="prediction", width=340, clears=about_it)
    if name not in readable:
        return None
    params.pin("prediction", name)  # Otherwise a filter could put another in its place, under this one's target.
    prediction = readable[name]
    beside = {name: tensor for name, tensor in readable.items() if tensor.step in (prediction.step, None)}
    guess = triplet_around(view.run, prediction, list(beside.values()))
    task = controls.select("Task", "task", TASKS, guess.task, width=160, clears=["cell", "samples_page"])
    names = [_NONE, *(name for name, tensor in beside.items() if tensor.role is not Role.GRADIENT)]
    with st.popover("Tensors", icon=":material/swap_horiz:"):
        target = controls.select(
            "Target", "target", names, guess.target or _NONE, gone="target", clears=["cell", "samples_page"]
        )
        given = controls.select("Input", "input", names, guess.input or _NONE, gone="input")
        for end, own in {"prediction": name, "target": target, "input": given}.items():
            if own in beside:
                with st.expander(f"Role and axes of the {end}", type="compact"):
                    corrections.editor(beside[own], end)
    return Triplet(task, name, None if target == _NONE else target, None if given == _NONE else given), prediction


def choose_look(view: View, task: str) -> Look:
    look = replace(Look.recorded(view.run), most_side=192)
    with st.popover("Display", icon=":material/tune:"):
        look = replace(look, normalisation=_normalisation(look.normalisation))
        if task in ("classification", "segmentation"):
            names = label_files.choose("Class names", "classes", view.run, None, None, lambda: None)
        if task == "segmentation":
            opacity = controls.slider("Opacity over the input, %", "opacity", range(0, 101, 10), 70) / 100
            ignore = controls.text("Ignore label", "ignore", placeholder="255, or none")
            palette = controls.text("Palette", "palette", placeholder="black #e69f00 teal …")
            look = replace(look, opacity=opacity, ignore=_ignored(ignore), palette=colours.parse_palette(palette))
        if task == "depth":
            colour_map = controls.select("Colour map", "colours", ["magma", "viridis", "cividis", "jet", "grey"])
            most = controls.typed_numbers("Maximum depth", "max_depth", placeholder="The target's")
            look = replace(
                look,
                colour_map=colour_map,
                max_depth=most[0] if most and most[0] > 0 else None,
                log_depth=controls.toggle("Log scale", "log"),
            )
    if task in ("classification", "segmentation") and (chosen := names()):
        return replace(look, class_names=tuple(chosen.names))
    return replace(look, class_names=()) if params.get("classes") == _NONE else look


def _ignored(typed: str) -> int | None:
    if typed == _NONE:
        return None
    return int(typed) if re.fullmatch("-?[0-9]{1,18}", typed) else metrics.IGNORE


def _normalisation(recorded: Normalisation) -> Normalisation:
    with st.container(horizontal=True):
        source = controls.select(
            "De-normalise by", "normalise", [*(["recorded"] if recorded.mean else []), "range", *PRESETS, "typed"]
        )
        order = controls.select("Colours", "colour_order", ["RGB", "BGR", "grey"])
    mean, std = (recorded.mean, recorded.std) if source == "recorded" else PRESETS.get(source, ((), ()))
    if source == "typed":
        with st.container(horizontal=True):
            mean, std = controls.typed_numbers("Mean", "mean") or (0.0,), controls.typed_numbers("Std", "std") or (1.0,)
    return Normalisation(tuple(mean), tuple(std), order)


def scores_and_samples(view: View, triplet: Triplet, prediction: Tensor, look: Look) -> None:
    scored = cached.get(of_predictions.scored, view.run, triplet, prediction, look, doing="Scoring")
    question = "The target holds only 0 and 255. 255 means"
    if scored.binary_mask and controls.segments(question, "mask", ["Ignore", "Foreground"]) == "Foreground":
        look = replace(look, ignore=None)
        scored = cached.get(of_predictions.scored, view.run, triplet, prediction, look, doing="Scoring")
    if scored.scores:
        _metrics(prediction, scored.scores)
        _charts(view, triplet, prediction, scored.scores, look)
    else:
        st.caption("There is no target, so nothing is scored. Choose one under Tensors.")
    followed = _samples(view, triplet, prediction, look, scored)
    if followed is not None and len(view.selection.history(prediction.name)) > 1:
        st.subheader(f"Sample {followed} through training")
        over_steps = view.selection.over_steps()
        strip = cached.get(of_predictions.through_training, over_steps, triplet, look, followed, cached.PROGRESS)
        steps = [card.step for card in strip.cards]
        now = steps.index(prediction.step) if prediction.step in steps else None
        show.figure(strip, "strip", size=88, selected=now, on_pick=lambda at: params.put(step=steps[at]))


def _metrics(prediction: Tensor, scores: Scores) -> None:
    with st.container(horizontal=True, gap="large", vertical_alignment="bottom"):
        for key, title in of_predictions.METRIC_TITLES.items():
            if key in scores.metrics:
                st.metric(title, number(scores.metrics[key], 4), width="content")
        st.metric("Samples", f"{len(scores.badness):,}", width="content")
        st.space("stretch")
        build = partial(of_predictions.sample_scores, prediction, scores)
        show.save_menu("sample_scores", of_predictions.sample_scores_title(prediction), build, "Scores of every sample")


def _charts(view: View, triplet: Triplet, prediction: Tensor, scores: Scores, look: Look) -> None:
    arguments = view.selection.over_steps(), triplet, look.ignore, cached.PROGRESS
    curves = cached.get(of_predictions.metrics_over_steps, *arguments, doing="Scoring every step")
    has_classes = triplet.task in ("classification", "segmentation")
    columns = st.columns(max(len(curves) + int(has_classes), 2), gap="medium")
    for column, curve in zip(columns, curves, strict=False):
        with column:
            show.figure(curve, f"metric_{curve.y_title}", heading=f"{curve.title.what} over steps")
    if triplet.task == "segmentation":
        with columns[len(curves)]:
            show.figure(of_predictions.overlaps(prediction, scores, look), "overlaps", heading="IoU by class")
    elif has_classes and (matrix := of_predictions.confusion(prediction, scores, look)):

        def list_cell(cell: list[int]) -> None:
            params.put(cell=f"{matrix.down.keys[cell[0]]} {matrix.across.keys[cell[1]]}", samples_page=None)

        with columns[len(curves)]:
            show.figure(matrix, "confusion", on_pick=list_cell)


def _samples(view: View, triplet: Triplet, prediction: Tensor, look: Look, scored: Scored) -> int | None:
    """Gives the sample to follow."""
    cell = params.numbers("cell") if scored.labels else ()
    with toolbar():
        st.subheader("Samples", width="stretch")
        orders = ["Worst first", "In order"]
        by = controls.segments("Order", "order", orders, label_visibility="collapsed") if scored.scores else None
        order = scored.samples(by == "Worst first", cell)
        if len(cell) == 2:
            label = f"Show all, not {plural(len(order), 'sample')} of one cell"
            st.button(label, on_click=lambda: params.put(cell=None, samples_page=None), icon=":material/close:")
        page = controls.page_of("samples_page", len(order), 14 if triplet.task == "classification" else 4, "samples")
    shown = order[page.start : page.stop]
    followed = params.index("follow", scored.size)
    if followed is None and shown:
        followed = shown[0]
    cards = cached.get(of_predictions.samples, view.run, triplet, prediction, look, shown)
    selected = shown.index(followed) if followed in shown else None
    show.figure(cards, "samples", selected=selected, on_pick=lambda at: params.put(follow=shown[at]))
    return followed
