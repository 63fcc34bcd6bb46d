import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.support import sweeps
from tests.support.app import until
from tests.support.pages import opened, rerun, showing, text_of

pytestmark = pytest.mark.usefixtures("started_plainly")


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    return sweeps.sweep(tmp_path_factory.mktemp("sweep"))


def checked(app):
    until(lambda: "so far" not in text_of(rerun(app)), pause=0.2)
    return app


def test_the_table_has_settings_results_and_the_odd_run(sweep):
    app = checked(opened("runs", run=sweep))
    rows = {row["run"]: row for row in app.figures["runs"].rows()}
    values = sweeps.losses(5, floor=0.9)
    expected = {"finding": "departs from the rest", "setting noise": 0.3, "last loss": values[-1]}
    assert rows["noisy"].items() >= (expected | {"best loss": values.min(), "last step": 199}).items()
    assert {row["finding"] for name, row in rows.items() if name != "noisy"} == {"nothing found"}
    assert "1 of 6 runs needs a look" in text_of(app).replace("\\", "")


def test_a_run_keeps_its_colour_when_filtered_or_ticked(sweep):
    app = opened("runs", run=sweep)
    colours = {line.name: line.colour for line in app.figures["curve_0"].lines}
    assert len(set(colours.values())) == 6
    for chosen, names in ({"among": "seed=3"}, ["seed3"]), ({"ticked": "seed4\nnoisy"}, ["seed4", "noisy"]):
        lines = showing(app, run=sweep, **chosen).figures["curve_0"].lines
        assert [(line.name, line.colour) for line in lines] == [(name, colours[name]) for name in names]


def test_seeds_become_a_mean_in_a_band_and_zoom_keeps_its_steps(sweep):
    _, seeds = opened("runs", run=sweep, grouped=1, steps="50 59").figures["curve_0"].lines
    values = np.array([sweeps.losses(seed)[50:60] for seed in range(5)], float)
    assert_array_equal(seeds.xs, range(50, 60))
    assert_allclose([seeds.ys, *seeds.band], [values.mean(0), values.min(0), values.max(0)])


def test_runs_of_several_kinds_share_a_curve_and_show_their_tensors(tmp_path):
    sweeps.board(tmp_path / "board", sweeps.losses(0), lr=1)
    sweeps.recording(tmp_path / "one", sweeps.losses(1))
    sweeps.recording(tmp_path / "two", [*sweeps.losses(2), np.nan], scale=2)
    app = opened("runs", run=tmp_path)
    curve = app.figures["curve_0"]
    assert ([line.name for line in curve.lines], curve.marks) == (["board", "one", "two"], {200: "NaN in two"})
    one, two = app.figures["histograms"].parts
    assert two.summary.std == pytest.approx(2 * one.summary.std)

    one, two = showing(app, run=tmp_path, view="Depth profile").figures["profiles"].lines
    assert_allclose(np.divide([one.ys, two.ys], one.ys[0]), [np.arange(1, 7), 2 * np.arange(1, 7)], 1e-6)


def test_compare_shows_two_runs_curves_and_settings(sweep):
    app = opened("compare", run=sweep / "seed0", b=sweep / "noisy")
    assert [row["setting"] for row in app.figures["settings"].cells] == ["noise", "seed"]
    assert [len(line.xs) for line in app.figures["curve_0"].lines] == [200, 200]


def test_a_link_holds_the_curves_at_its_step(sweep):
    app = opened("runs", run=sweep, until=50)
    assert {line.xs[-1] for line in app.figures["curve_0"].lines} == {50}
    assert {row["run"]: row["last loss"] for row in app.figures["runs"].rows()}["seed1"] == sweeps.losses(1)[50]


def test_a_seed_that_turns_to_nan_leaves_its_group_to_the_others(tmp_path):
    curves = np.array([sweeps.losses(seed) for seed in range(3)])
    curves[1, 100:] = np.nan
    for seed, values in enumerate(curves):
        sweeps.board(tmp_path / f"seed{seed}", values, seed=seed)
    (line,) = opened("runs", run=tmp_path, grouped=1).figures["curve_0"].lines
    assert_allclose([line.ys, *line.band], [reduce(curves, 0) for reduce in (np.nanmean, np.nanmin, np.nanmax)], 1e-6)


def test_settings_are_read_from_a_file_beside_a_recording(tmp_path):
    for at, rate in enumerate([0.003, 0.1]):
        sweeps.recording(tmp_path / f"run{at}", sweeps.losses(at))
        (tmp_path / f"run{at}/config.json").write_text(f'{{"lr": {rate}}}')
    assert [row["run"] for row in opened("runs", run=tmp_path, among="lr=3e-3").figures["runs"].rows()] == ["run0"]
