"""What a notebook shows."""

import io
import urllib.request
from urllib.parse import parse_qs, urlsplit

import nbclient
import nbformat
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import tensorlib
from tests.support import sweeps
from tests.support.app import ROOT, answers

NAME = "<img src=x onerror=alert(1)>$x$"
FIGURES = {
    "histogram": "model.embed_tokens.weight",
    "over-steps": "model.embed_tokens.weight",
    "channels": "model.embed_tokens.weight",
    "grid": "model.embed_tokens.weight",
    "curves": "loss",
    "layers": None,
    "depth": None,
    "attention": None,
    "tokens": None,
}


def results():
    arrays = {f"{NAME}{at}": np.full((40, 3), np.nan if at == 0 else at) for at in range(300)}
    run, other = tensorlib.open(arrays), tensorlib.open({name: array + 1 for name, array in arrays.items()})
    values = np.arange(120.0).reshape(40, 3)
    return {
        "run": (run, 300),
        "summary": (tensorlib.summarize(values), 1),
        "channels": (tensorlib.summarize_channels(values, 0), 40),
        "findings": (tensorlib.check(run), 1),
        "comparison": (tensorlib.compare(run, other), 300),
    }


@pytest.mark.parametrize("kind", ["run", "summary", "channels", "findings", "comparison"])
def test_a_result_is_short_and_its_names_stay_text(kind):
    result, rows = results()[kind]
    html = result._repr_html_()
    assert len(repr(result).splitlines()) <= 6 and len(repr(result)) < 900
    assert len(html) < 20_000 and "<img src=x" not in html and "$x$" not in html
    assert ("&lt;img" in html) == (kind not in ("summary", "channels"))
    assert len(result.to_frame()) == rows


def test_a_run_s_frame_has_its_statistics():
    values = np.random.default_rng(0).normal(size=99)
    (row,) = tensorlib.open({"w": values}).to_frame().to_dict("records")
    assert_allclose([row["mean"], row["std"], row["max"]], [values.mean(), values.std(), values.max()])


def test_findings_that_were_filtered_give_no_all_clear():
    findings = tensorlib.check(tensorlib.open({"w": np.array([np.nan])}))
    assert isinstance(findings, list)
    findings.clear()
    assert "changed after the check" in repr(findings)


@pytest.mark.parametrize("convert", [np.asarray, lambda values: torch.tensor(values, requires_grad=True)])
def test_a_bare_array_s_histogram_is_numpy_s(convert):
    values = np.random.default_rng(0).uniform(size=1000)
    rows = tensorlib.figure(convert(values), "histogram", bins=10).to_frame()
    counts, edges = np.histogram(values, 10)
    assert_array_equal(rows["count"], counts)
    assert_allclose([*rows["from"], rows["to"].iloc[-1]], edges)


@pytest.mark.slow
@pytest.mark.parametrize("kind", FIGURES)
def test_every_kind_is_drawn_saved_and_exported(kind, tmp_path, cli):
    drawing = tensorlib.figure("demo:language", kind, FIGURES[kind])
    picture = Image.open(drawing.save(tmp_path / "figure.png"))
    assert picture.size == Image.open(io.BytesIO(drawing._repr_png_()[0])).size
    assert len(picture.convert("RGB").getcolors(2**24)) > 10
    assert len(drawing.save(tmp_path / "rows.csv").read_text().splitlines()) > len(drawing.to_frame()) > 0
    assert drawing.to_altair().to_dict()["$schema"]

    chosen = ["--match", f"^{FIGURES[kind]}$"] if FIGURES[kind] else []
    result = cli("export", "demo:language", "--format", kind, "--out", tmp_path / "out", "--json", *chosen)
    assert (result.json["written"], result.json["skipped"]) == (len(list(tmp_path.glob("out/**/*.png"))), [])
    assert result.status == 0


def test_a_folder_s_curves_are_overlaid(tmp_path):
    lines = tensorlib.figure(sweeps.sweep(tmp_path), "curves", "loss")._figure.lines
    assert_array_equal([line.ys for line in lines[1:]], [sweeps.losses(seed) for seed in range(5)])


@pytest.mark.parametrize(
    ("arguments", "options", "said"),
    [
        (["pie"], {}, "Choose from histogram"),
        (["histogram"], {"bin": 3}, "It takes bins"),
        (["depth"], {}, "no repeated"),
    ],
)
def test_a_wrong_call_says_what_to_do(arguments, options, said):
    with pytest.raises(tensorlib.TensorlibError, match=said):
        tensorlib.figure(np.ones((2, 2)), *arguments, **options)


@pytest.mark.slow
def test_show_serves_arrays_until_it_is_closed():
    arrays = {"z/last": torch.arange(3, dtype=torch.bfloat16), "a": np.eye(2)}
    shown = tensorlib.show(arrays)
    try:
        assert urlsplit(shown.url).hostname == "127.0.0.1"
        assert urllib.request.urlopen(shown.url).status == 200
        copy = tensorlib.open(parse_qs(urlsplit(shown.url).query)["run"][0])
        assert (copy.info("z/last").dtype, copy.read("z/last").tolist()) == ("bfloat16", [0, 1, 2])
        assert urlsplit(tensorlib.show("demo:healthy").url).port == urlsplit(shown.url).port
    finally:
        shown.close()
    assert not answers(shown.url)


@pytest.mark.slow
def test_the_example_runs_and_its_outputs_need_no_kernel(tmp_path, monkeypatch):
    for variable in "IPYTHONDIR", "JUPYTER_RUNTIME_DIR":
        monkeypatch.setenv(variable, str(tmp_path))
    notebook = nbformat.read(ROOT / "examples/notebook.ipynb", 4)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    *stored, inline = [output.data for cell in notebook.cells for output in cell.get("outputs", ()) if "data" in output]
    assert {"image/png", "text/html"} <= {kind for data in stored for kind in data}
    assert not any(word in data.get("text/html", "") for data in stored for word in ("<script", "http"))
    assert '<iframe src="http://127.0.0.1:' in inline["text/html"]
