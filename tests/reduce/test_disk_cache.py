import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import numpy as np
import pytest

import tensorlib
from tensorlib.analysis import indexing
from tensorlib.hosting import jobs
from tensorlib.reduce import disk_cache, engine, reductions, summaries
from tests.support.app import free_port, running, until
from tests.support.files import save_all


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORLOUPE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def computed(monkeypatch):
    calls, compute = [], summaries.of_data
    monkeypatch.setattr(summaries, "of_data", lambda *args, **how: calls.append(args) or compute(*args, **how))
    return calls


def mean_of(folder):
    return reductions.summary(tensorlib.open(folder).tensor("w")).mean


@pytest.mark.slow
def test_another_process_has_done_the_work(tmp_path, computed):
    folder = save_all(tmp_path / "run", {"w": [1.0, 3.0]})
    subprocess.run([sys.executable, "-m", "tensorlib.cli", "index", folder], check=True, capture_output=True)
    assert (mean_of(folder), computed) == (2, [])


def test_a_changed_file_or_algorithm_is_computed_again(tmp_path, computed, monkeypatch):
    assert [mean_of(save_all(tmp_path, {"w": [value]})) for value in (1.0, 2.0)] == [1, 2]
    assert (mean_of(tmp_path), len(computed)) == (2, 2)
    monkeypatch.setattr(disk_cache, "_algorithms", lambda: b"other code")
    assert (mean_of(tmp_path), len(computed)) == (2, 3)


def test_arrays_in_memory_are_never_stored():
    array = np.ones(3)
    run = tensorlib.open({"w": array})
    assert reductions.summary(run.tensor("w")).mean == 1
    array += 1
    assert reductions.summary(run.tensor("w")).mean == 2


@pytest.mark.parametrize("fault", ["garbage", "locked", "no folder", "changed value"])
def test_a_broken_store_costs_only_speed(fault, cache, tmp_path):
    folder = save_all(tmp_path / "run", {"w": [1.0, 3.0]})
    if fault == "no folder":
        cache.touch()
    elif fault == "garbage":
        cache.mkdir()
        (cache / "summaries.sqlite").write_bytes(b"garbage" * 999)
    else:
        mean_of(folder)
        disk_cache.current().flush()
        other = sqlite3.connect(cache / "summaries.sqlite", isolation_level=None)
        other.execute("UPDATE results SET value = CAST(replace(value, '\"mean\": 2', '\"mean\": 7') AS BLOB)")
        other.execute("BEGIN EXCLUSIVE" if fault == "locked" else "SELECT 1")
    for _ in range(2):
        assert mean_of(folder) == 2
        disk_cache.current().flush()


def test_the_store_is_bounded(cache):
    small = disk_cache.Store(cache, most_bytes=2**21)
    for key in range(1000):
        small.put(str(key).encode(), bytes(10_000))
    small.flush()
    assert sqlite3.connect(small.path).execute("PRAGMA page_count").fetchone()[0] * 16384 <= 2**21
    assert (small.get(b"0"), small.get(b"999")) == (None, bytes(10_000))


def test_visitors_share_one_computation():
    calls, release = [], threading.Event()
    waiting = set()

    def ask(visitor):
        return jobs.wait_for(
            "same", lambda _: calls.append(1) or release.wait(30), lambda _: waiting.add(visitor), 0.01
        )

    with ThreadPoolExecutor(2) as pool:
        answers = pool.map(ask, "ab")
        until(lambda: len(waiting) == 2)
        release.set()
    assert (list(answers), calls) == ([True, True], [1])


def test_work_that_nobody_waits_for_is_dropped(monkeypatch):
    monkeypatch.setattr(jobs, "PATIENCE_SECONDS", 0.3)
    done = []

    def leave(share):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        jobs.wait_for(
            "long", lambda _: engine.parallel(lambda i: done.append(time.sleep(0.01)), range(9999)), leave, 0.01
        )
    until(lambda: "long" not in jobs._running)
    assert 0 < len(done) < 9999


@pytest.fixture
def long_run(tmp_path):
    rng = np.random.default_rng(0)
    return save_all(tmp_path / "run", {f"step_{at}/fc.weight": rng.normal(size=(64, 999)) for at in range(64)})


def test_indexing_resumes(long_run, cli):
    def interrupt(done, total):
        if done == 20:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        indexing.index(tensorlib.open(long_run), progress=interrupt)
    assert cli("index", long_run, "--json").json == {"computed": 44, "already_stored": 20, "skipped": []}


@pytest.mark.slow
def test_a_cluster_gives_the_local_results_though_a_worker_dies(long_run, computed):
    from distributed import Client

    address = f"tcp://127.0.0.1:{free_port()}"
    quiet = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    dask = [sys.executable, "-m", "dask"]
    worker = [*dask, "worker", address, *quiet, "--nthreads", "1", "--no-nanny"]
    run = tensorlib.open(long_run)
    with (
        running([*dask, "scheduler", "--port", address.rpartition(":")[2], *quiet]),
        running(worker) as doomed,
        running(worker),
    ):
        with Client(address, timeout=60) as client:
            client.wait_for_workers(2, 60)
        result = indexing.index(run, address, lambda done, total: doomed.kill() if done >= 8 else None)
        assert doomed.wait(10) != 0

    assert (result.computed, result.skipped) == (64, [])
    from_cluster = [asdict(reductions.summary(tensor)) for tensor in run.tensors()]
    assert computed == []
    for theirs, tensor in zip(from_cluster, run.tensors(), strict=True):
        ours = asdict(reductions.summary.__wrapped__(tensor))
        for moment in "mean", "std", "mean_abs", "norm":  # Each build of the kernels adds in its own order.
            assert theirs.pop(moment) == pytest.approx(ours.pop(moment), rel=1e-14, abs=1e-15)
        np.testing.assert_equal(theirs, ours)


def test_functions_of_one_name_in_two_modules_have_keys_of_their_own():
    def summary(tensor):
        pass

    summary.__qualname__ = "summary"
    assert reductions.key_for(summary, 1) != reductions.key_for(reductions.summary, 1)
