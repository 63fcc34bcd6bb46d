"""Figures of a data set's samples: what a model was given, and the samples that are worth a look."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensorlib.analysis.samples import review
from tensorlib.analysis.samples.review import Copies
from tensorlib.analysis.tabulation import Row
from tensorlib.core.data import Array
from tensorlib.core.run import Run
from tensorlib.core.samples import IGNORED, Example, Split
from tensorlib.core.summary import Summary
from tensorlib.core.text import number, shape_text
from tensorlib.figures import fed_tokens, pixels
from tensorlib.figures.figure_types import (
    Binned,
    Card,
    Cards,
    Column,
    Histogram,
    Line,
    Lines,
    Passages,
    Table,
    Title,
    remarks_of,
)
from tensorlib.figures.panels import DisplayOptions
from tensorlib.figures.pixels import Normalisation
from tensorlib.reduce.distribution import Bars

_BINS, _MOST_CLASSES, _MOST_FEATURES, _MOST_MASK_VALUES = 40, 1000, 12, 256
_TAIL = 0.2  # Per cent of the values at each end, which would otherwise dull every picture.
_COLOURS = ("red", "green", "blue")


def _title(splits: Sequence[Split], what: str) -> Title:
    steps = [step for split in splits for step in (split.samples["first_step"].min(), split.samples["last_step"].max())]
    return Title.over(" and ".join(split.name for split in splits), what, steps)


def _partial_remarks(splits: Sequence[Split]) -> list[str]:
    return [
        f"Of {split.name}, only the first {len(split):,} samples are followed."
        for split in splits
        if split.info.unfollowed_visits
    ]


def sample_name(split: Split, row: int) -> str:
    index, path = split.index_of(row), split.path_of(row)
    return " · ".join(filter(None, ["sample" if index is None else f"#{index}", path.rpartition("/")[2]]))


def _identity(split: Split, row: int, prefix: str = "") -> Row:
    cells: Row = {"split": split.name, "index": split.index_of(row), "path": split.path_of(row) or None}
    cells["label"] = split.label_text(split.samples["label"][row]) or None
    return {f"{prefix}{key}": value for key, value in cells.items()}


def _identity_columns(prefix: str = "") -> list[Column]:
    return [
        Column(f"{prefix}split"),
        Column(f"{prefix}index", "text"),
        Column(f"{prefix}path"),
        Column(f"{prefix}label"),
    ]


def overview(splits: Sequence[Split]) -> Table:
    def cells(split: Split) -> Row:
        samples = split.samples
        row: Row = {"split": split.name, "line": split.info.source, "samples": len(split)}
        row["visits"] = float(samples["visits"].mean()) if split.info.source else None
        if split.info.input_kind == "tokens":
            lengths = dict.fromkeys(f"{length:,}" for length in (samples["length"].min(), samples["length"].max()))
            return row | {"input": f"{' to '.join(lengths)} tokens"}
        revisited, (mean, std) = samples[samples["visits"] > 1], review.moments_of(split)
        has_identity = len(revisited) and (revisited["index"] >= 0).all() and split.info.is_training
        changed = 100 * float(np.mean(revisited["changes"] > 0)) if has_identity else None
        return row | {"input": shape_text(split.info.shape), "mean": mean, "std": std, "changed": changed}

    columns = (
        *(Column("split"), Column("line"), Column("samples", "count"), Column("visits", "number", "visits each")),
        *(Column("input"), Column("mean", "number"), Column("std", "number")),
        Column("changed", "percent", "changed between visits", "As augmentation changes them."),
    )
    return Table(
        title=_title(splits, "splits"),
        columns=columns,
        cells=list(map(cells, splits)),
        remarks=remarks_of(*_partial_remarks(splits)),
    )


# Inputs.


def normalisation_of(run: Run, splits: Sequence[Split]) -> Normalisation:
    """Map every split's values to pixels as training's are mapped, so that a difference between them shows."""
    if (recorded := DisplayOptions.recorded(run).normalisation).mean:
        return recorded
    values = next((split.values for split in splits if split.values.size), np.zeros(0))
    values = values[np.isfinite(values)]
    low, high = np.percentile(values, [_TAIL, 100 - _TAIL]).tolist() if values.size else (0, 0)
    return Normalisation((min(-low / (high - low), 1),), (1 / (high - low),)) if low < high else Normalisation()


def _panels(example: Example, normalisation: Normalisation) -> dict[str, Array]:
    given = example.arrays["input"]
    if len(normalisation.mean) not in (0, 1, len(given)) or given.dtype == np.uint8:
        normalisation = Normalisation()
    picture = pixels.restored(np.moveaxis(given, 0, -1), normalisation)
    target = np.squeeze(example.arrays.get("target", np.zeros(0)))
    if (
        target.ndim == 2
        and min(target.shape) > 3
        and not (target % 1).any()
        and len(np.unique(target)) < _MOST_MASK_VALUES
    ):
        mask = pixels.label_map(target.astype(np.int64), IGNORED)
        return {"input": picture, "target": pixels.over(mask, picture, 0.6)}
    if target.ndim == 3 and 3 in target.shape[::2]:
        target = np.moveaxis(target, 0, -1) if len(target) == 3 else target
        return {"input": picture, "target": pixels.restored(target, Normalisation())}
    is_a_map = target.ndim == 2 and min(target.shape) > 3
    return {"input": picture} | ({"target": pixels.restored(target[..., None], Normalisation())} if is_a_map else {})


def examples(
    run: Run, splits: Sequence[Split], shown: Sequence[tuple[Split, Example]], what: str, captions: Sequence[str] = ()
) -> Cards | Passages | Table:
    """Show samples as they were given: as pictures, as tokens, or as rows of features."""
    shown_splits = list(dict.fromkeys(split for split, _ in shown)) or splits[:1]
    title, kind = _title(shown_splits, what), shown_splits[0].info.input_kind
    headings = [
        f"{split.name} " * (len(shown_splits) > 1) + sample_name(split, example.row) for split, example in shown
    ]
    texts = captions or [split.label_text(split.samples["label"][example.row]) for split, example in shown]
    if kind == "tokens":
        named = [" · ".join(filter(None, pair)) for pair in zip(headings, texts, strict=True)]
        return fed_tokens.passages(run, shown, named, title)
    if kind == "pictures":
        normalisation = normalisation_of(run, splits)
        cards = [
            Card(
                split.index_of(example.row) or 0,
                example.step,
                _panels(example, normalisation),
                text,
                scores=_identity(split, example.row),
                name=split.path_of(example.row),
            )
            for (split, example), text in zip(shown, texts, strict=True)
        ]
        return Cards(title=title, cards=tuple(cards), headings=tuple(headings))
    rows = [example.arrays["input"].ravel().tolist() for _, example in shown]
    cells: list[Row] = [
        {"sample": heading, "label": text, **{str(feature): value for feature, value in enumerate(values[:1024])}}
        for heading, text, values in zip(headings, texts, rows, strict=True)
    ]
    width = max(map(len, rows), default=0)
    columns = (
        Column("sample"),
        Column("label", label="" if not captions else "about"),
        *(Column(str(feature), "number") for feature in range(min(width, _MOST_FEATURES))),
    )
    remark = f"These are the first {_MOST_FEATURES} of {width:,} values." if width > _MOST_FEATURES else None
    return Table(title=title, columns=columns, cells=cells, remarks=remarks_of(remark))


def some_examples(split: Split, count: int) -> list[Example]:
    """Return examples of different samples, which begin with the randomly chosen ones."""
    by_row: dict[int, Example] = {}
    for example in split.examples:
        by_row.setdefault(example.row, example)
    return list(by_row.values())[:count]


def _overlaid(
    splits: Sequence[Split], arrays: Sequence[Array], what: str, is_whole: bool, remark: str | None
) -> Histogram:
    finite = [values[np.isfinite(values)].astype(np.float64) for values in arrays]
    together = np.concatenate(finite)
    low, high = (together.min(), together.max()) if together.size else (0, 0)
    if is_whole or low == high:
        width = np.ceil((high - low + 1) / _BINS)
        edges = low - 0.5 + width * np.arange(np.ceil((high - low + 1) / width) + 1)
    else:
        edges = np.linspace(low, high, _BINS + 1)
    parts = []
    for split, values, kept in zip(splits, arrays, finite, strict=True):
        holes = int(np.isnan(values).sum()), int(np.isposinf(values).sum()), int(np.isneginf(values).sum())
        summary = Summary(values.size, *holes, int(np.sum(kept == 0)), None, None, None, None, integer=is_whole)
        if kept.size:
            summary = replace(summary, min=kept.min(), max=kept.max(), mean=kept.mean(), std=kept.std())
        parts.append(Binned(split.name, split.name, None, summary, Bars(edges, np.histogram(kept, edges)[0])))
    return Histogram(
        title=_title(splits, what), parts=tuple(parts), style="overlaid", exact=is_whole, remarks=remarks_of(remark)
    )


def channel_count(splits: Sequence[Split]) -> int:
    return min(int(split.values.shape[2]) for split in splits)


def channel_name(split: Split, channel: int) -> str:
    if split.info.input_kind != "pictures":
        return f"feature {channel}"
    return f"channel {channel}" + (f" ({_COLOURS[channel]} in RGB)" if split.values.shape[2] == len(_COLOURS) else "")


def channel_histogram(splits: Sequence[Split], channel: int) -> Histogram:
    remark = f"From {' and '.join(f'{len(split.values):,}' for split in splits)} random samples."
    return _overlaid(
        splits,
        [split.values[..., channel].ravel() for split in splits],
        channel_name(splits[0], channel),
        False,
        remark,
    )


def lengths(splits: Sequence[Split]) -> Histogram:
    return _overlaid(splits, [split.samples["length"] for split in splits], "lengths in tokens", True, None)


def target_histogram(splits: Sequence[Split]) -> Histogram:
    return _overlaid(splits, [split.samples["label"] for split in splits], "targets", False, None)


def class_balance(splits: Sequence[Split]) -> Table:
    labels = [split.samples["label"][np.isfinite(split.samples["label"])] for split in splits]
    named = np.arange(min(max(split.info.class_count for split in splits), _MOST_CLASSES))
    classes = np.unique(np.concatenate([named, *labels]))
    cells: list[Row] = [{"class": splits[0].label_text(label)} for label in classes]
    columns = [Column("class")]
    for split, split_labels in zip(splits, labels, strict=True):
        counts = np.bincount(classes.searchsorted(split_labels), minlength=len(classes))
        columns += [Column(split.name, "count"), Column(f"share of {split.name}", "percent", "share")]
        for row, count in zip(cells, counts.tolist(), strict=True):
            row |= {split.name: count, f"share of {split.name}": 100 * count / max(len(split_labels), 1)}
    return Table(title=_title(splits, "class balance"), columns=tuple(columns), cells=cells)


def faulty_rows(splits: Sequence[Split]) -> Table:
    """List the rows of text that were cut, or that have no label."""
    cells: list[Row] = []
    for split in splits:
        cut, empty = set(review.cut_rows(split).tolist()), set(review.rows_without_targets(split).tolist())
        for row in sorted(cut | empty, key=lambda row: (row not in empty, split.samples["index"][row])):
            what = " and ".join(word for word, rows in (("cut", cut), ("no label", empty)) if row in rows)
            sample = split.samples[row]
            targets = int(sample["targets"]) if sample["targets"] >= 0 else None
            cells.append(_identity(split, row) | {"fault": what, "tokens": int(sample["length"]), "labels": targets})
    columns = (*_identity_columns(), Column("fault"), Column("tokens", "count"), Column("labels", "count"))
    return Table(title=_title(splits, "rows that were cut or have no label"), columns=columns, cells=cells)


# Single samples.


def loss_over_visits(split: Split, row: int) -> Lines:
    visits = split.visits[split.visits["row"] == row]
    # Each visit is set beside the other samples' visits that came nearest to it.
    steps, losses = split.visits["step"], split.visits["loss"]
    around = [
        losses[slice(*np.clip(np.searchsorted(steps, step) + np.array([-200, 200]), 0, None))]
        for step in visits["step"]
    ]
    usual = [float(np.median(near[np.isfinite(near)])) if np.isfinite(near).any() else None for near in around]
    lines = (
        Line(sample_name(split, row), visits["step"], visits["loss"]),
        Line("median sample", visits["step"], usual),
    )
    return Lines(
        title=Title.over(f"{split.name} {sample_name(split, row)}", "loss at its visits", visits["step"]),
        lines=lines,
        y_title="loss",
    )


def visit_caption(split: Split, example: Example) -> str:
    visits = split.visits[(split.visits["row"] == example.row) & (split.visits["step"] == example.step)]
    losses = [f"loss {number(float(loss), 3)}" for loss in visits["loss"][:1] if np.isfinite(loss)]
    return " · ".join([f"step {example.step:,}", *losses])


def suspects(split: Split) -> Table:
    rows, predictions, losses = review.suspects(split), review.usual_predictions(split), review.last_losses(split)
    is_of_classes = split.info.target_kind == "class"
    score = "margin against its label" if is_of_classes else "mean loss"
    cells = [
        {"rank": rank, **_identity(split, row), "predicted": split.label_text(predictions[row]) or None}
        | {
            score: float(split.samples["suspicion"][row]),
            "last loss": float(losses[row]),
            "visits": int(split.samples["visits"][row]),
        }
        for rank, row in enumerate(rows.tolist(), 1)
    ]
    columns = (
        Column("rank", "count"),
        *_identity_columns()[1:],
        Column("predicted"),
        Column(score, "number"),
        Column("last loss", "number"),
        Column("visits", "count"),
    )
    when = "averaged over its visits" if split.info.is_training else "at its last evaluation"
    measure = "how far the best other logit lies above its label's" if is_of_classes else "its loss"
    method = f"A sample ranks by {measure}, {when}."
    return Table(
        title=_title([split], "likely wrong labels"),
        columns=columns,
        cells=cells,
        remarks=remarks_of(method, *_partial_remarks([split])),
    )


def suspect_examples(
    run: Run, splits: Sequence[Split], split: Split, count: int
) -> tuple[Cards | Passages | Table, list[int]]:
    """Show the most suspect samples whose inputs were kept, and return their rows."""
    kept = {example.row: example for example in split.examples}
    predictions = review.usual_predictions(split)
    losses = review.last_losses(split)
    rows = [row for row in review.suspects(split)[: 2 * count].tolist() if row in kept][:count]

    def caption(row: int) -> str:
        label, predicted = split.label_text(split.samples["label"][row]), split.label_text(predictions[row])
        if not label:
            return f"loss {number(float(losses[row]), 3)}"
        return f"labelled {label}" + (f", taken for {predicted}" if predicted not in ("", label) else "")

    figure = examples(
        run, splits, [(split, kept[row]) for row in rows], "most suspect samples", list(map(caption, rows))
    )
    return figure, rows


def copies(splits: Sequence[Split], found: Sequence[Copies]) -> Table:
    cells = [
        _identity(pairs.split, row)
        | _identity(pairs.other, other_row, "copy's ")
        | {"exact": not pairs.is_near, "labels differ": bool(differ)}
        for pairs in found
        for row, other_row, differ in zip(
            pairs.rows.tolist(), pairs.other_rows.tolist(), pairs.have_other_labels, strict=True
        )
    ]
    columns = (
        *_identity_columns(),
        *_identity_columns("copy's "),
        Column("exact", "flag"),
        Column("labels differ", "flag"),
    )
    return Table(
        title=_title(splits, "copies"), columns=columns, cells=cells, remarks=remarks_of(*_partial_remarks(splits))
    )


def copy_examples(run: Run, splits: Sequence[Split], pairs: Copies, count: int) -> Cards | Passages | Table | None:
    """Show one input for each exact copy, and both for a near one."""
    shown, captions = list[tuple[Split, Example]](), []
    # The sketches of near copies are of each sample's first visit.
    ours, theirs = (
        {example.row: example for example in sorted(split.examples, key=lambda example: -example.step)}
        for split in (pairs.split, pairs.other)
    )
    rows = list(zip(pairs.rows.tolist(), pairs.other_rows.tolist(), strict=True))
    if pairs.is_near:
        both = [(ours[row], theirs[other_row]) for row, other_row in rows if row in ours and other_row in theirs]
        shown = [side for pair in both[: count // 2] for side in zip((pairs.split, pairs.other), pair, strict=True)]
        return examples(run, splits, shown, "near copies, in pairs") if shown else None
    for row, other_row in rows:
        if len(shown) < count and (example := ours.get(row) or theirs.get(other_row)):
            shown.append((pairs.split, replace(example, row=row)))
            labels = [
                split.label_text(split.samples["label"][at])
                for split, at in ((pairs.split, row), (pairs.other, other_row))
            ]
            differing = f", labelled {labels[1]} there and {labels[0]} here" if labels[0] != labels[1] else ""
            captions.append(
                f"same as {sample_name(pairs.other, other_row).partition(' · ')[0]} of {pairs.other.name}{differing}"
            )
    return examples(run, splits, shown, f"copies in {pairs.other.name}", captions) if shown else None
