"""Runs the pages without a browser, and keeps the figures that they show."""

from unittest import mock

from streamlit.testing.v1 import AppTest

from tensorlib.ui import show
from tests.support.app import ROOT


def opened(page, errors=(), **parameters):
    app = AppTest.from_string("import app; app.main()", default_timeout=120)
    app.query_params.update({"run": "upload:"})  # The first run only lists the pages, so it is given nothing to draw.
    app.run().switch_page(str(ROOT / "pages" / f"{page.replace('-', '_')}.py"))
    return showing(app, errors, **parameters)


def showing(app, errors=(), **parameters):
    app.query_params.clear()
    given = {"run": "demo:faulty", **parameters}
    app.query_params.update({key: str(value) for key, value in given.items() if value is not None})
    return rerun(app, errors)


def rerun(app, errors=()):
    """Fails on any exception, and on any error box that holds none of the expected texts."""
    with mock.patch.object(show, "draw", wraps=show.draw) as draw:
        app.run()
    app.figures = {call.args[1]: call.args[0] for call in draw.call_args_list}
    problems = [(error.value, error.stack_trace[-2:]) for error in app.exception]
    problems += [box.value for box in app.error if not any(text in box.value for text in errors)]
    assert not problems, (problems, app.query_params)
    return app


def text_of(app):
    kinds = "markdown", "caption", "info", "warning", "error", "success"
    return " ".join(item.value for kind in kinds for item in app.main.get(kind))


def control(app, label):
    (found,) = [
        widget
        for kind in ("selectbox", "select_slider", "text_input")
        for widget in app.get(kind)
        if widget.label == label
    ]
    return found
