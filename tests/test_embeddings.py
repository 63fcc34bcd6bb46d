import json
import sys
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors

import tensorlib
from tensorlib import TensorlibError
from tensorlib.analysis.embeddings import maps, matrices, vocabulary
from tensorlib.sources import labels
from tests.support.app import free_port, running, until
from tests.support.files import save_all

TOKENS = ["the", " ", '"', "NA", "null", "a\u2028b", "\x0c", "1", "größe"]
MATRIX = np.random.default_rng(0).normal(size=(11, 6)).astype("f4")
SPELLINGS = {
    "vocab.txt": "\n".join(TOKENS),
    "counted.txt": "".join(f"{token} {9 - at}\n" for at, token in enumerate(TOKENS)),
    "counted.tsv": "".join(f"{token}\t{9 - at}\n" for at, token in enumerate(TOKENS)),
    "metadata.tsv": "kind\tword\n" + "".join(f"noun\t{token}\n" for token in TOKENS) + "\n",
    "vocab.json": json.dumps({token: at for at, token in reversed(list(enumerate(TOKENS)))}),
    "tokenizer.json": json.dumps({"model": {"vocab": [[token, -1.5] for token in TOKENS]}}),
    "config.json": json.dumps({"id2label": dict(enumerate(TOKENS))}),
}


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_labels_are_kept_as_written(name, encoding, newline):
    assert labels.parse(name, SPELLINGS[name].replace("\n", newline).encode(encoding), 11).names == TOKENS


@pytest.mark.parametrize(
    "text", ['word,n\n"a,b",1\nc,2', "word;n\na,b;1\nc;2", '"word"\t"n"\n"a,b"\t"1"\n\t\n"c"\t"2"', "a,b \nc \n"]
)
def test_labels_as_spreadsheets_save_them(text):
    assert labels.parse("labels.txt", text.encode()).names == ["a,b", "c"]


@pytest.mark.parametrize("stray", ["# Exported today", "Title\t"])
def test_a_stray_line_is_refused_rather_than_shift_the_labels(stray):
    with pytest.raises(TensorlibError, match="Line 3 of"):
        labels.parse("metadata.tsv", f"word\tkind\na\tx\n{stray}\nb\ty".encode())


def test_names_that_end_in_numbers_are_not_counts():
    assert labels.parse("classes.txt", b"class 0\nclass 1\nclass 2\n").names == ["class 0", "class 1", "class 2"]


@pytest.mark.parametrize(
    ("name", "content"), [("a.txt", b"caf\xe9"), ("a.txt", b""), ("a.json", b'{"a": 999999999999}')]
)
def test_bad_label_files_are_named(name, content):
    with pytest.raises(TensorlibError, match=name):
        labels.parse(name, content)


@pytest.fixture
def folder(tmp_path):
    (save_all(tmp_path / "run", {"embedding": MATRIX}) / "vocab.txt").write_text(SPELLINGS["vocab.txt"], "utf-8")
    return tmp_path / "run"


@pytest.mark.parametrize(("flag", "metric"), [("cosine", "cosine"), ("distance", "euclidean")])
def test_neighbours_agree_with_scikit_learn(flag, metric, folder, cli):
    found = cli("neighbours", folder, "--tensor", "embedding", "--of", "NA", "--metric", flag, "--json").json[
        "neighbours"
    ]
    distances, rows = NearestNeighbors(metric=metric).fit(MATRIX.astype("f8")).kneighbors(n_neighbors=10)

    names = [*TOKENS, "<oov bucket 0>", "<oov bucket 1>"]
    assert [(neighbour["index"], neighbour["label"]) for neighbour in found] == [(row, names[row]) for row in rows[3]]
    assert [
        1 - neighbour["cosine"] if flag == "cosine" else neighbour["distance"] for neighbour in found
    ] == pytest.approx(distances[3])


def test_too_many_labels_give_both_counts(folder, cli):
    (folder / "long.txt").write_text("\n".join("abcdefghijkl"))
    result = cli("neighbours", folder, "--of", "a", "--vocab", folder / "long.txt")
    assert result.status == 2
    assert "12 labels, but embedding has only 11 rows" in result.err


@pytest.mark.parametrize("matrix", [MATRIX, MATRIX.T])
def test_the_map_is_pca_and_holds_still(matrix):
    run = tensorlib.open({"now": matrix, "before": matrix * 1.01})
    axes, expected = maps.principal_axes(run.tensor("now")), PCA(2).fit(matrix.astype("f8"))
    points = maps.pca(run.tensor("now"), [run.tensor("now")]).points

    np.testing.assert_allclose(points, expected.transform(matrix.astype("f8")), atol=1e-6)
    assert axes.explained == pytest.approx(expected.explained_variance_ratio_.sum())
    np.testing.assert_allclose(maps.pca(run.tensor("before"), [run.tensor("now")]).points, points, atol=0.1)


def test_tsne_keeps_clusters_apart():
    clusters = np.random.default_rng(0).normal(size=(40, 5)) + 50 * (np.arange(40) >= 20)[:, None]
    points = maps.tsne(tensorlib.open({"e": clusters}).tensor("e")).points
    nearest = NearestNeighbors().fit(points).kneighbors(n_neighbors=1)[1][:, 0]
    assert np.array_equal(nearest >= 20, np.arange(40) >= 20)


def test_odd_rows_are_pointed_out(tmp_path):
    later = MATRIX + 1
    later[1], later[4], later[7] = 0, later[2], MATRIX[7]
    run = tensorlib.open(save_all(tmp_path, {"step_0/e": MATRIX, "step_1/e": later}))
    assert matrices.odd_rows(run.tensor("e"), run.tensor("e", 0)) == {
        "zero": [1],
        "duplicated": [4],
        "never updated": [7],
    }


@pytest.mark.slow
def test_the_real_tensorboard_loads_the_projector_export(folder, cli, tmp_path):
    assert cli("export", folder, "--format", "projector", "--out", tmp_path / "out").status == 0
    port = free_port()
    command = [Path(sys.executable).with_name("tensorboard"), "--logdir", tmp_path / "out", "--host", "127.0.0.1"]

    def fetch(route):
        return urllib.request.urlopen(f"http://127.0.0.1:{port}/data/plugin/projector/{route}", timeout=30).read()

    with running([*command, "--port", port, "--load_fast=false"], f"http://127.0.0.1:{port}/"):
        until(lambda: json.loads(fetch("runs")))
        assert fetch("tensor?run=.&name=embedding") == MATRIX.tobytes()
        lines = fetch("metadata?run=.&name=embedding").decode().split("\n")[:-1]
    assert (len(lines), lines[3], all(line.strip() for line in lines)) == (11, "NA", True)
    np.testing.assert_array_equal(tensorlib.open(tmp_path / "out").read("embedding"), MATRIX)


@pytest.mark.parametrize("space", ["Ġ", "▁"])
def test_words_are_found_as_people_type_them(space):
    names = labels.Labels("", [f"{space}making", f"{space}King", f"{space}king", "king", f"{space}queen"])
    assert vocabulary.search(" king", names) == [2, 3, 1, 0]
    assert vocabulary.search("king", names) == [3, 2, 1, 0]
    assert [vocabulary.row_of(text, names) for text in (" king", "queen", f"{space}king")] == [2, 4, 2]


def test_bytes_are_decoded():
    assert vocabulary.as_text(["ĠcafÃ©", "Ċ", "Ã"]) == [" café", "\n", "<0xC3>"]
