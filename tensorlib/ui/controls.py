"""Widgets that show a parameter, and change it only when the user does.

The browser reports what each widget last held with every rerun, even from a closed popover or under a timer, and
Streamlit takes any difference for the user's choice. So no value is ever set on a widget. One that should show
something else is replaced by a new one under a new key, and what the old one reports reaches no one.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import streamlit as st

from tensorlib.ui import params
from tensorlib.ui.markdown import code

Option = TypeVar("Option")
_NOT_DRAWN = object()


def widget_key(name: str, looks: object, is_right: Callable[[Any], bool]) -> str:
    """The key of the last drawing while that looks the same and holds the right value, and otherwise a new one.

    So a widget keeps its key, and with it the keyboard's focus, through the user's own changes.
    """
    drawn: dict[str, tuple[object, int]] = st.session_state.setdefault("drawn", {})
    looked, generation = drawn.get(name, (None, 0))
    held = st.session_state.get(f"{name}-{generation}", _NOT_DRAWN)
    if held is _NOT_DRAWN or looked != looks or not is_right(held):
        generation += 1
    drawn[name] = looks, generation
    return f"{name}-{generation}"


def bound(name: str, value: object, on_choose: Callable[[Any], None], looks: object = None) -> dict[str, Any]:
    """A widget's `key` and `on_change`. The caller gives the widget `value` as its default."""
    key = widget_key(name, looks, lambda held: bool(held == value))

    def changed() -> None:
        # A run that was interrupted leaves the callbacks of replaced widgets behind.
        if key == f"{name}-{st.session_state['drawn'][name][1]}":
            on_choose(st.session_state[key])

    return {"key": key, "on_change": changed}


def _to_param(
    key: str, value: object, clears: Sequence[str] = (), looks: object = None, encode: Callable[[Any], object] = str
) -> dict[str, Any]:
    def put(chosen: object) -> None:
        params.put(**{**dict.fromkeys(clears), key: None if chosen is None else encode(chosen)})

    return bound(key if key in params.SHARED else f"{params.page()}_{key}", value, put, looks)


def notice(text: str) -> None:
    st.session_state["notices"].warning(text, icon=":material/link_off:")


def chosen(key: str, options: Sequence[Option], default: Option | None = None, gone: str = "") -> Option:
    """With `gone`, which says what the options are, a value that isn't among them gets a warning."""
    wanted = params.get(key)
    fallback = options[0] if default is None else default
    found = next((option for option in options if str(option) == wanted), None) if wanted else fallback
    if found is None and gone:
        notice(f"There is no {gone} {code(wanted)} here, so {code(str(fallback))} is shown instead.")
    return fallback if found is None else found


def first_seen(name: str, default: str, options: Sequence[str]) -> str:
    """The default as it was when the visitor came, since another may come to sort first while they watch."""
    seen: dict[str, str] = st.session_state.setdefault("defaults", {})
    if seen.get(name) not in options:
        seen[name] = default
    return seen[name]


def choose(
    label: str,
    name: str,
    options: Sequence[Option],
    value: Option,
    on_choose: Callable[[Option], None],
    titled: Callable[[Option], str] = str,
    **how: Any,
) -> None:
    """A select box for a choice that is more than one parameter."""
    binding = bound(name, value, on_choose, [titled(option) for option in options])
    st.selectbox(label, options, options.index(value), titled, **binding, **how)


def select(
    label: str,
    key: str,
    options: Sequence[Option],
    default: Option | None = None,
    *,
    gone: str = "",
    clears: Sequence[str] = (),
    titled: Callable[[Option], str] = str,
    **how: Any,
) -> Option:
    value = chosen(key, options, default, gone)
    binding = _to_param(key, value, clears, [titled(option) for option in options])
    st.selectbox(label, options, options.index(value), titled, **binding, **how)
    return value


def segments(
    label: str, key: str, options: Sequence[str], default: str | None = None, *, clears: Sequence[str] = (), **how: Any
) -> str:
    value = chosen(key, options, default)
    st.segmented_control(label, options, default=value, required=True, **_to_param(key, value, clears, options), **how)
    return value


def slider(label: str, key: str, options: Sequence[Option], default: Option, *, gone: str = "") -> Option:
    value = chosen(key, options, default, gone)
    if len(options) > 1:
        # Steps that are added at the end move no value, so a slider that the user holds can stay through them.
        st.select_slider(label, options, value, **_to_param(key, value, looks=options[:2]))
    return value


def toggle(label: str, key: str, default: bool = False, *, clears: Sequence[str] = (), **how: Any) -> bool:
    value = params.get(key, str(int(default))) == "1"
    st.toggle(label, value, **_to_param(key, value, clears, encode=int), **how)
    return value


def text(label: str, key: str, *, clears: Sequence[str] = (), **how: Any) -> str:
    value = params.get(key)
    st.text_input(label, value, **_to_param(key, value, clears), **how)
    return value


def position(label: str, key: str, count: int, **how: Any) -> int:
    """An index below `count`, to be typed."""
    value = params.index(key, count) or 0
    st.number_input(label, 0, count - 1, value, step=1, **_to_param(key, value, looks=count), **how)
    return value


def typed_numbers(label: str, key: str, **how: Any) -> tuple[float, ...]:
    if text(label, key, **how) and not params.numbers(key):
        st.caption(":red[That isn't a number, so it is ignored.]")
    return params.numbers(key)


def listed(key: str, options: Collection[str], default: Sequence[str] = ()) -> list[str]:
    lines = params.get(key).split("\n")
    return [line for line in dict.fromkeys(lines) if line in options] if params.get(key) else list(default)


def several(label: str, key: str, options: Sequence[str], default: Sequence[str] = (), **how: Any) -> list[str]:
    values = listed(key, set(options), default)[: how.get("max_selections")]
    none_chosen = "\n" if default else ""  # Without a parameter, the default would come back.
    binding = _to_param(key, values, looks=options, encode=lambda chosen: "\n".join(chosen) or none_chosen)
    st.multiselect(label, options, values, **binding, **how)
    return values


def page_of(key: str, total: int, each: int, things: str, first: int = 0) -> range:
    """Which of so many things to show, with a control where they don't fit on one page."""
    pages = [range(start, min(start + each, total)) for start in range(0, total, each)] or [range(0)]
    if len(pages) == 1:
        return pages[0]

    def titled(at: int) -> str:
        return f"{pages[at].start + 1:,} to {pages[at].stop:,} of {total:,}"

    return pages[select(things.capitalize(), key, range(len(pages)), first, titled=titled, width=230)]
