"""Other systems, full disks and too little memory, by simulation."""

import errno
import os
import sqlite3
import subprocess
import sys
import tracemalloc
import types

import numpy as np
import pytest

import tensorlib
from tensorlib import TensorlibError
from tensorlib.reduce import disk_cache
from tests.support.files import ARRAYS, WRITERS, save_all


@pytest.fixture
def like_windows(monkeypatch):
    """Its stat gives the time of creation as ctime where fstat gives that of the last change, and it has no preadv."""
    real = os.stat

    def stat(*args, **kwargs):
        status = real(*args, **kwargs)
        fields = {name: getattr(status, name) for name in dir(status) if name.startswith("st_")}
        return types.SimpleNamespace(**fields | {"st_ctime_ns": 10**18 + 1, "st_ctime": 1e9})

    monkeypatch.setattr(os, "stat", stat)
    monkeypatch.delattr(os, "preadv")


@pytest.mark.parametrize("kind", ["npy_folder", "pytorch", "hdf5", "sharded_safetensors"])
def test_windows_reads_files_and_notices_changes(kind, tmp_path, request):
    path = WRITERS[kind](tmp_path)
    request.getfixturevalue("like_windows")
    run = tensorlib.open(path)

    np.testing.assert_array_equal(run.read("weight"), ARRAYS["weight"])
    assert not run.files.changed()
    for file in tmp_path.rglob("*"):
        os.utime(file, (5, 5))
    with pytest.raises(TensorlibError, match="changed"):
        run.read("weight")


def test_a_name_that_isnt_utf8(cli, tmp_path):
    folder = tmp_path / os.fsdecode(b"r\xe9sultats")
    save_all(folder, {os.fsdecode(b"caf\xe9"): np.ones(2), "50%E9": np.zeros(2)})
    run = tensorlib.open(folder)

    assert {name: run.read(name).sum() for name in run.names()} == {"caf%E9": 2, "50%E9": 0}
    assert tensorlib.open(run.location).names() == run.names()
    assert cli("export", folder, "--format", "html", "--out", tmp_path / "out").status == 0


@pytest.mark.slow
def test_a_pickle_past_its_limit_is_refused_before_it_is_built(tmp_path):
    (tmp_path / "lists.pkl").write_bytes(b"\x80\x02(" + b"]" * 20_500_000 + b"l.")
    tracemalloc.start()
    try:
        with pytest.raises(TensorlibError, match="pickle operations"):
            tensorlib.open(tmp_path / "lists.pkl")
        assert tracemalloc.get_traced_memory()[1] < 40e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("error", "words"),
    [(MemoryError(), "too little memory"), (OSError(errno.ENOSPC, "No space left"), "Free some space")],
)
def test_a_shortage_is_status_2(error, words, cli, tmp_path, monkeypatch):
    def fail(*args, **kwargs):
        raise error

    monkeypatch.setattr("tensorlib.reduce.summaries.of_data", fail)
    result = cli("check", save_all(tmp_path, {"w": np.ones(3)}))
    assert (result.status, words in result.err) == (2, True)


@pytest.mark.slow
def test_output_to_a_full_disk(tmp_path):
    with open("/dev/full", "w") as full:  # noqa: PTH123
        command = [sys.executable, "-m", "tensorlib.cli", "stats", save_all(tmp_path, {"w": np.ones(3)})]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr.count("\n"), "No space left" in done.stderr) == (2, 1, True)


def test_the_disk_cache_needs_no_shared_memory(tmp_path):
    """NFS has none. A store that has a write-ahead log is converted."""
    old = sqlite3.connect(tmp_path / "summaries.sqlite")
    old.executescript("PRAGMA journal_mode = WAL; CREATE TABLE other (a)")
    old.close()
    store = disk_cache.Store(tmp_path)
    store.put(b"key", b"value")
    store.flush()

    assert disk_cache.Store(tmp_path).get(b"key") == b"value"
    assert not [*tmp_path.glob("*-wal"), *tmp_path.glob("*-shm")]
