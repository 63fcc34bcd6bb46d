"""A label lands on its own row, however the file was saved."""

import json

import numpy as np
import pandas as pd
import pytest

from tensorlib.sources import labels

NAMES = ["pear", "apple", "word", "stone", "cloud"]
BY_NAME = sorted(enumerate(NAMES), key=lambda pair: pair[1])
RECORDS = [{"id": at, "name": name} for at, name in BY_NAME]


def lines(pattern, header="", start=0):
    return header + "".join(pattern.format(at + start, name) + "\n" for at, name in BY_NAME)


FILES = {
    "ids.csv": lines("{},{}", "id,label\n"),
    "ids_last.tsv": lines("{1}\t7\t{0}", "token\tcount\ttoken_id\n"),
    "from_one.csv": lines("{};{}", "ID;Name\n", 1),
    "other_words.csv": lines("{},{}", "index,species\n"),
    "label_is_the_id.csv": lines("{},{}", "label,name\n"),
    "pandas.csv": pd.DataFrame({"word": NAMES}).sort_values("word").to_csv(),
    "spaced.csv": lines('{}, "{}"', "id, label\n"),
    "titled.csv": lines("{},{}", "Our classes,\n,\nid,label\n"),
    "excel.csv": lines("{}|{}", "sep=|\nid|label\n"),
    "id_first.txt": lines("{}\t{}"),
    "id_first_spaced.txt": lines("{} {}"),
    "id_second.txt": lines("{1} {0}"),
    "database.csv": "id,label\n" + "".join(f"{90_000 - at},{name}\n" for at, name in enumerate(NAMES)),
    "one_column.txt": "\n".join(["label", *NAMES]),
    "one_column.csv": "\n".join(["Exported today", "Name", *NAMES]),
    "records.json": json.dumps(RECORDS),
    "records.jsonl": "\n".join(map(json.dumps, RECORDS)),
    "coco.json": json.dumps({"info": {}, "categories": RECORDS}),
    "in_order.json": json.dumps([{"label": name, "colour": "red"} for name in NAMES]),
}


@pytest.mark.parametrize("name", FILES)
def test_each_label_has_its_row(name):
    assert labels.parse(name, FILES[name].encode(), len(NAMES)).names == NAMES


def test_other_columns_move_with_their_labels():
    assert labels.parse("a.csv", b"id,label,kind\n1,b,y\n0,a,x\n").columns["kind"] == ["x", "y"]


def test_ids_from_one_leave_a_row_for_padding_where_there_is_one():
    assert labels.parse("a.txt", b"2\tb\n1\ta\n", 3).names == ["<unnamed 0>", "a", "b"]


def test_a_first_token_is_no_header_while_it_has_a_row():
    assert (
        labels.parse("vocab.txt", b"word\nthe\n", 2).names
        == labels.parse("vocab.txt", b"word\nthe\n").names
        == ["word", "the"]
    )


@pytest.mark.parametrize("header", [["species"], ["id", "label"]])
def test_the_projectors_labels_go_by_line(header, cli, tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as writer:
        rows = [[4 - at, name][-len(header) :] for at, name in enumerate(NAMES)]
        writer.add_embedding(np.eye(5)[[0, 1, 2, 1, 4]], rows, metadata_header=header)
    (nearest,) = cli("neighbours", tmp_path, "--of", "apple", "-k", 1, "--json").json["neighbours"]
    assert (nearest["label"], nearest["index"]) == ("stone", 3)


@pytest.mark.slow
def test_a_tokenizers_added_tokens(tmp_path):
    from transformers import BertTokenizer

    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *NAMES]
    tokenizer = BertTokenizer({token: at for at, token in enumerate(vocabulary)})
    tokenizer.add_tokens(["<new>", "<newer>"])
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "vocab.txt").write_text("\n".join(vocabulary))
    for file in "vocab.txt", "tokenizer.json":
        assert labels.of_path(str(tmp_path / file), 12).names == tokenizer.convert_ids_to_tokens(range(12))
