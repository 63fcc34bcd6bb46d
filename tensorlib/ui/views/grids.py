"""A tensor as tiles, and the whole network as such."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

import streamlit as st

from tensorlib.health.layers import dead_along
from tensorlib.imaging import pictures, tiles
from tensorlib.imaging.colours import Scale
from tensorlib.imaging.tiles import Axes, Tiles
from tensorlib.model import Role, TensorlibError
from tensorlib.predictions import panels, triplets
from tensorlib.predictions.panels import Card, Look
from tensorlib.reduce import stored
from tensorlib.reduce.series import Axis
from tensorlib.run import Run, evenly
from tensorlib.tensors import Tensor
from tensorlib.text import figures_line, listing, non_finite_line, shape_text
from tensorlib.ui import cached, components, params
from tensorlib.ui.text import code, explaining
from tensorlib.ui.view import View, choose_tensor, describe, toolbar
from tensorlib.ui.views import histograms

_PARTS = ("batch", "channel", "rows", "columns", "colour")
_NETWORK_LAYERS, _NETWORK_CHANNELS = 24, 16
_PLAY_SECONDS = 0.7


def _cut(
    tensor: Tensor,
    axes: Axes,
    sample: int | None,
    at: Mapping[int, int],
    channels: Sequence[int],
    cells: int = tiles.MOST_CELLS,
) -> Tiles:
    return tiles.cut(tensor.data, axes, sample, at, channels, cells)


def axes_control(tensor: Tensor) -> tuple[Axes, dict[int, int]]:
    """What each axis is drawn as, and where the others are sliced."""
    rank = len(tensor.shape)
    axes, given = tiles.guess_axes(tensor), params.get("axes").split(",")
    if params.get("axes") and len(given) == rank:
        axes = Axes(
            **{
                part: axis
                for axis, part in enumerate(given)
                if part in _PARTS and (part != "colour" or tensor.shape[axis] == 3)
            }
        )
    parts = [next((part for part, at in asdict(axes).items() if at == axis), "slice") for axis in range(rank)]

    def assign(axis: int) -> None:
        part = st.session_state[f"axis_part_{axis}"]
        swapped = [parts[axis] if own == part != "slice" else own for own in parts]
        params.put(axes=",".join([*swapped[:axis], part, *swapped[axis + 1 :]]), channel=None, channels_page=None)

    at = {}
    for axis, size in enumerate(tensor.shape):
        with st.container(horizontal=True):
            st.session_state[f"axis_part_{axis}"] = parts[axis]
            options = [*_PARTS[: 5 if size == 3 else 4], "slice"]
            st.selectbox(f"Axis {axis}, of {size:,}", options, key=f"axis_part_{axis}", on_change=assign, args=[axis])
            if parts[axis] == "slice" and size:
                at[axis] = params.whole("At", f"at{axis}", 0, size - 1, 0)
    return axes, at


def sample_control(count: int, label: str = "Sample") -> int | None:
    """None for the mean."""
    if count < 2:
        return 0
    if count > 512:
        return None if params.toggle("Mean", "mean") else params.whole(label, "sample", 0, count - 1, 0, width=130)
    chosen = params.select(label, "sample", [*map(str, range(count)), "mean"], width=130)
    return None if chosen == "mean" else int(chosen)


def scale_for(view: View, tensor: Tensor, scaling: str) -> Scale | None:
    if scaling == "Per channel":
        return None
    return cached.get(
        tiles.scale_of, evenly(view.history(tensor.name), 200) if scaling == "Fixed over steps" else [tensor]
    )


def _remarks(page: Tiles, dead: Sequence[int]) -> str:
    pooled = (
        f"Each cell stands for {page.pool[0]}×{page.pool[1]} values, "
        "and shows their NaN or else their largest magnitude."
        if page.pooled
        else ""
    )
    return " ".join(filter(None, [f":orange[Dead: {listing(dead, 16)}.]" if dead else "", pooled]))


def one_tensor(
    view: View, tensor: Tensor, axes: Axes, at: dict[int, int], sample: int | None, order: str, scaling: str
) -> None:
    drawn = ", ".join(
        next((part for part, own in asdict(axes).items() if own == axis), f"at {at.get(axis, 0)}")
        for axis in range(len(tensor.shape))
    )
    describe(tensor, drawn and f"drawn as {drawn}")
    summary, scale = cached.get(stored.summary, tensor), scale_for(view, tensor, scaling)
    count = 1 if axes.channel is None else tensor.shape[axes.channel]
    channels = [0] if axes.channel is None else cached.get(tiles.channel_order, tensor, axes.channel, order)
    selected = params.index("channel", count) if axes.channel is not None else None
    each = tiles.tiles_per_page(tensor.shape, axes)
    beside = _input_and_prediction(view, tensor, sample) if axes.batch == 0 and not tensor.is_parameter_shaped else None
    main, side = st.columns([5, 1.15], gap="medium") if beside else (st.container(), st.empty())
    with main:
        with st.container(horizontal=True, vertical_alignment="bottom"):
            st.markdown(
                figures_line(summary) + (f" :red-badge[{non_finite_line(summary)}]" if summary.non_finite else ""),
                width="stretch",
            )
            page = params.page_of(
                "channels_page", count, each, "channels", channels.index(selected) // each if selected else 0
            )
        shown = cached.get(_cut, tensor, axes, sample, at, channels[page.start : page.stop])
        dead = cached.get(dead_along, tensor, axes.channel)
        components.tiles(
            "grid", tensor.name, shown, scale, dead, selected, lambda channel: params.put(channel=channel, range=None)
        )
        st.caption(
            _remarks(shown, dead) + (" Click a channel to enlarge it." if shown.channels and selected is None else "")
        )
    if beside:
        with side:
            _input(beside, 128)
            _prediction(beside, 128)
    if selected is not None and axes.channel is not None and tensor.data.size:
        _enlarged(
            tensor,
            cached.get(_cut, tensor, axes, sample, at, [selected], tiles.MOST_CELLS // 4),
            scale,
            axes.channel,
            beside,
        )


def _enlarged(tensor: Tensor, channel: Tiles, scale: Scale | None, axis: int, beside: Card | None) -> None:
    with st.container(horizontal=True, vertical_alignment="center"):
        st.subheader(f"Channel {channel.channels[0]}", width="content")
        st.button(
            "Close", on_click=lambda: params.put(channel=None, range=None), type="tertiary", icon=":material/close:"
        )
    given = beside.panels.get("input") if beside and min(channel.values.shape[1:3]) > 1 else None
    large, *over, histogram = st.columns([1.2, 1, 2] if given is not None else [1, 2], gap="medium")
    with large:
        components.tiles(
            "enlarged",
            f"{tensor.name}.{channel.channels[0]}",
            replace(channel, channels=[]),
            scale or Scale.of(channel.values),
            tile_size=280,
        )
    if given is not None:
        with over[0]:
            heat = pictures.resized(tiles.paint(channel, None)[0], *given.shape[:2])
            components.cards(
                "overlaid",
                [Card(0, None, {"over the input": pictures.over(heat, given, 0.55)})],
                ["Over the input"],
                200,
            )
    with histogram:
        histograms.detail(tensor, Axis(48), False, (axis, channel.channels[0]))


def _card(run: Run, tensors: Sequence[Tensor], fixed: bool, sample: int) -> Card | None:
    """The input and the prediction of the batch that the layer outputs came from."""
    look = replace(Look.recorded(run), most_side=256)
    batch = [tensor for tensor in tensors if tensor.name.startswith("samples/") == fixed]
    for triplet in triplets.guess(run, batch):
        try:
            scored = panels.Batch(
                run, triplet, next(tensor for tensor in batch if tensor.name == triplet.prediction), look
            )
        except TensorlibError:
            continue
        if sample < scored.size:
            return scored.card(sample)
    for tensor in batch:
        if (
            tensor.role is Role.INPUT
            and (picture := panels.input_picture(tensor, sample, look.normalisation)) is not None
        ):
            return Card(sample, tensor.step, {"input": pictures.fitted(picture, look.most_side)})
    return None


def _input_and_prediction(view: View, tensor: Tensor, sample: int | None) -> Card | None:
    ends = [
        one
        for one in view.everything
        if one.role in (Role.INPUT, Role.TARGET, Role.PREDICTION) and one.step in (tensor.step, None)
    ]
    return None if sample is None else cached.get(_card, view.run, ends, tensor.name.startswith("samples/"), sample)


def _input(card: Card | None, side: int) -> None:
    if card and "input" in card.panels:
        components.cards("input", [Card(card.sample, card.step, {"input": card.panels["input"]})], ["Input"], side)


def _prediction(card: Card | None, side: int) -> None:
    if card and (card.top or "prediction" in card.panels):
        own = {name: pixels for name, pixels in card.panels.items() if name == "prediction"}
        components.cards("prediction", [replace(card, panels=own)], ["Prediction"], side)


def whole_network(view: View, layers: Sequence[Tensor], sample: int | None, order: str, scaling: str) -> None:
    card = _input_and_prediction(view, layers[0], sample)
    with toolbar():
        _input(card, 112)
        page = params.page_of("layers_page", len(layers), _NETWORK_LAYERS, "layers")
    for at, tensor in enumerate(layers[page.start : page.stop]):
        name, picture = st.columns([1, 6], vertical_alignment="center")
        with name:
            st.button(
                code(tensor.label.removeprefix("activations/")),
                f"open_layer_{at}",
                type="tertiary",
                on_click=choose_tensor,
                args=[tensor.name],
                kwargs={"view": None},
            )
        with picture, explaining():
            axes = tiles.guess_axes(tensor)
            most = _NETWORK_CHANNELS if axes.rows is not None else 256
            channels = [0] if axes.channel is None else cached.get(tiles.channel_order, tensor, axes.channel, order)
            own = None if sample is None else min(sample, tensor.shape[axes.batch] - 1) if axes.batch is not None else 0
            shown = cached.get(_cut, tensor, axes, own, {}, channels[:most], tiles.MOST_CELLS // len(page))
            dead = cached.get(dead_along, tensor, axes.channel)
            components.tiles(f"layer_{at}", tensor.name, shown, scale_for(view, tensor, scaling), dead, tile_size=48)
            facts = [
                shape_text(tensor.shape),
                f"{most} of {len(channels)} channels" * (len(channels) > most),
                "pooled" * shown.pooled,
            ]
            name.caption(" · ".join(filter(None, [*facts, f":orange[{len(dead)} dead]" * bool(dead)])))
    _prediction(card, 112)


def play_control(view: View) -> None:
    def toggle() -> None:
        st.session_state["playing"] = not st.session_state.get("playing")
        if st.session_state["playing"] and view.step == view.steps[-1]:
            params.put(step=view.steps[0])

    if len(view.steps) > 1:
        playing = st.session_state.get("playing")
        st.button(
            "Pause" if playing else "Play",
            key="play",
            on_click=toggle,
            icon=f":material/{'pause' if playing else 'play_arrow'}:",
        )


def play_on(view: View) -> None:
    """At the end of the page, once this step has been drawn."""
    if st.session_state.get("playing"):
        later = [step for step in view.steps if step > (view.step or 0)]
        st.session_state["playing"] = bool(later)
        if later:
            time.sleep(_PLAY_SECONDS)
            params.put(step=later[0])
        st.rerun()
