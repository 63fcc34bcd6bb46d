"""Choosing a run, and what to look at in it."""

import re
from collections.abc import Sequence
from functools import partial

import streamlit as st

from tensorlib.analysis.weights import trends
from tensorlib.core.errors import TensorlibError
from tensorlib.core.run import Run
from tensorlib.core.selection import Selection
from tensorlib.core.tensor import matching
from tensorlib.core.text import plural
from tensorlib.health.rulebook import RULES
from tensorlib.hosting import sharing
from tensorlib.sources import opening
from tensorlib.sources.opening import DEMO_RUNS
from tensorlib.ui import cached, controls, corrections, drops, params, runs
from tensorlib.ui.markdown import sentence
from tensorlib.ui.server import policy
from tensorlib.ui.view import View, address_of


def choose_run(has_uploads: bool) -> tuple[str, list[str]]:
    """Gives the chosen location, and all that the visitor knows of."""
    asked = params.get("run")
    opened: list[str] = st.session_state.setdefault("opened", [])
    known = [run for path in policy().paths for run in runs.inside(path) or [path]] or list(DEMO_RUNS)
    folders = [path for path in policy().paths if path not in known]
    if asked and asked not in (runs.UPLOAD, *known, *folders, *opened):
        opened += [*runs.inside(asked), asked]
        # A folder of runs opens on its first.
        if len(runs.inside(asked)) > 1 and not params.get("tensor"):
            params.put(run=runs.inside(asked)[0])
            st.rerun()
    location = asked or controls.first_seen("run", known[0], [*known, *folders])
    if location not in DEMO_RUNS:
        params.pin("run", location)
    options = list(dict.fromkeys([*known, *folders, *opened, *([runs.UPLOAD] if has_uploads else []), location]))
    titles = runs.titles_of(options)
    controls.choose("Run", "run", options, location, partial(_open, ["match"]), titles.__getitem__)
    st.text_input(
        "Open a path or URL",
        placeholder="Open a path or URL",
        label_visibility="collapsed",
        icon=":material/folder_open:",
        **controls.bound("path", "", partial(_open, [])),
    )
    if location in DEMO_RUNS[:2]:
        opened_on = {"run": DEMO_RUNS[2], "view": "Attention"}
        st.page_link(
            st.session_state["pages"]["activations"],
            label="Try a language model",
            icon=":material/notes:",
            query_params=opened_on,
        )
    return location, [option for option in options if option != runs.UPLOAD]


def _open(also_kept: Sequence[str], typed: str) -> None:
    if location := typed.strip().strip("\"'"):
        params.start_over(run=location, **{key: params.get(key) for key in ("view", "thresholds", "mute", *also_kept)})


def describe_raw() -> None:
    """Asks for what a file without a header can't say."""
    with st.container(border=True):
        st.caption("Raw numbers")
        dtypes = ["", *opening.RAW_DTYPES]
        controls.select("Type", "dtype", dtypes, titled=lambda name: name or "Choose a type")
        controls.text("Shape", "shape", placeholder="Such as 64,128 or 8,-1")


def choose_view(run: Run, location: str, known: list[str]) -> View:
    run = unextended = run.corrected(corrections.in_url(run))
    run = run.whole(int(params.get("step"))) if re.fullmatch("[0-9]{1,18}", params.get("step")) else run
    match = controls.text("Filter", "match", placeholder="A regular expression", icon=":material/filter_alt:")
    mode = _one_of("Mode", "mode", run.modes(), clears=["step"])
    worker = _one_of("Worker", "worker", run.workers())
    steps = run.listed_steps(mode, worker)
    usual = cached.get(trends.last_sound_step, run, mode, worker) if steps else None
    step = None if usual is None else controls.slider("Step", "step", steps, usual, gone="step")
    if steps and step == usual != steps[-1]:
        st.caption(":orange[The last step whose loss is finite.]")
    if steps and location not in (runs.UPLOAD, *DEMO_RUNS):
        _following()
    if len(steps) == 1:
        st.caption(f"Step {step:,}, the only one")
    everything = run.as_of(step, mode, worker)
    try:
        tensors = matching(everything, match)
    except TensorlibError as error:
        st.error(sentence(str(error)))
        tensors, match = everything, ""
    total = plural(len(everything), "tensor")
    st.caption(f"{len(tensors):,} of {total}" if match else total)
    muted = tuple(controls.listed("mute", RULES))
    selection = Selection(run, step, mode, worker, match, corrections.thresholds_in_url(), muted)
    corrections.reminder(selection)
    return View(selection, location, known, steps, everything, tensors, unextended)


def _following() -> None:
    if params.get("step"):
        st.button(
            "Paused. Follow new steps",
            icon=":material/play_circle:",
            type="tertiary",
            on_click=lambda: params.put(step=None),
        )
    else:
        st.caption(":green[:material/sensors:] Following new steps")


def _one_of(label: str, key: str, options: list[str], clears: Sequence[str] = ()) -> str | None:
    if len(options) > 1:
        return controls.select(label, key, options, gone=key, clears=clears)
    return controls.chosen(key, options, gone=key) if options else None


def share(view: View) -> None:
    folder, selection = policy().shared_folder, view.selection
    with st.popover("Copy link", icon=":material/link:", width="stretch"):
        if view.location != runs.UPLOAD:
            place = {"run": view.location, "step": selection.step, "mode": selection.mode, "worker": selection.worker}
            query = params.pinned() | params.as_params(place)
            if view.steps and view.location not in DEMO_RUNS and st.toggle("Follow new steps", key="link_follows"):
                query.pop("step", None)
            st.code(address_of(params.page(), query), None, wrap_lines=True)
            st.caption("Opens on this view. It holds no token.")
        elif folder is None:
            st.write("Dropped files are private to you. To share them, open them by their path.")
        elif (drop := drops.current()) and st.button("Save these files for others to open"):
            contents = {path: file.getvalue() for path, file in drop.files.items()}
            params.put(run=sharing.share(folder, contents))
            st.rerun()
