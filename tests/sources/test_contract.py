"""What every source promises. A format joins by adding its writer to tests/support/files.py."""

import contextlib
import shutil
import subprocess
import sys

import numpy as np
import pytest

import tensorlib
from tensorlib import TensorlibError
from tensorlib.reduce import reductions
from tensorlib.sources import opening
from tests.support.files import ARRAYS, FIXTURES, WRITERS


@pytest.fixture(params=WRITERS)
def path(request, tmp_path):
    return WRITERS[request.param](tmp_path)


def files_of(path):
    return [path] if path.is_file() else sorted(file for file in path.rglob("*") if file.is_file())


def named(run, name):
    (found,) = run.names(rf"(^|/){name}(/|$)")
    return found


def read_everything(path):
    with contextlib.suppress(TensorlibError):
        run = tensorlib.open(path)
        for tensor in run.tensors():
            with contextlib.suppress(TensorlibError):
                if tensor.has_values and tensor.data.size < 10**6:
                    assert tensor.data.read().shape == tensor.shape
                    reductions.summary(tensor)
        return run


def test_values_shapes_and_types_survive(path):
    run = tensorlib.open(path)

    assert len(run.names()) == len(ARRAYS)
    assert run.skipped == []
    for name, array in ARRAYS.items():
        info = run.info(named(run, name))
        assert (info.shape, info.dtype) == (array.shape, array.dtype)
        np.testing.assert_array_equal(run.read(named(run, name)), array, strict=True)


def test_any_stretch_can_be_read(path):
    run = tensorlib.open(path)
    with run.tensor(named(run, "weight")).data.open() as values:
        for start, stop in (5, 19), (0, 1), (23, 24), (7, 7):
            np.testing.assert_array_equal(values(start, stop), ARRAYS["weight"].ravel()[start:stop])


def test_dropped_files_read_the_same(path):
    dropped = {file.relative_to(path if path.is_dir() else path.parent).as_posix(): file for file in files_of(path)}
    run = opening.open_uploads("dropped", {name: (name, file.read_bytes()) for name, file in dropped.items()})

    assert run.names() == tensorlib.open(path).names()
    np.testing.assert_array_equal(run.read(named(run, "weight")), ARRAYS["weight"])


def test_a_rewritten_file_is_noticed(path):
    run = tensorlib.open(path)
    name = named(run, "weight")
    for file in files_of(path):
        file.write_bytes(file.read_bytes()[:-1])

    assert run.files.changed()
    with pytest.raises(TensorlibError, match="changed"):
        run.read(name)


def test_nothing_is_written_beside_the_data(path):
    before = files_of(path.parent)
    tensorlib.check(tensorlib.open(path))
    assert files_of(path.parent) == before


def test_a_cut_file_gives_right_values_or_an_error(path):
    for file in files_of(path):
        whole = file.read_bytes()
        for length in range(0, len(whole), len(whole) // 12 + 1):
            file.write_bytes(whole[:length])
            with contextlib.suppress(TensorlibError):
                run = tensorlib.open(path)
                assert run.skipped or len(run.names()) == len(ARRAYS)
                for name, array in ARRAYS.items():
                    for found in run.names(rf"(^|/){name}(/|$)"):
                        np.testing.assert_array_equal(run.read(found), array)
        file.write_bytes(whole)


def damage(path, rounds):
    """Gives how many of the damaged copies still opened."""
    rng = np.random.default_rng(0)
    files, opened = [file for file in files_of(path) if file.stat().st_size], 0
    for _ in range(rounds):
        file = files[rng.integers(len(files))]
        whole = file.read_bytes()
        spoilt = bytearray(whole)
        for at in rng.integers(len(whole), size=rng.integers(1, 4)):
            spoilt[at] = rng.choice([0, 0x7F, 0x80, 0xFF, rng.integers(256)])
        file.write_bytes(spoilt)
        opened += read_everything(path) is not None
        file.write_bytes(whole)
    return opened


@pytest.mark.parametrize("kind", sorted(WRITERS.keys() - {"hdf5"}))  # That parser is not ours.
@pytest.mark.slow
def test_damaged_bytes_give_values_or_our_error(kind, tmp_path):
    assert damage(WRITERS[kind](tmp_path), 150) > 0


@pytest.mark.parametrize("fixture", ["logs", "sliced", "trained"])
def test_damaged_tensorflow_files_give_values_or_our_error(fixture, tmp_path):
    assert damage(shutil.copytree(FIXTURES / "tensorflow" / fixture, tmp_path / "copy"), 100) > 0


@pytest.mark.slow
def test_viewing_imports_no_framework(tmp_path):
    script = (
        "import sys, tensorlib; tensorlib.check(tensorlib.open(sys.argv[1]));"
        "assert not {'torch', 'tensorflow', 'streamlit'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, WRITERS["pytorch"](tmp_path)], check=True)
