"""The sections of the predictions page."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import streamlit as st

from tensorlib.analysis.predictions.metrics import Scores
from tensorlib.analysis.predictions.scoring_inputs import ScoringOptions
from tensorlib.core.errors import UndecidedError
from tensorlib.core.roles_and_axes import TASKS
from tensorlib.core.tensor import Tensor
from tensorlib.core.text import number, plural
from tensorlib.figures import colours, prediction_figures, token_figures
from tensorlib.figures.figure_types import Cards, Passages
from tensorlib.figures.panels import METRIC_TITLES, DisplayOptions
from tensorlib.figures.pixels import PRESETS, Normalisation
from tensorlib.figures.prediction_figures import Scored
from tensorlib.semantics.fields import Fields, field_named, fields_among
from tensorlib.semantics.gathering import pattern_of
from tensorlib.semantics.triplets import Triplet, triplet_around, triplets_among
from tensorlib.ui import cached, controls, corrections, events, params, show
from tensorlib.ui.markdown import sentence
from tensorlib.ui.view import View, nothing_here, toolbar
from tensorlib.ui.views import label_files

_NONE = "none"
_MAX_OPTIONS = 5000
_AUTOMATIC = "automatic"
_FIELDS = ("prediction", "target", "input")
_DEPENDENT_PARAMS = ["scores", "first_label", "shift", "depth_scale", "cell", "samples_page", "slice"]


def of_tensors(view: View) -> None:
    bar = toolbar()
    with bar:
        chosen = choose_triplet(view)
        options = choose_scoring_options(view) if chosen else None
    if not (chosen and options):
        nothing_here(
            "No tensor here looks like a prediction.",
            "Choose one above, or save tensors named `input`, `target` and `prediction`, or give the recorder a "
            "`dataset`.",
        )
    elif scored := score_or_ask(view, *chosen, options):
        with bar:
            display = choose_display(view, scored.task)
        scores_and_samples(view, *chosen, scored, display)


def choose_triplet(view: View) -> tuple[Triplet, Tensor] | None:
    """Returns the chosen triplet, and one of the prediction's tensors, which stands for its step."""
    fields = dict(fields_among(view.run, view.everything))
    guesses = [guess.prediction for guess in triplets_among(fields)]
    for key in _FIELDS:
        if typed := field_named(fields, params.get(key)):
            fields[typed.name] = typed
    matches = {tensor.name for tensor in view.tensors}
    likely = [name for name in guesses if fields[name].listed.name in matches] or guesses
    options = [*(likely or [_NONE]), *(name for name, field in fields.items() if field.shape)]
    about_it = ["task", "target", "input", "follow", "ignore", "pair_by", "where", *_DEPENDENT_PARAMS]
    name = controls.select(
        "Prediction", "prediction", _listed(options, "prediction"), gone="prediction", width=270, clears=about_it
    )
    if name not in fields:
        with st.popover("Files", icon=":material/folder_copy:"):
            _file_patterns({})
        return None
    params.pin("prediction", name)  # Otherwise a filter could put another in its place, under this one's target.
    prediction = fields[name]
    beside = {name: field for name, field in fields.items() if field.first.step in (prediction.first.step, None)}
    guess = triplet_around(prediction, beside)
    controls.select("Task", "task", [_AUTOMATIC, *TASKS], width=140, clears=_DEPENDENT_PARAMS)
    with st.popover("Tensors", icon=":material/swap_horiz:"):
        names = _listed([_NONE, *beside], "target", guess.target)
        target = controls.select(
            "Target", "target", names, guess.target or _NONE, gone="target", clears=_DEPENDENT_PARAMS
        )
        guess = triplet_around(prediction, beside, target) if params.get("target") else guess
        input_name = controls.select(
            "Input", "input", _listed([_NONE, *beside], "input", guess.input), guess.input or _NONE, gone="input"
        )
        chosen = {
            key: beside[field_name]
            for key, field_name in zip(_FIELDS, (name, target, input_name), strict=True)
            if field_name in beside
        }
        for key, field in chosen.items():
            if not field.is_in_files and field.axes:
                with st.expander(f"Role and axes of the {key}", type="compact"):
                    corrections.editor(field.first, key)
    if (table := prediction.first.entry.table) and table.groups:
        controls.text("Rows", "where", placeholder=f"Such as {next(iter(table.groups))}=…", width=180)
    if prediction.keys or (len(fields) > len(_FIELDS) and not view.run.log().worker):
        with st.popover("Files", icon=":material/folder_copy:"):
            _file_patterns(chosen)
    if target == _NONE:
        guess = replace(guess, target=None, other_targets=())
    return replace(guess, input=None if input_name == _NONE else input_name), prediction.listed


def _listed(names: Sequence[str], key: str, guess: str | None = None) -> list[str]:
    """Returns as many names as a select box can take, including the chosen one."""
    return list(
        dict.fromkeys([*names[:_MAX_OPTIONS], *(name for name in (guess, params.get(key)) if name and name in names)])
    )


def _file_patterns(chosen: Fields) -> None:
    st.caption("Gather a file for each sample by a pattern. A star stands for the part of the path that varies.")
    for key in _FIELDS:
        files = chosen[key].files if key in chosen else ()
        now = pattern_of([file.name for file in files]) if len(files) > 1 else ""
        put = partial(_gather_by, key)
        label = f"Files of the {key}" + (f" ({len(files):,})" if files else "")
        st.text_input(label, now, placeholder=f"Such as {key}_*", **events.bind(f"files_of_{key}", now, put))
    controls.select("Pair samples by", "pair_by", [_AUTOMATIC, "name", "order"], clears=_DEPENDENT_PARAMS)


def _gather_by(key: str, pattern: str) -> None:
    params.put(**{**dict.fromkeys(["follow", *_DEPENDENT_PARAMS]), key: pattern.strip()})


def choose_scoring_options(view: View) -> ScoringOptions:
    with st.popover("Labels", icon=":material/label:"):
        ignore = controls.text("Ignore the label", "ignore", placeholder="automatic; or a number, or none")
        with st.container(horizontal=True):
            first = controls.select("Labels count from", "first_label", [_AUTOMATIC, "0", "1"])
            shift = controls.select("Shift tokens by", "shift", [_AUTOMATIC, "0", "1"])
        with st.container(horizontal=True):
            scores = controls.select("A lone score is", "scores", [_AUTOMATIC, "logits", "probabilities"])
            scale = controls.typed_numbers("Divide depth by", "depth_scale", placeholder=_AUTOMATIC)
        names = label_files.choose("Class names", "classes", view.run, None, None, lambda: None)
    chosen, task = names(), controls.chosen("task", [_AUTOMATIC, *TASKS])
    return ScoringOptions(
        task=None if task == _AUTOMATIC else task,
        ignore=None if ignore == _NONE else int(ignore) if re.fullmatch("-?[0-9]{1,18}", ignore) else "automatic",
        scores=None if scores == _AUTOMATIC else scores,
        first_label=None if first == _AUTOMATIC else int(first),
        shift=None if shift == _AUTOMATIC else int(shift),
        depth_scale=scale[0] if scale and scale[0] > 0 else None,
        pair_by=pair_by if (pair_by := params.get("pair_by")) in ("name", "order") else None,
        where=params.get("where"),
        class_names=tuple(chosen.names) if chosen else () if params.get("classes") == _NONE else None,
    )


def score_or_ask(view: View, triplet: Triplet, anchor: Tensor, options: ScoringOptions) -> Scored | None:
    try:
        return cached.get(
            prediction_figures.scored, view.run, triplet, anchor, options, cached.PROGRESS, activity="Scoring"
        )
    except UndecidedError as error:
        st.info(f"**Nothing is scored until you choose.** {sentence(error.question)}", icon=":material/help:")
        with st.container(horizontal=True):
            for value, meaning in error.answers.items():
                st.button(
                    sentence(meaning), key=f"answer_{value}", on_click=partial(params.put, **{error.option: value})
                )
        return None


def choose_display(view: View, task: str) -> DisplayOptions:
    display = replace(DisplayOptions.recorded(view.run), most_side=320)
    with st.popover("Display", icon=":material/tune:"):
        display = replace(display, normalisation=_normalisation(display.normalisation))
        if task == "segmentation":
            opacity = controls.slider("Opacity over the input, %", "opacity", range(0, 101, 10), 70) / 100
            palette = controls.text("Palette", "palette", placeholder="black #e69f00 teal …")
            display = replace(display, opacity=opacity, palette=colours.parse_palette(palette))
        if task == "depth":
            colour_map = controls.select("Colour map", "colours", ["magma", "viridis", "cividis", "jet", "grey"])
            most = controls.typed_numbers("Maximum depth", "max_depth", placeholder="The target's")
            display = replace(
                display,
                colour_map=colour_map,
                max_depth=most[0] if most and most[0] > 0 else None,
                log_depth=controls.toggle("Log scale", "log"),
            )
    return display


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


def scores_and_samples(view: View, triplet: Triplet, anchor: Tensor, scored: Scored, display: DisplayOptions) -> None:
    if scored.scores:
        _metrics(scored, scored.scores)
    st.caption(" ".join(map(sentence, scored.described)))
    if scored.scores:
        _charts(view, triplet, anchor, scored, scored.scores, display)
    else:
        st.caption("There is no target, so nothing is scored. Choose one under Tensors.")
    followed, display = _samples(view, triplet, anchor, display, scored)
    if followed is not None and len(view.selection.history(anchor.name)) > 1:
        st.subheader(f"Sample {followed} through training")
        arguments = view.selection.over_steps(), triplet, anchor.name, scored.options
        strip: Cards | Passages
        if scored.task == "tokens" and scored.scores:
            strip = cached.get(token_figures.through_training, *arguments, followed, cached.PROGRESS)
        else:
            strip = cached.get(
                prediction_figures.through_training,
                *arguments,
                replace(display, most_side=192),
                followed,
                cached.PROGRESS,
            )
        steps = [frame.step for frame in (strip.cards if isinstance(strip, Cards) else strip.passages)]
        now = steps.index(anchor.step) if anchor.step in steps else None
        show.figure(strip, "strip", size=88, selected=now, on_pick=lambda index: params.put(step=steps[index]))


def _metrics(scored: Scored, scores: Scores) -> None:
    with st.container(horizontal=True, gap="large", vertical_alignment="bottom"):
        for key, title in METRIC_TITLES.items():
            if key in scores.metrics:
                st.metric(title, number(scores.metrics[key], 4), width="content")
        st.space("stretch")
        build = partial(prediction_figures.sample_scores, scored, scores)
        show.save_menu("sample_scores", scored.title("scores of each sample"), build, "Scores of every sample")


def _charts(
    view: View, triplet: Triplet, anchor: Tensor, scored: Scored, scores: Scores, display: DisplayOptions
) -> None:
    arguments = view.selection.over_steps(), triplet, anchor.name, scored.options, cached.PROGRESS
    curves = cached.get(prediction_figures.metrics_over_steps, *arguments, activity="Scoring every step")
    drawings = [
        partial(show.figure, curve, f"metric_{curve.y_title}", heading=f"{curve.title.what} over steps")
        for curve in curves
    ]
    if scored.task == "segmentation":
        drawings.append(
            partial(
                show.figure, prediction_figures.overlaps(scored, scores, display), "overlaps", heading="IoU by class"
            )
        )
    if scored.task == "regression" and "target" in scores.by_sample:
        drawings.append(partial(show.figure, prediction_figures.against_target(scored, scores), "against_target"))
    if scored.task == "classification" and (matrix := prediction_figures.confusion(scored, scores)):

        def picked(cell: list[int]) -> None:
            _list_cell(matrix.down.keys[cell[0]], matrix.across.keys[cell[1]])

        drawings.append(
            partial(show.figure, matrix, "confusion", on_pick=picked, size=min(32 * len(matrix.values), 380))
        )
    tables = [partial(_confused_pairs, scored, scores)] if len(scores.confusion) else []
    tables += [partial(_by_class, scored, scores)] if scores.by_class.size else []
    if len(drawings) == 1:
        _side_by_side([drawings, tables])
    else:
        _side_by_side([[draw] for draw in drawings])
        _side_by_side([[draw] for draw in tables])


def _side_by_side(columns: Sequence[Sequence[Callable[[], object]]]) -> None:
    if columns:
        for column, draws in zip(st.columns(max(len(columns), 2), gap="medium"), columns, strict=False):
            with column:
                for draw in draws:
                    draw()


def _list_cell(target: object, predicted: object) -> None:
    params.put(cell=f"{target} {predicted}", samples_page=None, follow=None)


def _confused_pairs(scored: Scored, scores: Scores) -> None:
    table = prediction_figures.confused_pairs(scored, scores)
    st.markdown("**Commonest mistakes**")
    if not table.cells:
        st.caption("There are none.")
    elif scored.task != "classification":
        show.figure(table, "confused_pairs", size=190)
    else:
        cells = [(row["target id"], row["predicted id"]) for row in table.cells]
        ticked = next((row for row, cell in enumerate(cells) if cell == params.numbers("cell")), None)

        def picked(row: int | None) -> None:
            if row is None:
                params.put(cell=None, samples_page=None)
            else:
                _list_cell(*cells[row])

        hint = "Click a row to list its samples."
        show.figure(table, "confused_pairs", size=190, selected=ticked, on_pick=picked, hint=hint)


def _by_class(scored: Scored, scores: Scores) -> None:
    st.markdown("**By class**")
    show.figure(
        prediction_figures.by_class(scored, scores), "by_class", size=400 if scored.task == "multilabel" else 190
    )


def _samples(
    view: View, triplet: Triplet, anchor: Tensor, display: DisplayOptions, scored: Scored
) -> tuple[int | None, DisplayOptions]:
    """Shows a page of samples, and returns the sample to follow and the display options with the chosen slice."""
    cell = params.numbers("cell") if scored.task == "classification" else ()
    with toolbar():
        st.subheader("Samples", width="stretch")
        orders = ["Worst first", "In order"]
        by = controls.segments("Order", "order", orders, label_visibility="collapsed") if scored.scores else None
        order = scored.samples(by == "Worst first", cell)
        if len(cell) == 2:
            label = f"Show all, not {plural(len(order), 'sample')} of one cell"
            st.button(label, on_click=lambda: params.put(cell=None, samples_page=None), icon=":material/close:")
        per_page = 4 if scored.task in ("segmentation", "depth", "image", "tokens") else 14
        page = controls.page_of("samples_page", len(order), per_page, "samples")
    if scored.slices:
        depth = controls.slider("Slice", "slice", ["worst", *map(str, range(scored.slices))], "worst")
        display = replace(display, slice=None if depth == "worst" else int(depth))
    shown = order[page.start : page.stop]
    followed = params.index("follow", scored.size)
    if followed is None and shown:
        followed = shown[0]
    arguments = view.run, triplet, anchor, scored.options
    cards: Cards | Passages
    if scored.task == "tokens" and scored.scores:
        cards = cached.get(token_figures.passages, *arguments, shown)
    else:
        cards = cached.get(prediction_figures.samples, *arguments, cached.Derived(scored.scores), display, shown)
    selected = shown.index(followed) if followed in shown else None
    show.figure(cards, "samples", selected=selected, on_pick=lambda index: params.put(follow=shown[index]))
    return followed, display
