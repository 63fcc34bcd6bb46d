"""A tensor channel by channel."""

from dataclasses import replace

import numpy as np
import streamlit as st

from tensorlib.imaging.colours import Scale
from tensorlib.imaging.tiles import MOST_CELLS
from tensorlib.reduce import series, stored
from tensorlib.reduce.distribution import Distribution
from tensorlib.reduce.series import CHANNEL_FIGURES, Axis
from tensorlib.run import evenly
from tensorlib.tensors import Tensor
from tensorlib.text import listing, number, plural
from tensorlib.ui import cached, components, params, tables
from tensorlib.ui.view import View, toolbar
from tensorlib.ui.views import histograms

_MAP_CHANNELS, _MAP_BINS = 2048, 56
_MULTIPLES, _MULTIPLE_BINS = 24, 256
_MOST_CHANNELS = 2**20


def _axis(tensor: Tensor) -> int | None:
    if not tensor.shape or not tensor.data.size:
        st.info("This tensor has no channels.")
        return None
    along = params.select(
        "Channel axis",
        "axis",
        range(len(tensor.shape)),
        tensor.channel_axis,
        clears=["channel", "channels_page"],
        width=190,
        format_func=lambda axis: f"{axis}: {plural(tensor.shape[axis], 'channel')}",
    )
    if tensor.shape[along] > _MOST_CHANNELS:
        st.info(f"This axis has over {_MOST_CHANNELS:,} entries, too many to take one by one.")
        return None
    return along


def _pick(channel: int) -> None:
    params.put(channel=channel, range=None)


def by_channel(tensor: Tensor, axis: Axis, log: bool) -> None:
    with toolbar():
        if (along := _axis(tensor)) is None:
            return
        by = params.select("Sorted by", "order", ["index", *CHANNEL_FIGURES], width=190, clears=["channels_page"])
        as_map = (
            params.segments("Shown", "channels_as", ["Histograms", "Heat map"], clears=["channels_page"]) == "Heat map"
        )
        count = tensor.shape[along]
        page = params.page_of("channels_page", count, _MAP_CHANNELS if as_map else _MULTIPLES, "channels")
    order = np.arange(count)
    if by != "index":
        keys = cached.get(series.channel_figure, tensor, along, by) * (1 if by == "min" else -1)
        order = np.argsort(np.where(np.isnan(keys), -np.inf, keys), kind="stable")
    shown = order[page.start : page.stop].tolist()
    selected = params.index("channel", count)
    with st.container():
        if selected is not None:
            with st.container(horizontal=True, vertical_alignment="center"):
                st.subheader(f"Channel {selected}", width="content")
                st.button(
                    "Close",
                    on_click=lambda: params.put(channel=None, range=None),
                    type="tertiary",
                    icon=":material/close:",
                )
            histograms.detail(tensor, axis, log, (along, selected))
    if as_map:
        _heat_map(tensor, along, shown, axis)
    else:
        found = cached.get(series.of_channels, tensor, along, shown, replace(axis, bins=_MULTIPLE_BINS))
        items = [
            (channel, f"channel {channel}", summary, bars)
            for channel, (summary, bars) in zip(shown, found, strict=True)
        ]
        components.gallery("channels", items, log, selected, _pick, axis.magnitudes)
    figures = cached.get(stored.channels, tensor, along)
    columns = {key: getattr(figures, key) for key in ("min", "max", "mean", "std", "zeros", "non_finite")}
    tables.download(
        f"{tensor.name}.channels",
        lambda: ({"channel": at, **{key: values[at] for key, values in columns.items()}} for at in order),
    )


def _heat_map(tensor: Tensor, along: int, shown: list[int], axis: Axis) -> None:
    span = axis.span([Distribution(cached.get(stored.summary, tensor))])
    bars = cached.get(stored.channel_bars, tensor, along, span, _MAP_BINS, axis.magnitudes)
    counts, middles = bars.counts[shown].astype(np.float64), (bars.edges[:-1] + bars.edges[1:]) / 2
    labels = [number(float(10**middle if axis.magnitudes else middle), 2) for middle in middles]
    components.heat_map(
        "channel_values",
        "count",
        counts,
        Scale(1, max(float(counts.max()), 2), log=True),
        ("channel", shown),
        ("magnitude" if axis.magnitudes else "value", labels),
        counts == 0,
        lambda cell: _pick(shown[cell[0]]),
    )
    outside = f" {plural(bars.below + bars.above, 'value')} outside this range." if bars.below + bars.above else ""
    st.caption(f"Click a row for that channel's histogram.{outside}")


def over_steps(view: View, tensor: Tensor) -> None:
    with toolbar():
        if (along := _axis(tensor)) is None:
            return
        figure = params.select("Figure", "figure", list(CHANNEL_FIGURES), width=190)
        page = params.page_of("channels_page", tensor.shape[along], _MAP_CHANNELS, "channels")
    every = [one for one in view.history(tensor.name) if one.step is not None]
    if len(every) < 2:
        st.info("This tensor was saved only once, so there is nothing to follow over steps.")
        return
    history = evenly(every, min(MOST_CELLS // len(page), 400))
    values, absent = cached.get(
        series.channels_by_step, history, along, figure, page, cached.PROGRESS, doing="Reading every step"
    )
    known = values[~absent & np.isfinite(values)]
    # Once a channel blows up, a linear scale would show nothing else.
    wide = known.size and known.min() >= 0 and known.max() / 100 > np.quantile(known, 0.5, method="lower") > 0
    steps = [one.step for one in history]

    def open_it(cell: list[int]) -> None:
        params.put(view="Channels", channel=page[cell[0]], step=steps[cell[1]], range=None, channels_page=None)

    events = series.turning_points(values, absent)
    components.heat_map(
        "channel_steps",
        figure,
        values,
        Scale.of(known, log=bool(wide)),
        ("channel", page),
        ("step", steps),
        absent,
        open_it,
        flagged=[row for row, _, _ in events],
    )
    if events:
        told = [f"{page[row]} {what} at step {steps[column]:,}" for row, column, what in events]
        st.markdown(f":orange[◀] Channel {listing(told, 6)}.")
    thinned = f" Showing {len(history)} of {len(every):,} steps, evenly spaced." if len(history) < len(every) else ""
    st.caption(f"Click a cell for that channel at that step.{thinned}")
