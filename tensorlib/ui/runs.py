"""The runs that are open, kept up with their files."""

import posixpath
import re
import threading
import time
from collections.abc import Sequence
from typing import cast

import streamlit as st
from streamlit.runtime.uploaded_file_manager import UploadedFile

from tensorlib.core.errors import TensorlibError
from tensorlib.core.run import Run
from tensorlib.sources import opening
from tensorlib.sources.opening import DEMO_RUNS
from tensorlib.ui import cached
from tensorlib.ui.server import policy

UPLOAD = "upload:"  # In place of a path.
_QUICK_SECONDS = 0.01


class _Followed:
    def __init__(self, location: str) -> None:
        self._location = location
        self._lock = threading.Lock()
        self.run: Run | None = None
        self._checked, self._cost = 0.0, _QUICK_SECONDS

    def load(self) -> Run:
        self.run, self._checked = policy().open(self._location), time.monotonic()
        return self.run

    def follow(self) -> None:
        """Look for changes: at once where that is quick, and otherwise aside, for at most a tenth of the time."""
        is_due = time.monotonic() - self._checked > max(10 * self._cost, 0.25)
        if self.run and is_due and self._lock.acquire(blocking=False):
            if self._cost < _QUICK_SECONDS and not self.run.files.remote:
                self._refresh(self.run)
            else:
                threading.Thread(target=self._refresh, args=[self.run], daemon=True).start()

    def _refresh(self, run: Run) -> None:
        started = time.monotonic()
        try:
            changed = run.files.changed()
            self._cost = max(time.monotonic() - started, 1.0 if run.files.remote else 0.0)
            if changed:
                self.load()
        except TensorlibError:
            self.run = None  # The next visitor opens it again, and is told the cause.
        finally:
            self._checked = time.monotonic()
            self._lock.release()


@st.cache_resource(max_entries=16, show_spinner=False)
def _followed(location: str) -> _Followed:
    return _Followed(location)


def opened(location: str) -> Run:
    followed = _followed(policy().checked(location))
    followed.follow()
    return followed.run or cached.waiting(f"open {location}", lambda _: followed.load(), "Opening the run")


def has_changed(run: Run | None, location: str) -> bool:
    """`run` is None where the location couldn't be opened, as when training hasn't written to it yet."""
    try:
        latest = opened(location)
    except TensorlibError:
        return run is not None
    return run is None or latest.files is not run.files


@st.cache_data(ttl=10, max_entries=64, show_spinner=False)
def inside(location: str) -> list[str]:
    """The runs in a folder of runs."""
    try:
        return policy().runs_in(location)
    except TensorlibError:
        return []


def uploaded(files: Sequence[UploadedFile]) -> Run:
    """Kept in the visitor's own state, and so private, and gone with them."""
    if not files:
        raise TensorlibError(
            "This link is to dropped files, which only their own visitor sees. Drop them again, or choose a run."
        )
    ids = [file.file_id for file in files]
    if st.session_state.get("upload_ids") != ids:
        contents = {path: (file.file_id, file.getvalue()) for path, file in upload_paths(files).items()}
        title = files[0].name if len(files) == 1 else f"{len(files):,} dropped files"
        st.session_state["upload_run"] = opening.open_uploads(title, contents)
        st.session_state["upload_ids"] = ids
    return cast(Run, st.session_state["upload_run"])


def forget_uploads() -> None:
    for key in "upload_ids", "upload_run":
        st.session_state.pop(key, None)


def upload_paths(files: Sequence[UploadedFile]) -> dict[str, UploadedFile]:
    """Without the name of the one folder that they came in. Files of one name stay apart."""
    names = [file.name.replace("\\", "/").removeprefix("./").lstrip("/") for file in files]
    if len({name.partition("/")[0] for name in names}) == 1 and all("/" in name for name in names):
        names = [name.partition("/")[2] for name in names]
    paths: dict[str, UploadedFile] = {}
    for at, (name, file) in enumerate(zip(names, files, strict=True)):
        paths[f"copy_{at}/{name}" if name in paths else name] = file
    return paths


def titles_of(locations: list[str]) -> dict[str, str]:
    """The shortest ends of the paths that tell them apart."""
    named = {UPLOAD: "Dropped files", **{demo: f"Demo: {demo.partition(':')[2]}" for demo in DEMO_RUNS}}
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
