"""Ties the hosting rules to Streamlit's server."""

import asyncio
import importlib
import os
import sys
import threading
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import cache
from typing import Any

import streamlit as st
from starlette.middleware import Middleware
from streamlit import runtime
from streamlit.runtime.scriptrunner import get_script_run_ctx

from tensorlib.hosting.guard import Guard
from tensorlib.hosting.policy import Policy
from tensorlib.reduce.engine import kernels

_SWEEP_SECONDS = 5


@cache
def policy() -> Policy:
    return Policy.of(st.get_option("server.address"), sys.argv[1:], os.environ)


def middleware() -> list[Middleware]:
    return [Middleware(Guard, policy=policy, base_path=_base_path, uploaded=_uploaded)]


@asynccontextmanager
async def lifespan(app: object) -> AsyncIterator[None]:
    kernels.wait = False
    print(f"\n  Tensorloupe is at {policy().link(st.get_option('server.port'), _base_path())}\n", flush=True)
    # Altair is imported while the browser is still loading the page, rather than when the first chart is due.
    threading.Thread(target=importlib.import_module, args=["tensorlib.figures.render.charts"], daemon=True).start()
    sweeper = asyncio.create_task(_free_departed())
    yield
    sweeper.cancel()


def is_history_navigation() -> bool:
    """Whether this run of the script comes from the browser's Back or Forward. Streamlit has no public way to ask."""
    context = get_script_run_ctx()
    return context is not None and context.is_history_navigation


def free_uploads(file_ids: Iterable[str]) -> None:
    if (context := get_script_run_ctx()) is not None:
        for file_id in file_ids:
            _uploads().remove_file(context.session_id, file_id)


def _base_path() -> str:
    return str(st.get_option("server.baseUrlPath"))


def _uploads() -> Any:
    return runtime.get_instance().uploaded_file_mgr


def _uploaded() -> dict[str, int]:
    held = dict(_uploads().file_storage)
    return {session: sum(len(file.data) for file in list(files.values())) for session, files in held.items()}


async def _free_departed() -> None:
    """Streamlit forgets a session that has left, but keeps its uploads."""
    last_seen: dict[str, float] = {}
    while True:
        await asyncio.sleep(_SWEEP_SECONDS)
        now, server = time.monotonic(), runtime.get_instance()
        last_seen = {id: now if server.is_active_session(id) else last_seen.get(id, now) for id in _uploaded()}
        for session, seen in last_seen.items():
            # Just before Streamlit's own time runs out, while the session can still be closed.
            if now - seen > max(st.get_option("server.disconnectedSessionTTL") - 3 * _SWEEP_SECONDS, 0):
                server.close_session(session)
                _uploads().remove_session_files(session)
