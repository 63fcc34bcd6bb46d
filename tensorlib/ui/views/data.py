"""The sections of the Data page."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import streamlit as st

from tensorlib.analysis.samples import review
from tensorlib.core.data import Progress
from tensorlib.core.samples import Split
from tensorlib.core.text import plural
from tensorlib.figures import sample_figures
from tensorlib.figures.figure_types import Figure
from tensorlib.ui import cached, controls, params, show
from tensorlib.ui.markdown import code
from tensorlib.ui.view import View, toolbar

Result = TypeVar("Result")
VIEWS = ["Inputs", "Wrong labels", "Copies"]
_EXAMPLES = {"pictures": 6, "tokens": 4, "features": 8}
_SUSPECTS = {"pictures": 21, "tokens": 6, "features": 12}
_HISTOGRAMS, _MOST_PAIRS = 6, 6


@st.cache_resource(max_entries=4, show_spinner=False)
def _results_of(version: str) -> dict[str, Any]:
    """The tables are too large to copy out of a cache at every click. A search refers to them, so both go together."""
    return {}


def _kept(view: View, activity: str, work: Callable[[Progress], Result]) -> Result:
    version = cached.key_of(review.splits_of, (view.run,))
    if activity not in (results := _results_of(version)):
        results[activity] = cached.waiting(version + activity, work, activity)
    return cast(Result, results[activity])


def splits_of(view: View) -> list[Split]:
    return _kept(view, "Reading the samples", lambda progress: review.splits_of(view.run, progress))


def inputs(view: View, splits: Sequence[Split], compared: Sequence[Split]) -> None:
    show.figure(sample_figures.overview(splits), "splits")
    kind = compared[0].info.input_kind
    st.subheader("As the model is given them" if compared[0].info.source else "Samples")
    for place, (column, split) in enumerate(zip(st.columns(len(compared), gap="medium"), compared, strict=True)):
        with column:
            st.markdown(code(split.name))
            shown = [
                (split, example) for example in sample_figures.some_examples(split, _EXAMPLES[split.info.input_kind])
            ]
            _examples(
                sample_figures.examples(view.run, splits, shown, "random samples") if shown else None,
                f"examples_{place}",
            )
    alike = [split for split in compared if split.info.input_kind == kind]
    _lengths(alike) if kind == "tokens" else _channels([split for split in alike if split.values.size])
    _targets([split for split in compared if split.info.target_kind == compared[0].info.target_kind])
    _over_epochs(view, splits, compared[0])


def _examples(figure: Figure | None, key: str) -> None:
    if figure is None:
        st.caption("No inputs were kept, as there was no room for them within max_bytes.")
    else:
        show.figure(figure, key)


def _channels(splits: Sequence[Split]) -> None:
    if not splits:
        return
    noun = "channels" if splits[0].info.input_kind == "pictures" else "features"
    with toolbar():
        st.subheader(noun.capitalize(), width="stretch")
        page = controls.page_of("features_page", sample_figures.channel_count(splits), _HISTOGRAMS, noun)
    columns, remarks = st.columns(3), dict[str, None]()
    for place, channel in enumerate(page):
        with columns[place % len(columns)]:
            figure = sample_figures.channel_histogram(splits, channel)
            remarks |= dict.fromkeys(
                show.figure(figure, f"channel_{place}", size=190, heading=figure.title.what, small=True)
            )
    st.caption(" ".join(remarks))


def _lengths(splits: Sequence[Split]) -> None:
    left, right = st.columns(2, gap="medium")
    with left:
        st.subheader("Lengths")
        show.figure(sample_figures.lengths(splits), "lengths", size=220)
    with right:
        st.subheader("Rows that were cut or have no label")
        table = sample_figures.faulty_rows([split for split in splits if not split.info.is_generated] or splits)
        if table.cells:
            counts = {word: sum(word in str(row["fault"]) for row in table.cells) for word in ("cut", "no label")}
            hint = f"{plural(counts['cut'], 'row')} cut, and {counts['no label']:,} without a label."
            show.figure(table, "faulty_rows", size=220, hint=hint)
        else:
            st.caption("There are none.")


def _targets(splits: Sequence[Split]) -> None:
    if splits[0].info.target_kind == "class":
        st.subheader("Class balance")
        show.figure(sample_figures.class_balance(splits), "class_balance", size=330)
    elif splits[0].info.target_kind == "number":
        st.subheader("Targets")
        show.figure(sample_figures.target_histogram(splits), "targets", size=220)


def _over_epochs(view: View, splits: Sequence[Split], split: Split) -> None:
    rows = [example.row for example in split.examples]
    followed = sorted({row for row in rows if rows.count(row) > 1}, key=lambda row: (-rows.count(row), row))[:4]
    if not followed:
        return
    with toolbar():
        st.subheader("One sample over epochs", width="stretch")
        row = controls.select(
            "Sample",
            "visited",
            followed,
            titled=lambda row: (
                f"{sample_figures.sample_name(split, row)}" + ("" if split.index_of(row) is not None else f" {row}")
            ),
            width=260,
            label_visibility="collapsed",
        )
    visits = sorted((example for example in split.examples if example.row == row), key=lambda example: example.step)
    visits = visits[:: max(len(visits) - 1, 1)] if split.info.input_kind == "tokens" else visits
    captions = [sample_figures.visit_caption(split, example) for example in visits]
    _examples(
        sample_figures.examples(
            view.run, splits, [(split, example) for example in visits], "one sample at its visits", captions
        ),
        "visits",
    )
    _loss_of(split, row)


def _loss_of(split: Split, row: int) -> None:
    figure = sample_figures.loss_over_visits(split, row)
    if sum(loss == loss for loss in figure.lines[0].ys) > 1:
        show.figure(figure, "sample_loss", size=200, heading=f"Loss of {figure.title.subject}")


def wrong_labels(view: View, splits: Sequence[Split], split: Split) -> None:
    table = sample_figures.suspects(split)
    if not table.cells:
        st.info(
            "Ranking needs each sample's target and the model's scores for it. Record a training, or save the scores "
            "beside the samples.",
            icon=":material/search_off:",
        )
        return
    if split.info.target_kind == "class":
        when = "On average over training," if split.info.is_training else "In the end,"
        disputed = int((split.samples["suspicion"] > 0).sum())
        st.markdown(
            f"{when} the model prefers another class for **{disputed:,}** of {plural(len(table.cells), 'sample')}."
        )
    figure, rows = sample_figures.suspect_examples(view.run, splits, split, _SUSPECTS[split.info.input_kind])
    ranked, picked = review.suspects(split).tolist(), params.index("suspect", len(split))
    if rows:
        selected = rows.index(picked) if picked in rows else None
        show.figure(
            figure,
            "suspect_examples",
            selected=selected,
            on_pick=lambda place: params.put(suspect=None if place is None else rows[place]),
        )
    if picked is not None:
        _loss_of(split, picked)
    show.figure(
        table,
        "suspects",
        size=420,
        selected=ranked.index(picked) if picked in ranked else None,
        on_pick=lambda place: params.put(suspect=None if place is None else ranked[place]),
        hint="Save the rows to clean the data from them.",
    )


def copies(view: View, splits: Sequence[Split]) -> None:
    near = _kept(view, "Searching for near copies", lambda _: review.near_copies_of_the_first(splits))
    found = [*review.all_copies(splits), *(pairs for pairs in near if len(pairs.rows))]
    found.sort(key=lambda pairs: pairs.other is pairs.split)
    unindexed = [split.name for split in splits if (split.samples["index"] < 0).all()]
    limits = "A copy has exactly the same input, or comes from the same file or place in a data set."
    if any(pairs.compared for pairs in near):
        limits += f" A near copy is far more like one sample of {code(near[0].other.name)} than like the others."
    for pairs in (pairs for pairs in near if pairs.skipped):
        part = f"Only {pairs.compared:,}" if pairs.compared else "None"
        limits += f" {part} of the samples of {code(pairs.split.name)} could be searched for near copies."
    if splits[0].samples["changes"].any():
        limits += " Augmentation hides copies in the inputs. Those of small local files are found by their bytes."
    limits += (
        f" Without a data loader, copies within {code(unindexed[0])} can't be told from repeated visits."
        if unindexed
        else ""
    )
    if not found:
        st.success(f"No copies were found. {limits}", icon=":material/check_circle:")
        return
    for place, pairs in enumerate(found[:_MOST_PAIRS]):
        relation = "have a near copy in" if pairs.is_near else "are also in"
        where = "repeat another of its own" if pairs.other is pairs.split else f"{relation} {code(pairs.other.name)}"
        differing, is_of_classes = int(pairs.have_other_labels.sum()), pairs.split.info.target_kind == "class"
        labelled = (
            f", {differing:,} of them with another label" if differing and (is_of_classes or not pairs.is_near) else ""
        )
        share = f"**{len(pairs.rows):,}** of {plural(pairs.compared, 'sample')}"
        st.markdown(f"In {code(pairs.split.name)}, {share} {where}{labelled}.")
        if figure := sample_figures.copy_examples(view.run, splits, pairs, _SUSPECTS[pairs.split.info.input_kind] // 3):
            show.figure(figure, f"copy_examples_{place}")
    show.figure(sample_figures.copies(splits, found), "copies", size=420, hint=limits)
