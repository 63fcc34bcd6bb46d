"""What every page has: the sidebar, notices, and following a run as it grows."""

import gc
import json
import posixpath
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from urllib.parse import urlencode

import streamlit as st
from streamlit.navigation.page import Page
from streamlit.runtime.uploaded_file_manager import UploadedFile

from tensorlib.health.layers import last_sound_step
from tensorlib.hosting import sharing
from tensorlib.model import Layout, Role, TensorlibError
from tensorlib.run import Run
from tensorlib.sources import DEMO_RUNS
from tensorlib.tensors import matching
from tensorlib.text import plural
from tensorlib.ui import cached, components, params, runs
from tensorlib.ui.server import policy
from tensorlib.ui.text import code, explaining, sentence
from tensorlib.ui.view import View

PAGES = {
    "overview": "Overview",
    "histograms": "Histograms",
    "activations": "Activations",
    "weight-health": "Weight health",
    "predictions": "Predictions",
    "embeddings": "Embeddings",
    "compare": "Compare",
}
_POLL_SECONDS = 2
_WRITING_SECONDS = 30  # A file that ends early is taken to be still growing for this long.


def show(page: Page, pages: Mapping[str, Page]) -> None:
    name = page.url_path or "overview"
    if going := st.session_state.pop("going", None):
        st.switch_page(pages[going[0]], query_params=going[1])
    params.enter(name)
    st.html(components.WEB / "app.css")
    st.logo(str(components.WEB / "logo.svg"), size="large")
    st.session_state["pages"] = pages
    st.session_state["status"] = st.container(key="status").empty()
    notices = st.session_state["notices"] = st.container(key="notices")
    with st.sidebar:
        chooser, controls, rest = st.container(), st.container(), st.container()
    with rest:
        files = _dropped()
    with chooser:
        location, known = _choose_run(bool(files))
    run = view = None
    with explaining():
        run = _corrected(_uploaded(files) if location == runs.UPLOAD else runs.opened(location))
        with controls:
            view = st.session_state["view"] = _view(run, location, known)
        with rest:
            _share(name, view, files)
    with notices:
        waiting = _problems(run) if run else 0
    if location != runs.UPLOAD and location not in DEMO_RUNS:
        with rest:
            _follow(run, location, waiting)
    if view:
        with explaining():
            page.run()
    _freeze_imports()


@cache
def _freeze_imports() -> None:
    gc.freeze()  # Later collections then pass over the libraries' own objects.


def _dropped() -> list[UploadedFile]:
    def show_them() -> None:
        runs.forget_uploads()
        params.start_over(run=runs.UPLOAD if st.session_state.get("files") or st.session_state.get("folder") else None)

    files = st.file_uploader("Drop files", accept_multiple_files=True, key="files", on_change=show_them)
    with st.expander("Drop a folder", type="compact"):
        folder = st.file_uploader(
            "Folder", accept_multiple_files="directory", key="folder", on_change=show_them, label_visibility="collapsed"
        )
    return [*files, *folder]


def _uploaded(files: list[UploadedFile]) -> Run:
    if not files:
        raise TensorlibError(
            "This link is to dropped files, which only their own visitor sees. Drop them again, or choose a run."
        )
    return runs.uploaded(files)


def _choose_run(has_uploads: bool) -> tuple[str, list[str]]:
    asked = params.get("run")
    opened: list[str] = st.session_state.setdefault("opened", [])
    known = [run for path in policy().paths for run in runs.inside(path) or [path]] or list(DEMO_RUNS)
    wholes = [path for path in policy().paths if path not in known]
    if asked and asked not in (runs.UPLOAD, *known, *wholes, *opened):
        opened += [*runs.inside(asked), asked]
        # A folder of runs opens on its first.
        if len(runs.inside(asked)) > 1 and not params.get("tensor"):
            params.put(run=runs.inside(asked)[0])
            st.rerun()
    location = asked or known[0]
    options = list(dict.fromkeys([*known, *wholes, *opened, *([runs.UPLOAD] if has_uploads else []), location]))
    short = run_titles(options)
    st.session_state["run_choice"] = location
    st.selectbox(
        "Run", options, format_func=short.__getitem__, key="run_choice", on_change=_open_from, args=["run_choice"]
    )
    st.text_input(
        "Open a path or URL",
        key="path",
        on_change=_open_from,
        args=["path"],
        placeholder="Open a path or URL",
        label_visibility="collapsed",
        icon=":material/folder_open:",
    )
    return location, [option for option in options if option != runs.UPLOAD]


def run_titles(locations: list[str]) -> dict[str, str]:
    """The shortest ends of the paths that tell them apart."""
    named = {runs.UPLOAD: "Dropped files", **{demo: f"Demo: {demo.partition(':')[2]}" for demo in DEMO_RUNS}}
    # Hugging Face's cache names a model's folder by a hash.
    cached_models = {path: re.search(r"models--([^/]+)/snapshots/[0-9a-f]+/?$", path) for path in locations}
    named |= {path: found[1].replace("--", "/") for path, found in cached_models.items() if found}
    for depth in range(1, 6):
        titles = {
            path: named.get(path) or posixpath.join(*path.rstrip("/").split("/")[-depth:]) or path for path in locations
        }
        if len(set(titles.values())) == len(titles):
            return titles
    return {path: path for path in locations}


def _open_from(widget: str) -> None:
    location = str(st.session_state[widget]).strip().strip("\"'")
    st.session_state["path"] = ""
    if location:
        params.start_over(run=location, match=params.get("match") if widget == "run_choice" else None)


def _corrected(run: Run) -> Run:
    roles: dict[str, Role] = {}
    layouts: dict[str, Layout] = {}
    with suppress(ValueError, AttributeError, KeyError, TypeError, RecursionError):
        roles = {name: Role(role) for name, role in json.loads(params.get("roles", "{}")).items()}
        layouts = {name: Layout[layout] for name, layout in json.loads(params.get("layouts", "{}")).items()}
    return run.corrected(roles, layouts) if roles or layouts else run


def _view(run: Run, location: str, known: list[str]) -> View:
    match = params.text(
        "Filter", "match", placeholder="A regular expression", icon=":material/filter_alt:", clears=["tensor"]
    )
    mode = _one_of("Mode", "mode", run.modes())
    worker = _one_of("Worker", "worker", run.workers())
    steps = run.listed_steps(mode, worker)
    usual = cached.get(last_sound_step, run, mode, worker) if steps else None
    step = None if usual is None else params.slider("Step", "step", steps, usual, gone="step")
    if steps and step == usual != steps[-1]:
        st.caption(":orange[The last step whose loss is finite.]")
    if len(steps) == 1:
        st.caption(f"Step {step:,}, the only one")
    everything = run.as_of(step, mode, worker)
    try:
        tensors = matching(everything, match)
    except TensorlibError as error:
        st.error(sentence(str(error)))
        tensors, match = everything, ""
    st.caption(
        f"{len(tensors):,} of {plural(len(everything), 'tensor')}" if match else plural(len(everything), "tensor")
    )
    return View(run, location, known, match, mode, worker, steps, step, everything, tensors)


def _one_of(label: str, key: str, options: list[str]) -> str | None:
    if len(options) > 1:
        return params.select(label, key, options, gone=key, clears=["step"] if key == "mode" else [])
    return params.chosen(key, options, gone=key) if options else None


def link_to(page: str, values: Mapping[str, object]) -> str:
    here = (st.context.url or "").rstrip("/").removesuffix(f"/{st.session_state['page']}")
    query = urlencode({key: value for key, value in values.items() if value not in (None, "")}, safe="/:")
    return f"{policy().public_url or here}/{'' if page == 'overview' else page}?{query}"


def _share(page: str, view: View, files: list[UploadedFile]) -> None:
    folder = policy().shared_folder
    with st.popover("Copy link", icon=":material/link:", width="stretch"):
        if view.location != runs.UPLOAD:
            st.code(link_to(page, {**params.everything(), **view.pinned}), None, wrap_lines=True)
            st.caption("Opens on exactly this view. It holds no token.")
        elif folder is None:
            st.write("Dropped files are private to you. To share them, open them by their path.")
        elif st.button("Save these files for others to open"):
            params.put(
                run=sharing.share(folder, {path: file.getvalue() for path, file in runs.upload_paths(files).items()})
            )
            st.rerun()


def _unfinished(run: Run) -> list[str]:
    return [
        item.path for item in run.skipped_so_far() if item.cut_at and abs(time.time() - item.cut_at) < _WRITING_SECONDS
    ]


def _problems(run: Run) -> int:
    """Gives how many files are being waited for."""
    unfinished = set(_unfinished(run))
    if unfinished:
        st.info(f"Waiting for {code(min(unfinished))}, which is still being written.", icon=":material/hourglass_top:")
    if reasons := list(dict.fromkeys(item.reason for item in run.skipped_so_far() if item.path not in unfinished)):
        with st.expander(f"Could not be read: {len(reasons):,}", icon=":material/warning:"):
            st.text("\n".join(reasons[:200]))
    return len(unfinished)


@st.fragment(run_every=_POLL_SECONDS)
def _follow(run: Run | None, location: str, waiting: int) -> None:
    if runs.has_changed(run, location) or (run and len(_unfinished(run)) < waiting):
        st.rerun()
