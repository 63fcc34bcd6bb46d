"""What the sidebar has chosen, and the controls that most pages share."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import streamlit as st

from tensorlib.model import Layout, Role
from tensorlib.run import Run
from tensorlib.tensors import Tensor
from tensorlib.text import shape_text
from tensorlib.ui import params
from tensorlib.ui.text import code, sentence

_ABOUT_ONE_TENSOR = ("range", "channel", "axis", "axes", "sample", "channels_page", "row", "vocabulary")
_MOST_OPTIONS = 5000


@dataclass(frozen=True)
class View:
    run: Run
    location: str
    known_runs: list[str]
    match: str
    mode: str | None
    worker: str | None
    steps: list[int]
    step: int | None
    everything: list[Tensor]  # As of the step.
    tensors: list[Tensor]  # Those of them that match.

    @property
    def pinned(self) -> dict[str, object]:
        """The choices that would otherwise follow a default."""
        return {"run": self.location, "step": self.step, "mode": self.mode, "worker": self.worker}

    def history(self, name: str) -> list[Tensor]:
        return self.run.history(name, self.mode, self.worker)


def current() -> View:
    return cast(View, st.session_state["view"])


def toolbar() -> Any:
    return st.container(horizontal=True, vertical_alignment="bottom")


def nothing_here(what: str, advice: str = "") -> None:
    filtered = " Clear the filter in the sidebar to look at all tensors." if current().match else ""
    st.info(f"{what}{filtered} {advice}", icon=":material/search_off:")


def pick_tensor(candidates: Sequence[Tensor], *preferred: Role, label: str = "Tensor") -> Tensor:
    by_name = {tensor.name: tensor for tensor in candidates}
    shaped = (
        [tensor for tensor in candidates if len(tensor.shape) > 1]
        or [t for t in candidates if not t.is_scalar]
        or candidates
    )
    shaped = sorted(shaped, key=lambda tensor: "_input_" in tensor.name)  # In a trial, those repeat an output.
    default = next((tensor for role in preferred for tensor in shaped if tensor.role is role), shaped[0])
    wanted = params.get("tensor")
    # One that merely doesn't suit this page isn't gone.
    elsewhere = any(tensor.name == wanted for tensor in current().everything)
    names = list(
        dict.fromkeys([*list(by_name)[:_MOST_OPTIONS], default.name, *([wanted] if wanted in by_name else [])])
    )
    name = params.select(
        label,
        "tensor",
        names,
        default.name,
        gone="" if elsewhere else "tensor",
        clears=_ABOUT_ONE_TENSOR,
        format_func=lambda name: by_name[name].label,
        width=340,
    )
    return by_name[name]


def choose_tensor(name: str, **others: object) -> None:
    params.put(**{**dict.fromkeys(_ABOUT_ONE_TENSOR), "tensor": name, **others})


def describe(tensor: Tensor, *remarks: str) -> None:
    facts = [
        shape_text(tensor.entry.content.shape),
        tensor.dtype,
        tensor.role.value,
        sentence(tensor.entry.module),
        *remarks,
    ]
    if tensor.step is not None and tensor.step != current().step:
        facts.append(f":orange[last saved at step {tensor.step:,}]")
    if not tensor.has_values:
        facts.append(":orange[saved as a summary, without its values]")
    st.caption(" · ".join(filter(None, [code(tensor.label), *facts, sentence(tensor.entry.note)])))


def correct_guesses(tensor: Tensor) -> None:
    """Lets the user overrule a tensor's role and kernel layout, on every page."""

    def correct(key: str) -> None:
        try:
            corrections = dict(json.loads(params.get(key, "{}")))
        except (ValueError, TypeError):
            corrections = {}
        value = st.session_state[f"correct_{key}"]
        params.put(
            **{
                key: json.dumps(corrections | {tensor.name: value.value if key == "roles" else value.name}),
                "axes": None,
            }
        )

    st.session_state["correct_roles"] = tensor.role
    st.selectbox("Role", list(Role), key="correct_roles", on_change=correct, args=["roles"])
    if tensor.is_parameter_shaped and len(tensor.shape) >= 2:
        st.session_state["correct_layouts"] = tensor.layout
        st.selectbox("Kernel layout", list(Layout), key="correct_layouts", on_change=correct, args=["layouts"])


def _query(values: dict[str, object]) -> dict[str, str]:
    merged = {**params.shared(), "run": current().location, **values}
    return {key: str(value) for key, value in merged.items() if value not in (None, "")}


def link(page: str, label: str, icon: str | None = None, **values: object) -> None:
    st.page_link(st.session_state["pages"][page], label=label, icon=icon, query_params=_query(values))


def go(page: str, **values: object) -> None:
    """For callbacks: the shell makes the move."""
    st.session_state["going"] = page, _query(values)
