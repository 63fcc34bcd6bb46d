"""s3:// and sftp:// against real servers on loopback."""

import io
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import boto3
import numpy as np
import pytest
import s3fs
import torch
from numpy.testing import assert_array_equal

import tensorlib
from tensorlib import TensorlibError
from tests.support.app import free_port, running
from tests.support.files import ARRAYS, WRITERS, save_all
from tests.support.sftp import sftp_server


@contextmanager
def moto(**env):
    url = f"http://127.0.0.1:{free_port()}"
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", url.rpartition(":")[2]]
    with running(command, f"{url}/moto-api/", env):
        yield url


pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def endpoint():
    with moto() as url:
        boto3.client("s3", endpoint_url=url).create_bucket(Bucket="runs")
        yield url


@pytest.fixture
def put(endpoint, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    client = boto3.client("s3", endpoint_url=endpoint)
    return lambda key, content: client.put_object(Bucket="runs", Key=key, Body=content)


def npy(array):
    content = io.BytesIO()
    np.save(content, array)
    return content.getvalue()


@pytest.mark.parametrize("kind", ["pytorch", "hdf5", "compressed_npz", "sharded_safetensors", "recording"])
def test_formats_read_from_s3(kind, put, tmp_path):
    path = WRITERS[kind](tmp_path)
    for file in filter(lambda file: file.is_file(), tmp_path.rglob("*")):
        put(f"{kind}/{file.relative_to(tmp_path)}", file.read_bytes())
    np.testing.assert_array_equal(tensorlib.open(f"s3://runs/{kind}/{path.name}").read("weight"), ARRAYS["weight"])


def test_a_listing_of_over_a_thousand_keys(put):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda step: put(f"long/step_{step}/w.npy", npy([step])), range(1050)))
    run = tensorlib.open("s3://runs/long/")
    assert run.listed_steps() == list(range(1050))
    assert run.read("w", 1049) == 1049
    assert not run.files.changed()
    put("long/step_1050/w.npy", npy([0]))
    assert run.files.changed()


def test_opening_fetches_only_the_header(put, monkeypatch):
    put("big.npy", npy(np.zeros(2_000_000)))
    fetched, fetch = [], s3fs.S3FileSystem._cat_file

    async def counting(*args, **kwargs):
        fetched.append(await fetch(*args, **kwargs))
        return fetched[-1]

    monkeypatch.setattr(s3fs.S3FileSystem, "_cat_file", counting)
    run = tensorlib.open("s3://runs/big.npy")
    assert run.info("big").shape == (2_000_000,)
    assert 0 < sum(map(len, fetched)) < 300_000

    put("big.npy", npy(np.ones(2_000_000)))
    with pytest.raises(TensorlibError, match="changed"):
        run.read("big")


def test_a_checkpoint_opens_in_few_requests(put, monkeypatch):
    content = io.BytesIO()
    torch.save({f"w{at}": torch.full((100, 100), at) for at in range(200)}, content)
    put("many.pt", content.getvalue())
    calls, call = [], s3fs.S3FileSystem._call_s3

    async def counting(self, method, *args, **kwargs):
        calls.append(method)
        return await call(self, method, *args, **kwargs)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", counting)
    run = tensorlib.open("s3://runs/many.pt")
    assert len(run.names()) == 200
    assert 0 < len(calls) < 20
    assert run.read("w150").min() == 150


def test_folder_markers_are_no_files(put):
    for marker in "marked/", "marked/step_1/", "marked/empty/", "marked/step_1_$folder$":
        put(marker, b"")
    put("marked/step_1/w.npy", npy([1]))
    run = tensorlib.open("s3://runs/marked")
    assert (run.names(), run.skipped, run.files.changed()) == (["w"], [], False)


def test_a_signature_is_in_no_name_and_no_message(put, endpoint):
    put("signed/w.npy", npy([7]))
    client = boto3.client("s3", endpoint_url=endpoint)
    there, gone = (
        client.generate_presigned_url("get_object", {"Bucket": "runs", "Key": f"signed/{name}.npy"}) for name in "wx"
    )
    run = tensorlib.open(there)

    assert (run.names(), run.read("w"), run.location) == (["w"], 7, f"{endpoint}/runs/signed/w.npy")
    with pytest.raises(TensorlibError, match="was not found") as refusal:
        tensorlib.open(gone)
    assert "Signature" not in str(refusal.value)


def test_sftp(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    save_all(tmp_path / "run", {f"step_{step}/w": [step] for step in range(30)})
    with sftp_server("secret") as port:
        run = tensorlib.open(f"sftp://user:secret@127.0.0.1:{port}{tmp_path}/run")
        assert_array_equal(run.curve("w")[1], range(30))
        assert ("secret" in run.location, run.files.changed()) == (False, False)
        with pytest.raises(TensorlibError, match="was refused"):
            tensorlib.open(f"sftp://user:wrong@127.0.0.1:{port}{tmp_path}/run")


def test_a_missing_bucket(put):
    with pytest.raises(TensorlibError, match=r"s3://absent/run was not found.*bucket"):
        tensorlib.open("s3://absent/run")


def test_refused_credentials(monkeypatch):
    with moto(INITIAL_NO_AUTH_ACTION_COUNT="0") as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        with pytest.raises(TensorlibError, match=r"s3://runs/a was refused.*credentials"):
            tensorlib.open("s3://runs/a")


def test_a_dropped_connection(put, endpoint, monkeypatch):
    put("dropped.npy", npy(np.zeros(1_000_000)))
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)

    def relay(listener):
        """Passes on one request for each connection, and at most half a megabyte of the answer."""
        for _ in range(50):
            try:
                client, _ = listener.accept()
            except OSError:
                return
            with client, socket.create_connection(("127.0.0.1", int(endpoint.rpartition(":")[2]))) as server:
                server.sendall(client.recv(65536))
                client.sendall(server.makefile("rb").read(500_000))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, args=[listener], daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{listener.getsockname()[1]}")
        run = tensorlib.open("s3://runs/dropped.npy")
        with pytest.raises(TensorlibError, match=r"dropped\.npy could not be fetched.*connection"):
            run.read("dropped")
