"""The data of the pages' figures, against NumPy."""

import json

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal
from sklearn.metrics import precision_recall_fscore_support

import tensorlib
from tensorlib.core.roles_and_axes import AxisKind, Role
from tensorlib.core.selection import Selection
from tensorlib.export import report
from tensorlib.figures import finding_figures
from tensorlib.figures.render import plain_text
from tensorlib.health import checking
from tensorlib.ui import offering
from tensorlib.ui.views import findings
from tests.support.files import save_all
from tests.support.pages import control, opened, rerun, showing, text_of

pytestmark = pytest.mark.usefixtures("started_plainly")
rng = np.random.default_rng(0)


def saved(tmp_path, **arrays):
    np.savez(tmp_path / "run.npz", **arrays)
    return tmp_path / "run.npz"


def column(figure, header):
    return [row[header] for row in figure.rows()]


def test_an_error_box_fails_a_test(tmp_path):
    with pytest.raises(AssertionError, match="does not exist"):
        opened("histograms", run=tmp_path / "absent.npy")


def test_the_overview_leads_with_the_answer():
    app = opened("overview", step=1290)
    assert "Values stop being finite" in app.main.markdown[0].value
    first = next(text.value for text in app.main.markdown if "error]" in text.value and "fault]" not in text.value)
    assert "NaN first appears at step 1,290, made by sqrt in compress" in first
    rows = {row["name"]: row for row in app.figures["tensors"].rows()}
    values = tensorlib.open("demo:faulty").read("activations/compress", 1290)
    assert rows["activations/compress"]["nan"] == np.isnan(values).sum() > 0
    assert {row["name"]: row for row in app.figures["tensors"].cells}["stem.conv.weight"]["shape"] == "8×3×3×3"


def test_a_brushed_range_is_binned_exactly(tmp_path):
    values = rng.normal(size=9999)
    app = opened("histograms", run=saved(tmp_path, a=values), range="0.5 1", bins=16)

    counts = np.histogram(values, 16, (0.5, 1))[0].tolist()
    assert column(app.figures["histogram"], "count") == [np.sum(values < 0.5), *counts, np.sum(values > 1)]
    drawn = json.loads(app.main.get("vega_lite_chart")[0].proto.spec)["layer"][0]["data"]["values"]
    assert [bar["count"] for bar in drawn] == counts
    assert f"{9999 - sum(counts):,} values outside" in text_of(app)


def test_rows_of_magnitudes_and_of_estimates_say_what_they_are(tmp_path):
    values = np.append(10 ** rng.uniform(-6, 2, 999), [0, 0, np.nan])
    app = opened("histograms", run=saved(tmp_path, a=values, b=values), magnitudes=1)

    *bars, nan, zero = app.figures["histogram"].rows()
    edges = [*(bar["magnitude from"] for bar in bars), bars[-1]["magnitude to"]]
    assert [bar["count"] for bar in bars] == np.histogram(values[:999], edges)[0].tolist()
    assert [(row["values"], row["count"]) for row in (nan, zero)] == [("NaN", 1), ("zero", 2)]
    assert "estimated count" in next(app.figures["gallery"].rows())


def test_histograms_and_activations_take_the_same_channels(tmp_path):
    values = rng.normal(size=(48, 14, 14))
    run = saved(tmp_path, feature_map=values)
    parts = opened("histograms", run=run, view="Channels").figures["channels"].parts
    assert [part.summary.mean for part in parts] == pytest.approx(values.mean((1, 2))[:24])
    assert_array_equal(opened("activations", run=run).figures["grid"].tiles.values, values)


def test_a_correction_of_axes_reaches_rules_views_and_the_report(tmp_path):
    weight = rng.normal(size=(6, 4, 3, 3))
    weight[:, 2] = 0
    app = opened("weight_health", run=saved(tmp_path, **{"a.weight": weight}))
    assert column(app.figures["layers"], "dead channels") == [""]

    control(app, "Axis 1, of 4").select(AxisKind.OUTPUT)
    assert column(rerun(app).figures["layers"], "dead channels") == ["2"]

    link = app.query_params
    assert opened("activations", **link).figures["grid"].dead == (2,)
    assert len(opened("histograms", view="Channels", **link).figures["channels"].parts) == 4
    overview = opened("overview", **link)
    assert "1 of 4 output channels" in text_of(overview)
    selection = overview.session_state["view"].selection
    page = report.html(selection, checking.examine(selection.run, selection.thresholds), []).decode()
    assert "1 of 4 output channels" in page
    assert "a.weight has the axes input, output, height, width" in page


def test_a_layout_in_a_link_from_the_first_release_still_holds(tmp_path):
    run = saved(tmp_path, **{"a.weight": np.ones((6, 4))})
    app = opened("weight_health", run=run, layouts='{"a.weight": "IN_OUT"}')
    assert column(app.figures["layers"], "axes") == ["input, output"]


def test_a_correction_of_role_reaches_the_rules(tmp_path):
    app = opened("histograms", run=saved(tmp_path, dump=100 + rng.normal(size=(4, 9))))
    control(app, "Role").select(Role.INPUT)
    assert "input-scale" in opened("overview", **rerun(app).query_params).main.caption[0].value


def test_a_threshold_reaches_the_views(tmp_path):
    weight = rng.normal(size=(6, 4, 3, 3))
    weight[3] *= 0.01
    link = {"run": saved(tmp_path, **{"a.weight": weight}), "thresholds": "dead_weight_ratio=0.1"}
    assert opened("activations", run=link["run"]).figures["grid"].dead == ()
    assert opened("activations", **link).figures["grid"].dead == (3,)
    assert column(opened("weight_health", **link).figures["layers"], "dead channels") == ["3"]


def with_fault(shape, where, value):
    values = rng.normal(size=shape)
    values[where] = value
    return values


def is_zero_channel(channel):
    return lambda figure: {row["value"] for row in figure.rows() if row["channel"] == channel} == {0}


def has_nan(figure):
    return np.isnan(figure.tiles.values).any()


@pytest.mark.parametrize(
    ("name", "values", "key", "holds"),
    [
        ("conv.weight", with_fault((512, 4, 3, 3), 300, 0), "grid", is_zero_channel(300)),
        (
            "fc.weight",
            with_fault((4200, 600), 4100, 0),
            "channels",
            lambda figure: [part.channel for part in figure.parts if part.summary.max_abs == 0] == [4100],
        ),
        ("relu_output", with_fault((12, 200, 9, 9), (9, 150, 4, 4), np.nan), "grid", has_nan),
        ("relu_output", with_fault((2, 4, 6, 5, 5), (1, 2, 4, 0, 0), np.nan), "grid", has_nan),
        ("conv.weight", np.asfortranarray(with_fault((8, 16, 3, 3), (1, 11, 0, 2), np.nan)), "grid", has_nan),
    ],
)
def test_the_proof_holds_the_fault_in_the_app_and_in_the_report(name, values, key, holds, tmp_path):
    path = saved(tmp_path, **{name: values})
    run = tensorlib.open(path)
    finding = tensorlib.check(run)[0]
    page, place = findings.link_to_proof(run, finding)

    in_app, in_report = (
        opened(page, run=path, **place).figures[key],
        finding_figures.proof_figure(Selection(run), finding),
    )

    assert holds(in_app)
    assert plain_text.as_csv(in_app.rows()) == plain_text.as_csv(in_report.rows())


def test_a_wrong_mode_is_proved_by_the_mode_of_each_pass():
    run = tensorlib.open("demo:faulty")
    (finding,) = [finding for finding in tensorlib.check(run) if finding.rule == "wrong-mode"]
    page, place = findings.link_to_proof(run, finding)
    rows = opened(page, **place).figures["proof"].rows()
    assert [(row["from step"], row["mode"]) for row in rows if row["pass"] == "training"][:2] == [
        (0, "train()"),
        (1001, "eval()"),
    ]


def test_a_linked_curve_is_marked_at_its_step():
    figure = opened("overview", run="demo:faulty", curve="loss", marked=1001).figures["proof"]
    losses = tensorlib.open("demo:faulty").curve("loss")[1]
    assert (figure.marks[1001], figure.lines[0].ys[:1290].tolist()) == ("from here", losses[:1290].tolist())


def test_a_frozen_weight_is_proved_by_its_updates():
    run = tensorlib.open("demo:faulty")
    (frozen,) = [finding for finding in tensorlib.check(run) if finding.rule == "frozen"]
    page, place = findings.link_to_proof(run, frozen)
    (line,) = opened(page, **place).figures["updates"].lines
    before, after = (run.read(frozen.name, step).astype(float) for step in (0, 200))
    assert line.ys[0] == pytest.approx(np.linalg.norm(after - before) / np.linalg.norm(before))
    assert [step for step, ratio in zip(line.xs, line.ys, strict=True) if ratio == 0][:3] == [800, 1000, 1200]


def test_weight_health_counts_depthwise_channels_as_a_part(tmp_path):
    weights = {"conv.weight": np.ones((4, 2, 3, 3)), "dw.weight": np.ones((8, 1, 3, 3)), "conv.bias": np.arange(4)}
    weights["conv.weight"][1], weights["dw.weight"][[2, 5]] = 0, 0
    app = opened("weight_health", run=saved(tmp_path, **weights))

    totals = {metric.label: metric.value for metric in app.main.metric}
    assert totals == {"Layers": "2", "Parameters": "148", "Dead channels": "3, 2 of them depthwise"}
    assert column(app.figures["layers"], "bias max") == [3, None]


def test_a_first_convolution_on_grey_pictures_is_not_depthwise(smdebug_trial):
    labels = [metric.label for metric in opened("weight_health", run=smdebug_trial).main.metric]
    assert labels == ["Layers", "Parameters", "Dead channels"]


def test_the_confusion_matrix_counts_as_scikit_learn_does(tmp_path):
    from sklearn.metrics import confusion_matrix

    logits, labels = rng.normal(size=(99, 4)), rng.integers(4, size=99)
    matrix = opened("predictions", run=saved(tmp_path, logits=logits, labels=labels)).figures["confusion"]
    assert_array_equal(matrix.values, confusion_matrix(labels, logits.argmax(1)))


def test_a_correction_of_axes_reaches_the_score(tmp_path):
    logits = rng.normal(size=(5, 5))
    run = saved(tmp_path, logits=logits.T, labels=logits.argmax(1))
    assert opened("predictions", run=run).main.metric[0].value != "1"
    assert opened("predictions", run=run, kinds='{"logits": "class batch"}').main.metric[0].value == "1"


def test_255_is_the_foreground_unless_the_user_ignores_it(tmp_path):
    run = saved(tmp_path, target=np.uint8([[[0, 255], [255, 0]]]), prediction=np.uint8([[[0, 1], [0, 0]]]))
    app = opened("predictions", run=run)
    assert (app.main.metric[1].value, "255 is its foreground" in text_of(app)) == ("0.75", True)
    assert showing(app, run=run, ignore=255).main.metric[1].value == "1"


def test_the_page_asks_what_nothing_decides(tmp_path):
    app = opened("predictions", run=saved(tmp_path, labels=np.ones(3), output=np.array([0.1, 0.3, 0.6])))
    assert not app.main.metric
    app.button(key="answer_logits").click()
    assert rerun(app).main.metric[0].value == "1"


def test_the_commonest_mistake_of_many_classes_is_shown(tmp_path):
    labels = np.arange(3000) % 100
    predicted = np.where(labels == 87, 93, np.where(np.arange(3000) < 80, labels + 1, labels))
    figures = opened("predictions", run=saved(tmp_path, labels=labels, logits=np.eye(100)[predicted] * 9)).figures
    assert [figures["confused_pairs"].cells[0][key] for key in ("target", "taken for", "samples")] == ["87", "93", 30]
    assert {87, 93} <= set(figures["confusion"].down.keys)
    precision, recall, *_ = precision_recall_fscore_support(labels, predicted, zero_division=np.nan)
    for row in figures["by_class"].cells:
        scores = [np.nan if row[key] is None else row[key] for key in ("precision", "recall")]
        assert scores == pytest.approx([precision[int(row["class"])], recall[int(row["class"])]], nan_ok=True)


def test_a_weight_with_nan_is_the_worst_in_low_precision(tmp_path):
    weight = np.random.default_rng(0).normal(size=(8, 8))
    run = saved(tmp_path, a_weight=weight, b_weight=weight * np.nan)
    assert (
        opened("quantisation", run=run, view="Low precision").figures["low_precision"].cells[0]["weight"] == "b_weight"
    )


def test_the_error_along_the_network_is_relative_to_the_norm():
    errors = opened("compare", at=400).figures["depth"]
    a, b = (
        tensorlib.open(run).read("block1.conv.weight", 400).astype(float) for run in ("demo:faulty", "demo:healthy")
    )
    assert errors.values[errors.names.index("block1.conv.weight")] == pytest.approx(
        np.linalg.norm(a - b) / np.linalg.norm(a)
    )


def test_a_link_to_something_gone_says_so():
    app = opened("histograms", tensor="gone", step=7)
    said = [warning.value.partition(" here")[0] for warning in app.warning]
    assert said == ["There is no step ` 7 `", "There is no tensor ` gone `"]


def test_channels_that_die_one_after_another_are_proved_by_the_first(tmp_path):
    weight = rng.normal(size=(512, 4, 3, 3))
    for step, dying in enumerate([[], [300], range(20)]):
        weight[list(dying)] = 0
        np.savez(tmp_path / f"step_{step}.npz", **{"conv.weight": weight})
    run = tensorlib.open(tmp_path)
    assert is_zero_channel(300)(finding_figures.proof_figure(Selection(run), tensorlib.check(run)[0]))


def test_a_lone_nan_is_ringed_and_its_index_given(tmp_path):
    run = saved(tmp_path, hidden=with_fault((4, 300, 200), (3, 290, 170), np.nan))
    grid = opened("activations", run=run, sample=3).figures["grid"]
    assert (grid.ringed_non_finite, grid.remarks) == ([[0, 290, 170]], ("The first NaN is at index 3, 290, 170.",))


def test_the_tensor_on_show_stays_when_the_default_changes():
    app = opened("histograms", match="block")
    control(app, "Filter").set_value("")
    assert control(rerun(app), "Tensor").value == app.query_params["tensor"] == "block1.conv.weight"

    app = opened("histograms")
    control(app, "Role").select(Role.BUFFER)
    assert control(rerun(app), "Tensor").value == "stem.conv.weight"


def test_a_comparisons_figures_keep_its_sides_and_steps_apart():
    figures = opened("compare", b="demo:healthy", step_a=400, step_b=1000, pair="stem.conv.weight").figures
    assert [figures[f"side_{at}"].title.steps for at in (0, 1)] == [(400,), (1000,)]
    assert {(row["label"], row["step"]) for row in figures["pair_histogram"].rows()} == {("A", 400), ("B", 1000)}
    assert "B at step 1000" in str(figures["depth"].title)


def test_an_embedding_follows_a_correction_of_its_axes(tmp_path):
    run = saved(tmp_path, **{"emb.weight": rng.normal(size=(16, 300))})
    assert len(opened("embeddings", run=run, kinds='{"emb.weight": "input output"}').figures["embedding"].points) == 300


def test_two_pages_of_one_figure_join_the_report_and_a_stale_one_says_so(tmp_path):
    app = opened("histograms", run=saved(tmp_path, a=np.ones((9, 60))), view="Channels")
    for page in 1, 2:
        control(app, "Channels").select(page)
        rerun(app).button(key="report_channels").click()
        rerun(app)
    control(app, "Role").select(Role.WEIGHT)
    view = rerun(app).session_state["view"]
    selection, added = view.selection, app.session_state["in_report"][view.location]
    page = report.html(selection, checking.examine(selection.run, selection.thresholds), [], list(added.values()))
    assert page.count(b"added under other roles") == 2


def test_weight_health_covers_layers_past_its_first_page(tmp_path):
    weights = {f"layers.{at}.fc.weight": np.ones((4, 4), "f4") for at in range(1200)}
    weights["layers.1100.fc.weight"][2] = 0
    np.savez(tmp_path / "model.npz", **weights)
    app = opened("weight_health", run=tmp_path)
    assert [metric.value for metric in app.main.metric] == ["1,200", "19,200", "1"]
    assert [row["layer"] for row in app.figures["ailing"].cells] == ["layers.1100.fc"]
    assert len(list(app.figures["layers"].rows())) == 1200


def test_any_of_many_names_can_be_found(tmp_path):
    safetensors.numpy.save_file(
        {f"layers.{at}.fc.weight": np.ones(2) for at in range(6000)}, tmp_path / "a.safetensors"
    )
    app = opened("histograms", run=tmp_path, find="5999 FC")
    assert "layers.5999.fc.weight" in control(app, "Tensor").options


def test_a_run_is_waited_for_and_followed_again_with_one_click(tmp_path):
    app = opened("histograms", run=tmp_path / "later")
    assert "Waiting for a run" in text_of(app)
    save_all(tmp_path / "later", {"step_1/w": [1, 2], "step_2/w": [3, 4]})
    showing(app, run=tmp_path / "later", step=1)
    next(button for button in app.sidebar.button if button.label.startswith("Paused")).click()
    assert "min 3" in text_of(rerun(app))


def test_an_enlarged_channel_is_of_the_sample_on_show(tmp_path):
    values = rng.normal(size=(3, 4, 5, 5))
    app = opened("activations", run=saved(tmp_path, conv_output=values), channel=2, sample=1)
    summary = app.figures["histogram"].parts[0].summary
    assert (summary.count, summary.min, summary.max) == (25, values[1, 2].min(), values[1, 2].max())


def test_the_whole_network_shows_the_inputs_of_its_mean(tmp_path):
    run = saved(tmp_path, input=rng.random((3, 3, 8, 8)), conv_output=rng.normal(size=(3, 4, 8, 8)))
    assert len(opened("activations", run=run, view="Whole network", sample="mean").figures["inputs"].cards) == 3


def test_the_overview_draws_each_curve_once_and_none_of_two_points(tmp_path):
    losses = {
        f"step_{step}/{name}": np.array(3.0 - step)
        for step in range(3)
        for name in ("loss", "criterion_loss", "labels")
    }
    others = {f"step_{step}/temperature": np.array(1.0) for step in range(2)}
    figures = opened("overview", run=save_all(tmp_path, losses | others)).figures
    assert [figure.title.subject for key, figure in figures.items() if key.startswith("curve")] == ["loss"]


def test_tokens_that_are_parts_of_characters_read_as_text_and_the_worst_is_named(tmp_path):
    words = ["Ġin", "ĠæĿ", "±", "äº¬", *(f"Ġw{at}" for at in range(60))]
    labels, logits = np.array([[0, 1, 2, 3, 9]]), 9 * np.eye(64)[None, [0, 1, 2, 3, 9]]
    logits[0, 2, 2] = -20
    save_all(tmp_path, {"logits": logits, "labels": labels})
    (tmp_path / "vocab.json").write_text(json.dumps({word: at for at, word in enumerate(words)}))
    shown = opened("predictions", run=tmp_path, shift=0).figures["samples"]
    assert [token.text for token in shown.passages[0].readable_tokens] == [" in", " 東", "京", " w5"]
    assert "worst ' 東', at 24.1" in shown.passages[0].heading
    assert shown.most_loss == pytest.approx(20 + np.log(63))


@pytest.mark.parametrize(("names", "is_offered"), [(["input"], False), (["logits"], True), (["a", "labels"], True)])
def test_predictions_are_offered_only_where_there_may_be_one(names, is_offered):
    run = tensorlib.open({name: np.ones((4, 3)) for name in names})
    assert ("predictions" not in offering.empty_pages(run)) == is_offered
