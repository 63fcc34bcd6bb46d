"""Controls whose values live in the URL, so that any link opens cold on the same picture."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import streamlit as st

from tensorlib.ui.text import code

Option = TypeVar("Option")

SHARED = ("run", "tensor", "step", "match", "mode", "worker", "roles", "layouts")  # These follow from page to page.


def enter(page: str) -> None:
    """Settle the parameters for this run of the script."""
    state = st.session_state
    before: dict[str, str] = state.get("params", {})
    by_page = state.setdefault("params_by_page", {})
    url = {key: value for key, value in st.query_params.to_dict().items() if key != "token"}
    came_from = state.get("page", page)
    by_page[came_from] = before
    # After a change of ours the browser's URL may lag; otherwise it rules, which makes the back button work.
    current = before if state.pop("params_changed", False) and came_from == page else url
    if came_from != page and not url:
        own = by_page.get(page, {}) if by_page.get(page, {}).get("run") == before.get("run") else {}
        current = {key: value for key, value in own.items() if key not in SHARED} | shared(before)
    state["page"], state["params"] = page, current
    if current != st.query_params.to_dict():
        st.query_params.from_dict(current)


def everything() -> dict[str, str]:
    return dict(st.session_state["params"])


def shared(of: dict[str, str] | None = None) -> dict[str, str]:
    return {key: value for key, value in (everything() if of is None else of).items() if key in SHARED}


def get(key: str, default: str = "") -> str:
    return str(st.session_state["params"].get(key, default))


def index(key: str, count: int) -> int | None:
    text = get(key)
    return int(text) if text.isdecimal() and len(text) < 19 and int(text) < count else None


def put(**values: object) -> None:
    """For callbacks. None takes a parameter out."""
    merged = {**everything(), **values}
    st.session_state["params"] = {key: str(value) for key, value in merged.items() if value not in (None, "")}
    st.session_state["params_changed"] = True


def start_over(**values: object) -> None:
    st.session_state["params"] = {}
    put(**values)


def _bound(
    key: str, value: object, clears: Sequence[str] = (), encode: Callable[[Any], object] = str
) -> dict[str, Any]:
    widget = f"{'' if key in SHARED else st.session_state['page']}_{key}"
    if widget not in st.session_state or st.session_state[widget] != value:
        st.session_state[widget] = value

    def changed() -> None:
        chosen = st.session_state[widget]
        put(**{**dict.fromkeys(clears), key: None if chosen is None else encode(chosen)})

    return {"key": widget, "on_change": changed}


def chosen(key: str, options: Sequence[Option], default: Option | None = None, gone: str = "") -> Option:
    """With `gone`, which says what the options are, a value that isn't among them gets a warning."""
    wanted = get(key)
    fallback = options[0] if default is None else default
    found = next((option for option in options if str(option) == wanted), None) if wanted else fallback
    if found is None and gone:
        notice = f"There is no {gone} {code(wanted)} here, so {code(str(fallback))} is shown instead."
        st.session_state["notices"].warning(notice, icon=":material/link_off:")
    return fallback if found is None else found


def select(
    label: str,
    key: str,
    options: Sequence[Option],
    default: Option | None = None,
    *,
    gone: str = "",
    clears: Sequence[str] = (),
    **how: Any,
) -> Option:
    value = chosen(key, options, default, gone)
    st.selectbox(label, options, **_bound(key, value, clears), **how)
    return value


def segments(
    label: str, key: str, options: Sequence[str], default: str | None = None, *, clears: Sequence[str] = (), **how: Any
) -> str:
    value = chosen(key, options, default)
    st.segmented_control(label, options, required=True, **_bound(key, value, clears), **how)
    return value


def slider(label: str, key: str, options: Sequence[Option], default: Option, *, gone: str = "", **how: Any) -> Option:
    value = chosen(key, options, default, gone)
    if len(options) > 1:
        st.select_slider(label, options, **_bound(key, value), **how)
    return value


def toggle(label: str, key: str, default: bool = False, *, clears: Sequence[str] = (), **how: Any) -> bool:
    value = get(key, str(int(default))) == "1"
    st.toggle(label, **_bound(key, value, clears, int), **how)
    return value


def text(label: str, key: str, *, clears: Sequence[str] = (), **how: Any) -> str:
    st.text_input(label, **_bound(key, get(key), clears), **how)
    return get(key)


def whole(label: str, key: str, low: int, high: int, default: int, **how: Any) -> int:
    value = index(key, high + 1)
    value = default if value is None or value < low else value
    st.number_input(label, low, high, step=1, **_bound(key, value), **how)
    return value


def numbers(key: str) -> tuple[float, ...]:
    """Those in a parameter, or none if anything else is."""
    try:
        values = tuple(float(part) for part in get(key).replace(",", " ").split())
    except ValueError:
        return ()
    return values if all(map(math.isfinite, values)) else ()


def typed_numbers(label: str, key: str, **how: Any) -> tuple[float, ...]:
    if text(label, key, **how) and not numbers(key):
        st.caption(":red[That isn't a number, so it is ignored.]")
    return numbers(key)


def several(label: str, key: str, options: Sequence[str], default: Sequence[str] = (), **how: Any) -> list[str]:
    values = [value for value in get(key).split("\n") if value in options] if get(key) else list(default)
    values = values[: how.get("max_selections")]
    st.multiselect(label, options, **_bound(key, values, encode=lambda chosen: "\n".join(chosen) or "\n"), **how)
    return values


def page_of(key: str, total: int, each: int, things: str, first: int = 0) -> range:
    """Which of so many things to show, with a control where they don't fit on one page."""
    pages = [range(start, min(start + each, total)) for start in range(0, total, each)] or [range(0)]
    if len(pages) == 1:
        return pages[0]
    at = select(
        things.capitalize(),
        key,
        range(len(pages)),
        first,
        width=230,
        format_func=lambda at: f"{pages[at].start + 1:,} to {pages[at].stop:,} of {total:,}",
    )
    return pages[at]
