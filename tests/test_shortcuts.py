"""Each fast path gives what the plain one gives."""

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from scipy.stats import entropy
from torch.utils.tensorboard import SummaryWriter

import tensorlib
from tensorlib.analysis.weights import screening
from tensorlib.core.selection import Thresholds
from tensorlib.health import checking
from tensorlib.health.rechecking import Rechecker
from tensorlib.reduce import reductions, summaries
from tensorlib.reduce.engine import kernels, read_only
from tensorlib.sources import opening
from tensorlib.sources.io.arrays import InMemory
from tests.support.files import save_all

rng = np.random.default_rng(0)


def with_singular_values(values, rows):
    left, right = (np.linalg.qr(rng.normal(size=(size, len(values))))[0] for size in (rows, len(values)))
    return ((left * values) @ right).astype("f4")


@pytest.mark.parametrize(
    "values",
    [
        *(np.arange(1, 513.0) ** -power for power in (0, 0.5, 1, 1.3, 2)),
        *(np.exp(-np.arange(512) / reach) for reach in (10, 40, 100)),
        *(np.where(np.arange(512) < rank, 1, noise) for rank in (4, 100, 120) for noise in (0, 0.002)),
    ],
)
@pytest.mark.parametrize("is_turned", [False, True])
@pytest.mark.slow
def test_the_screen_misses_no_matrix_of_low_rank(values, is_turned):
    weight, rank = with_singular_values(values, 1024), np.exp(entropy(values))
    run = tensorlib.open({"fc.weight": weight.T.copy() if is_turned else weight})
    assert screening.screen(run.tensor("fc.weight"), 0).least_rank < 1.2 * rank
    found = [finding.evidence["effective_rank"] for finding in tensorlib.check(run) if finding.rule == "low-rank"]
    assert found == ([pytest.approx(rank, rel=1e-3)] if rank < 128 else [])


@pytest.mark.parametrize("shared", [0, 1])
def test_the_screen_finds_near_copies_among_many_rows(shared):
    rng = np.random.default_rng(shared)
    weight = rng.standard_normal((30_000, 64), np.float32) + shared * rng.standard_normal(64, np.float32)
    copies, originals = rng.permutation(30_000)[:400].reshape(2, -1)
    weight[copies] = 3 * (weight[originals] + 0.025 * rng.standard_normal((200, 64), np.float32))
    (finding,) = (finding for finding in tensorlib.check({"fc.weight": weight}) if finding.rule == "duplicate-channels")
    assert finding.channels == sorted([*copies, *originals])


def test_the_screen_leaves_exact_statistics(tmp_path):
    weight = rng.normal(3, 1, (600, 500)).astype(ml_dtypes.bfloat16)
    weight[5, 5], weight[7] = np.nan, 0
    safetensors.numpy.save_file({"fc.weight": weight}, tmp_path / "a.safetensors")
    tensor, wide = tensorlib.open(tmp_path).tensor("fc.weight"), weight.astype("f8")
    tensor.files[0].durable = True
    screening.screen(tensor, 0)
    summary = reductions.statistics(tensor)
    assert (summary.nan, summary.zeros, summary.max) == (1, np.sum(wide == 0), np.nanmax(wide))
    assert (summary.mean, summary.std) == pytest.approx((np.nanmean(wide), np.nanstd(wide)), rel=1e-12)
    np.testing.assert_allclose(reductions.channels(tensor, 0).std, np.nanstd(wide, 1), rtol=1e-9)


@pytest.mark.parametrize("seed", range(12))
def test_one_count_gives_the_histogram_and_the_sketch(seed):
    generator = np.random.default_rng(seed)
    values = (generator.standard_normal(200_000) * 10.0 ** generator.integers(-30, 30)).astype("f4")
    values = [values, values.clip(0), -values.clip(0), np.rint(values * 4 / values.std()), values + 9 * values.std()][
        seed % 5
    ]
    values[:2] = {10: (1e-42, -0.0), 11: (np.nan, np.inf)}.get(
        seed, (values.max(), -values.max()) if seed > 6 else values[:2]
    )
    found, finite = summaries.of_data(InMemory(values), 256, sketch=True), values[np.isfinite(values)].astype("f8")
    keys, counts = np.unique(finite.view("u8") >> 48, return_counts=True)
    assert (found.sketch_keys.tolist(), found.sketch_counts.tolist()) == (keys.tolist(), counts.tolist())
    assert found.counts.tolist() == np.histogram(finite, found.edges)[0].tolist()


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_the_fused_comparison(dtype, tmp_path):
    a = rng.normal(size=(700, 1000))
    a, b = a.astype(dtype), (a + rng.normal(0, 0.1, a.shape)).astype(dtype)
    for name, values in ("a", a), ("b", b):
        safetensors.numpy.save_file({"w": values}, tmp_path / f"{name}.safetensors")
    (pair,) = tensorlib.compare(tmp_path / "a.safetensors", tmp_path / "b.safetensors").pairs
    a, b = a.astype("f8"), b.astype("f8")
    error, relative = np.abs(a - b), np.abs(a - b) / np.maximum(np.abs(a), np.abs(b))
    assert (pair.max_abs, pair.max_abs_at) == (error.max(), list(np.unravel_index(error.argmax(), a.shape)))
    assert (pair.max_rel, pair.max_rel_at) == (relative.max(), list(np.unravel_index(relative.argmax(), a.shape)))
    assert pair.error == pytest.approx(np.linalg.norm(a - b) / np.linalg.norm(a), rel=1e-12)


@pytest.mark.parametrize("new_style", [False, True])
@pytest.mark.slow
def test_every_point_of_a_long_log_can_be_had(new_style, cli, tmp_path):
    values = rng.uniform(1, 2, (5000, 2)).astype("f4")
    values[3333:, 1] = np.nan
    with SummaryWriter(tmp_path) as writer:
        for step, row in enumerate(values):
            for tag, value in zip(("accuracy", "loss"), row, strict=True):
                writer.add_scalar(tag, value, step, new_style=new_style)
    run = tensorlib.open(tmp_path)

    assert len(run.frames) < 2000
    assert run.steps() == run.steps("loss") == list(range(5000))
    np.testing.assert_array_equal(run.curve("loss")[1], values[:, 1])
    assert run.read("accuracy", 1235) == values[1235, 0]
    assert next((finding.rule, finding.step) for finding in tensorlib.check(run)) == ("non-finite", 3333)
    assert [row["mean"] for row in cli("stats", tmp_path, "--match", "acc", "--json").json["tensors"]] == values[
        :, 0
    ].tolist()
    assert len(cli("stats", tmp_path, "--step", 1235, "--json").json["tensors"]) == 2
    assert len(tensorlib.compare(run, run, steps=(1235, 1237)).pairs) == 2


@pytest.mark.slow
def test_a_growing_run_is_read_and_checked_for_its_new_saves(tmp_path, monkeypatch):
    def save(step, value=1.0):
        save_all(tmp_path, {f"step_{step}/fc.weight": value * rng.normal(size=(4, 4))})

    for step in range(60):
        save(step)
    follower, run = Rechecker(Thresholds(), ()), opening.open_location(str(tmp_path))
    assert follower.report(run).findings == []
    examined, examine = [], checking.examine
    monkeypatch.setattr(
        checking, "examine", lambda part, *rest: examined.append(len(part.listed_steps())) or examine(part, *rest)
    )

    save(60)
    later = opening.open_location(str(tmp_path), earlier=run)
    assert (follower.report(later).findings, examined, later.frames[:60] == run.frames) == ([], [7], True)

    for step, value in (61, np.nan), (62, 1), (3, np.nan):
        save(step, value)
        later = opening.open_location(str(tmp_path), earlier=later)
        assert follower.report(later).findings[0].step == (3 if step == 3 else 61)


@pytest.mark.parametrize("scale", [1e-41, 1e-20, 1, 1e3])
@pytest.mark.parametrize("bits", [np.uint16, np.uint32])
def test_the_blocks_that_the_comparison_skips_hold_no_maximum(bits, scale):
    """The errors creep up by single steps, so that a test with too little room would miss the last."""
    random, shift = np.random.default_rng(0), 32 - 8 * bits(0).itemsize
    a = ((random.uniform(1, 2, 2**15) * scale).astype("f4").view("u4") >> shift).astype(bits)
    b = a + (np.arange(len(a)) // 1500 + random.integers(2, size=len(a))).astype(bits)
    x, y = ((side.astype("u4") << shift).view("f4").astype(float) for side in (a, b))
    error, larger, largest, at = abs(x - y), np.maximum(x, y), np.zeros(4), np.zeros(2, np.int64)
    kernels.compiled(0).compare(read_only(a), read_only(b), 1e-7, np.zeros(5), largest, at)

    assert largest.tolist() == [
        error.max(),
        (error / larger.clip(1e-300)).max(),
        (error - 1e-7 * larger).max(),
        larger.max(),
    ]
    assert at.tolist() == [error.argmax(), (error / larger.clip(1e-300)).argmax()]
