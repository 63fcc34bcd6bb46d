"""Every page and view, without a browser."""

import json
import sys

import numpy as np
import pytest
from streamlit.testing.v1 import AppTest

from tensorlib.ui import server
from tests.support.app import ROOT
from tests.support.files import FIXTURES
from tests.support.hard import HARD_ARRAYS

VIEWS = [
    ("overview", {}),
    *(
        ("histograms", {"view": view})
        for view in ["Values", "Over steps", "Channels", "Channels over steps", "Together"]
    ),
    ("histograms", {"magnitudes": 1, "log": 1, "full": 1}),
    ("histograms", {"view": "Over steps", "magnitudes": 1}),
    ("histograms", {"view": "Channels", "channels_as": "Heat map", "order": "std", "channel": 1}),
    ("activations", {"channel": 1, "sample": "mean", "order": "energy", "scale": "Fixed over steps"}),
    ("activations", {"view": "Whole network", "scale": "Per channel"}),
    *(("weight_health", {"view": view}) for view in ["Layers", "Over steps", "Low precision", "Singular values"]),
    ("predictions", {}),
    ("embeddings", {"row": 1}),
    ("compare", {}),
]


@pytest.fixture(autouse=True)
def _started_plainly(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["app.py"])
    server.policy.cache_clear()


def opened(page, **parameters):
    app = AppTest.from_string("import app; app.main()", default_timeout=120)
    app.query_params.update({"run": parameters.get("run", "demo:faulty")})
    app.run().switch_page(str(ROOT / "pages" / f"{page}.py"))
    return showing(app, **parameters)


def showing(app, **parameters):
    app.query_params.clear()
    app.query_params.update({key: str(value) for key, value in parameters.items()})
    app.run()
    assert [(error.value, error.stack_trace[-2:]) for error in app.exception] == [], parameters
    return app


def text_of(app):
    return " ".join(
        item.value
        for kind in ("markdown", "caption", "info", "warning", "error", "success")
        for item in app.main.get(kind)
    )


@pytest.fixture(scope="module")
def hard(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hard")
    for step in range(2):
        np.savez(folder / f"step_{step}.npz", **HARD_ARRAYS)
    return folder


@pytest.mark.parametrize(("page", "view"), VIEWS)
def test_each_view_shows_something_on_each_kind_of_run(page, view, smdebug_trial):
    app = opened(page)
    runs = [smdebug_trial, FIXTURES / "recording_v1", *(FIXTURES / "tensorflow" / name for name in ("logs", "trained"))]
    for place in [*({"run": run} for run in runs), {"step": 0}, {"step": 1400}, {"mode": "eval"}]:
        showing(app, **view, **place)
        assert text_of(app) or app.main.dataframe or app.main.get("bidi_component"), place


@pytest.mark.parametrize(("page", "view"), VIEWS)
def test_hard_tensors_raise_nothing(page, view, hard):
    app = opened(page, run=hard)
    for name in HARD_ARRAYS if page != "overview" and "Whole network" not in view.values() else ["bool"]:
        showing(app, run=hard, tensor=name, pair=name, prediction=name, **view)
        assert f"` {name} `" in text_of(app) or page != "histograms"


def test_the_overview_leads_with_the_answer():
    app = opened("overview", step=1290)
    assert "NaN first appears at step 1,290, in the output of compress" in app.main.markdown[0].value
    table = app.main.dataframe[0].value.set_index("name")
    assert (table.loc["activations/compress", "problem"][0][-3:], table.loc["stem.conv.weight", "shape"]) == (
        "NaN",
        "8×3×3×3",
    )


def test_weight_health_counts_depthwise_channels_apart(tmp_path):
    weights = {"conv.weight": np.ones((4, 2, 3, 3)), "dw.weight": np.ones((8, 1, 3, 3)), "conv.bias": np.arange(4)}
    weights["conv.weight"][1], weights["dw.weight"][[2, 5]] = 0, 0
    np.savez(tmp_path / "model.npz", **weights)
    app = opened("weight_health", run=tmp_path / "model.npz")

    figures = {metric.label: metric.value for metric in app.main.metric}
    assert figures == {"Layers": "2", "Parameters": "148", "Dead channels": "1", "Dead depthwise channels": "2"}
    assert app.main.dataframe[0].value["bias max"][0] == 3


def test_a_first_convolution_on_grey_pictures_is_not_depthwise(smdebug_trial):
    labels = [metric.label for metric in opened("weight_health", run=smdebug_trial).main.metric]
    assert labels == ["Layers", "Parameters", "Dead channels"]


def test_a_brushed_range_is_binned_exactly(tmp_path):
    values = np.random.default_rng(0).normal(size=9999)
    np.save(tmp_path / "a.npy", values)
    app = opened("histograms", run=tmp_path / "a.npy", range="0.5 1", bins=16)

    bars = json.loads(app.main.get("vega_lite_chart")[0].proto.spec)["layer"][0]["data"]["values"]
    counts = np.histogram(values, 16, (0.5, 1))[0]
    assert [bar["count"] for bar in bars] == counts.tolist()
    assert f"{9999 - counts.sum():,} values outside" in text_of(app)


def test_a_link_to_something_gone_says_so(tmp_path):
    app = opened("histograms", tensor="gone", step=7)
    assert [warning.value.partition(" here")[0] for warning in app.warning] == [
        "There is no step ` 7 `",
        "There is no tensor ` gone `",
    ]
    assert "does not exist" in text_of(showing(app, run=tmp_path / "absent"))


@pytest.mark.parametrize("page", sorted({page for page, _ in VIEWS}))
def test_nonsense_in_the_url_raises_nothing(page):
    keys = (
        "step mode worker match roles layouts view range axes axis sample channel bins thresholds cell "
        "follow ignore row b rtol"
    )
    app = opened(page)
    for nonsense in "(", "-1", "[]", "1e999", "9" * 30, "0 0", "²":
        assert showing(app, **dict.fromkeys(keys.split(), nonsense)).sidebar.selectbox[0].value == "demo:faulty"


def test_a_mask_of_0_and_255_offers_a_choice(tmp_path):
    np.savez(tmp_path / "a.npz", target=np.uint8([[[0, 255], [255, 0]]]), prediction=np.uint8([[[0, 1], [0, 0]]]))
    app = opened("predictions", run=tmp_path / "a.npz")
    assert (app.main.metric[1].value, app.main.get("button_group")[0].options) == ("1", ["Ignore", "Foreground"])
    assert showing(app, run=tmp_path / "a.npz", mask="Foreground").main.metric[1].value == "0.75"


@pytest.mark.parametrize("shape", [(6000, 3000), (9_000_000,), (2, 2048, 56, 56), (1, 3, 2000, 2000)])
def test_page_weight_does_not_grow_with_the_tensor(shape, tmp_path):
    np.save(tmp_path / "relu_output.npy", np.random.default_rng(0).standard_normal(shape, "f4"))
    for page, view in ("activations", {"channel": 1}), ("histograms", {"view": "Channels", "channels_as": "Heat map"}):
        app = opened(page, run=tmp_path, **view)
        assert sum(item.proto.ByteSize() for item in app.main if getattr(item, "proto", None)) < 2_000_000
        assert page == "histograms" or len(shape) == 2 or "Each cell stands for" in text_of(app)
