"""The sections of the compare page."""

import re
from dataclasses import asdict

import streamlit as st

from tensorlib import comparing
from tensorlib.comparing import Tolerance, detail
from tensorlib.comparing.pairing import Rules, Side
from tensorlib.imaging import tiles
from tensorlib.imaging.colours import Scale
from tensorlib.imaging.tiles import Tiles
from tensorlib.model import Comparison, Pair, Shape
from tensorlib.reduce import series
from tensorlib.tensors import Tensor
from tensorlib.text import listing, number
from tensorlib.ui import cached, charts, components, params, runs, shell, tables
from tensorlib.ui.text import code, explaining, sentence
from tensorlib.ui.view import View, toolbar

_ALL, _SAME = "all", "(this run)"
_NO_ERROR = 1e-9


def choose_sides(view: View) -> tuple[Side, Side] | None:
    others = [location for location in view.known_runs if location != view.location]
    typed = [params.get("b")] if params.get("b") not in ("", _SAME, *others) else []
    siblings = [location for location in others if _folder(location) == _folder(view.location)]
    titles = shell.run_titles([*others, *typed]) | {_SAME: "This run"}
    location = params.select(
        "Compare with",
        "b",
        [*others, *typed, _SAME],
        (siblings or [_SAME])[0],
        format_func=titles.get,
        accept_new_options=True,
        placeholder="Choose, or type a path",
        clears=["step_a", "step_b", "worker_b", "tensor"],
        width=260,
        help="This is B, and the sidebar's run is A. Type a path or a URL to open another.",
    )
    if location != _SAME and not params.get("b"):  # Whoever gets the link may have other runs to default to.
        params.put(b=location)
        st.rerun()
    other = view.run if location == _SAME else runs.opened(location)
    steps, workers = other.listed_steps(view.mode), other.workers()
    by_worker = other is view.run and len(workers) > 1
    by_step = other is view.run and not by_worker and len(steps) > 1
    if other is view.run and not (by_worker or by_step):
        return None
    # Within one run, A is the sidebar's step, and B the one before it.
    before = [step for step in steps if step < (view.step or 0)][-1:] or steps[1:2]
    step_a = _step("Step of A", "step_a", view.steps, view.step if by_step else None)
    step_b = _step("Step of B", "step_b", steps, before[0] if by_step else None)
    worker = workers[0] if workers else None
    if len(workers) > 1:
        default = next(name for name in workers if (name != view.worker) == by_worker or view.worker not in workers)
        worker = params.select("Worker of B", "worker_b", workers, default, width=140)
    return Side(view.run, step_a, view.worker), Side(other, step_b, worker)


def _folder(location: str) -> str:
    return re.sub(r"[^/:]*$", "", location)


def _step(label: str, key: str, steps: list[int], default: int | None) -> int | None:
    if len(steps) < 2:
        return None
    chosen = params.select(
        label, key, [_ALL, *map(str, steps)], _ALL if default is None else str(default), width=110, gone="step"
    )
    return None if chosen == _ALL else int(chosen)


def choose_rules(view: View) -> tuple[Rules, Tolerance]:
    with st.popover("Pairing and tolerance", icon=":material/tune:"):
        renames = params.text(
            "Rename A's tensors",
            "rename",
            placeholder=r"^backbone\.=encoder.  gamma$=weight",
            help="REGEX=NEW, with spaces between rules.",
        )
        by_order = params.toggle("Pair the rest by order and shape", "by_order")
        ignore_layout = params.toggle("Count a transposed copy as equal", "ignore_layout")
        with st.container(horizontal=True):
            rtol = params.typed_numbers("Relative tolerance", "rtol", placeholder="By dtype")
            atol = params.typed_numbers("Absolute tolerance", "atol", placeholder="By size")
    rules = Rules(
        view.match, [rule.rpartition("=")[::2] for rule in renames.split() if "=" in rule], by_order, view.mode
    )
    return rules, Tolerance(rtol[0] if rtol else None, atol[0] if atol else None, ignore_layout)


def show(a: Side, b: Side, rules: Rules, tolerance: Tolerance) -> None:
    result = cached.get(comparing.between, a, b, rules, tolerance, cached.PROGRESS, doing="Comparing")
    say = st.warning if comparing.differs(result) else st.success
    unpaired = [f"{title}: {listing(items, 6)}." for title, items in comparing.unpaired(result).items()]
    lines = [
        f"**{sentence(comparing.verdict(result))}**",
        *map(sentence, [*unpaired, *(item.reason for item in result.skipped[:3])]),
    ]
    say("  \n".join(lines), icon=":material/call_split:" if comparing.differs(result) else ":material/check_circle:")
    if not result.pairs:
        st.caption("Under Pairing and tolerance, give rename rules or pair by order.")
        return
    first = next((pair for pair in result.pairs if not pair.close), result.pairs[-1])
    steps = list(dict.fromkeys(pair.step for pair in result.pairs if pair.step is not None))
    with toolbar():
        st.subheader("Error along the network", width="stretch")
        step = params.select("At step", "at", steps, first.step, width=130) if len(steps) > 1 else first.step
    pairs = [pair for pair in result.pairs if pair.step in (step, None)]
    _depth(pairs)
    _table(result, pairs)
    by_name = {pair.name: pair for pair in pairs}
    with toolbar():
        st.subheader("One pair", width="stretch")
        default = next((pair for pair in pairs if not pair.close), pairs[0])
        pair = by_name[
            params.select("Pair", "pair", list(by_name), default.name, width=340, label_visibility="collapsed")
        ]
    with explaining():
        _pair(
            pair,
            a.run.tensor(pair.name, pair.step, pair.mode, pair.worker),
            b.run.tensor(pair.other_name, pair.other_step, rules.mode, b.worker),
        )


def _depth(pairs: list[Pair]) -> None:
    def error(pair: Pair) -> float:
        return (
            max(10 ** (-max(pair.sqnr_db, -120) / 20), _NO_ERROR)
            if pair.sqnr_db is not None
            else _NO_ERROR
            if pair.close
            else 1.0
        )

    rows = [
        {"position": at, "name": pair.name, "error": error(pair), "series": "equal" if pair.close else "differs"}
        for at, pair in enumerate(pairs[:5000])
    ]
    charts.show(
        charts.along_depth(rows), "depth_chart", lambda picked: params.put(pair=picked[0]["name"]) if picked else None
    )


def _table(result: Comparison, pairs: list[Pair]) -> None:
    with st.expander("All pairs at this step", type="compact"):
        rows = [
            asdict(pair)
            | {"other_name": pair.other_name * (pair.other_name != pair.name), "max_abs_at": str(pair.max_abs_at or "")}
            for pair in pairs
        ]
        columns = {
            "name": "name",
            "other_name": "name in B",
            "close": "equal",
            "max_abs": tables.figure("max error"),
            "max_abs_at": "at",
        }
        columns |= {
            "max_rel": tables.figure("max relative"),
            "cosine": st.column_config.NumberColumn(format="%.6f"),
            "sqnr_db": tables.figure("SNR, dB"),
        }
        tables.show(
            rows[: tables.MOST_ROWS],
            columns | {"non_finite_in_a": "NaN in A only", "non_finite_in_b": "NaN in B only", "note": "note"},
            400,
        )
        lone = [{"name": name, "note": title} for title, names in comparing.unpaired(result).items() for name in names]
        tables.download(
            "comparison", [*map(asdict, result.pairs), *lone], "CSV of every step, with what found no partner"
        )


def _grids(a: Tensor, b: Tensor, axes: Shape | None, channels: list[int]) -> list[Tiles]:
    other = detail.aligned(b, axes)
    return [
        tiles.cut(data, tiles.guess_axes(a), 0, {}, channels, tiles.MOST_CELLS // 4)
        for data in (a.data, other, detail.Gap(a.data, other))
    ]


def _pair(pair: Pair, a: Tensor, b: Tensor) -> None:
    facts = [
        f"{code(a.label)} against {code(b.label)}" if a.label != b.label else code(a.label),
        "equal" if pair.close else "**differs**",
    ]
    facts += (
        [
            f"largest error {number(pair.max_abs)} at {code(str(pair.max_abs_at))}",
            f"largest relative {number(pair.max_rel)} at {code(str(pair.max_rel_at))}",
        ]
        if pair.max_abs
        else []
    )
    facts += (
        [f"cosine {number(pair.cosine, 6)}", f"SNR {number(pair.sqnr_db, 3)} dB"] if pair.sqnr_db is not None else []
    )
    facts += [
        f":red[{count:,} not finite in {side} only]"
        for side, count in (("A", pair.non_finite_in_a), ("B", pair.non_finite_in_b))
        if count
    ]
    st.markdown(" · ".join(filter(None, [*facts, sentence(pair.note)])))
    (_, ours), (_, theirs) = cached.get(series.exact, [a, b], series.Axis(64))
    histogram, density, by_channel = st.columns(3, gap="medium")
    with histogram:
        charts.show(charts.overlay({"A": ours, "B": theirs}, False, False))
    axes = tuple(pair.axes) if pair.axes else None
    if not (a.has_values and b.has_values and a.shape and a.data.size) or (a.shape != b.shape and not axes):
        return
    found = cached.get(detail.detail, a, b, axes, (float(ours.edges[0]), float(ours.edges[-1])))
    with density:
        labels = [number(float(middle), 2) for middle in (found.edges[:-1] + found.edges[1:]) / 2]
        counts = found.density[::-1].astype(float)
        components.heat_map(
            "density",
            "count",
            counts,
            Scale(1, max(float(counts.max()), 2), log=True),
            ("B", labels[::-1]),
            ("A", labels),
            counts == 0,
            height=235,
        )
    with by_channel:
        errors = found.channel_error
        charts.show(
            charts.lines(
                {"error": (range(len(errors)), errors.tolist())}, "RMS error by channel", along="channel", height=300
            )
        )
    by_error = (
        sorted(range(len(errors)), key=lambda channel: -errors[channel])[:24]
        if tiles.guess_axes(a).channel == a.channel_axis
        else None
    )
    channel = tiles.guess_axes(a).channel
    pages = cached.get(_grids, a, b, axes, by_error or list(range(1 if channel is None else min(a.shape[channel], 24))))
    shared = cached.get(tiles.scale_of, [a, b])
    for column, title, page in zip(st.columns(3, gap="medium"), ("A", "B", "B − A"), pages, strict=True):
        with column:
            st.markdown(f"**{title}**")
            scale = (
                shared
                if len(title) == 1
                else Scale.fitting(-(largest := max(-Scale.of(page.values).low, Scale.of(page.values).high)), largest)
            )
            components.tiles(
                f"pair_{len(title)}{title[0]}", f"{a.name}.{title}", page, scale, tile_size=48 if page.channels else 320
            )
    st.caption(
        " ".join(
            filter(
                None,
                [
                    "The channels that differ most come first." * bool(by_error),
                    "Pooled: each cell shows its largest magnitude." * pages[0].pooled,
                ],
            )
        )
    )
