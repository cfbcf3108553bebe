import csv
import json
import pickle

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from planc.base.errors import InputError
from planc.base.notes import gathering
from planc.data.dataset import open_dataset
from planc.formats.data import DataSpec
from planc.graph.load import load
from planc.runtime.session import InputSpec
from tests.texts import encoder, write_tokenizer

TEXT_INPUTS = [
    InputSpec(name, np.dtype(np.int64), ("batch", "tokens"))
    for name in ("input_ids", "attention_mask", "token_type_ids")
]
FEATURE_INPUTS = [InputSpec("x", np.dtype(np.float32), ("batch", 2))]
COLUMNS = {"text": ["query", "passage"], "group": "topic", "label": "grade"}
ROWS = [
    {"query": "w4", "passage": "w5 w6", "topic": "b", "grade": 3},
    {"query": "w4", "passage": "w7", "topic": "b", "grade": 0},
    {"query": "w8", "passage": 'w9 , "w9" ;\nw10', "topic": "a", "grade": 1},
]
CSV_TEXT = 'query,passage,topic,grade\nw4,w5 w6,b,3\nw4,w7,b,0\nw8,"w9 , ""w9"" ;\nw10",a,1\n'


def write_table(path, rows=ROWS, delimiter=","):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    else:
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]), delimiter="\t" if path.suffix == ".tsv" else delimiter)
            writer.writeheader()
            writer.writerows(rows)
    return path


def write_file(path, content):
    path.write_text(content, encoding="utf-8")
    return path


def open_texts(path, columns=COLUMNS, **fields):
    tokenizer = write_tokenizer(path.parent / "tokenizer.json")
    spec = DataSpec.model_validate({"tokenizer": str(tokenizer), "columns": columns, **fields})
    return open_dataset(spec, TEXT_INPUTS, path)


def assert_expected_pairs(dataset):
    feeds = dataset.batch([0, 1])
    assert feeds["input_ids"].tolist() == [[2, 4, 3, 5, 6, 3], [2, 4, 3, 7, 3, 0]]
    assert feeds["token_type_ids"].tolist() == [[0, 0, 0, 1, 1, 1], [0, 0, 0, 1, 1, 0]]
    assert dataset.batch([2])["input_ids"].tolist() == [[2, 8, 3, 9, 1, 1, 1, 10, 3]]
    assert dataset.labels.tolist() == dataset.relevance.tolist() == [3, 0, 1]
    assert dataset.query_ids[0] == dataset.query_ids[1] != dataset.query_ids[2]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl", "a.parquet"])
def test_every_format_gives_the_same_pairs(tmp_path, name):
    dataset = open_texts(write_table(tmp_path / name))
    assert_expected_pairs(dataset)
    assert_expected_pairs(pickle.loads(pickle.dumps(dataset)))
    assert dataset.fingerprint() == open_texts(write_file(tmp_path / "plain.csv", CSV_TEXT)).fingerprint()


@pytest.mark.parametrize(
    "content",
    [
        f"\ufeff{CSV_TEXT}",
        f"Relevance judgements,,,\n\n{CSV_TEXT}",
        CSV_TEXT.replace("b,0\n", "b,0\n,,,\n\n"),
        CSV_TEXT.replace(",3", ",3E+00"),
        CSV_TEXT.replace("query,passage", "Query,PASSAGE").replace("b,0", "ｂ,０"),
        CSV_TEXT.replace("b,0\n", "b,0\nquery,passage,topic,grade\n"),
        'query;passage;topic;grade\nw4;w5 w6;b;3,0\nw4;w7;b;0\nw8;"w9 , ""w9"" ;\nw10";a;1',
        'query\tpassage\ttopic\tgrade\nw4\tw5 w6\tb\t3\nw4\tw7\tb\t0\nw8\tw9 , "w9" ; w10\ta\t1',
    ],
)
def test_the_way_of_saving_changes_nothing(tmp_path, content):
    assert_expected_pairs(open_texts(write_file(tmp_path / "a.csv", content)))


def test_a_tsv_file_may_lack_a_header_and_escaping(tmp_path):
    dataset = open_texts(write_file(tmp_path / "a.tsv", 'w4\t"w5 w6\nw7\t"w8" w9\n'), {"text": ["2"]})
    assert dataset.batch([0, 1])["input_ids"].tolist() == [[2, 1, 6, 3], [2, 1, 9, 3]]


def test_unambiguous_columns_and_the_tokenizer_beside_the_model_are_found_and_noted(tmp_path):
    onnx.save(encoder(), tmp_path / "model.onnx")
    write_tokenizer(tmp_path / "tokenizer.json")
    (tmp_path / "data").mkdir()
    write_file(tmp_path / "data" / "a.csv", "id,sentence,label\nx1,w4,good\nx2,,bad\nx3,w5,bad\n")
    with gathering() as notes:
        dataset = open_dataset(None, load(tmp_path / "model.onnx").graph, tmp_path / "data")
    assert (dataset.rows.tolist(), dataset.labels.tolist(), dataset.class_names) == ([0, 2], [1, 0], ("bad", "good"))
    assert dataset.name(1).endswith("a.csv:4")
    assert all(part in " ".join(notes) for part in ("text 'sentence'; label 'label'", "tokenizer.json", "empty text"))


def test_pairs_with_one_first_text_are_related_without_a_group_column(tmp_path):
    dataset = open_texts(write_table(tmp_path / "a.jsonl"), {"text": ["query", "passage"]})
    assert (dataset.query_ids, dataset.labels, dataset.group_count) == (None, None, 2)


def test_fractional_grades_are_relevance_but_not_classes(tmp_path):
    dataset = open_texts(write_file(tmp_path / "a.csv", CSV_TEXT.replace(",3", ",2.5")))
    assert dataset.relevance.tolist() == [2.5, 0, 1]
    with pytest.raises(InputError, match=r"a\.csv:2: the label '2\.5' is not a class index"):
        dataset.require_labels()


@pytest.mark.parametrize(
    ("name", "content", "columns", "message"),
    [
        ("a.csv", CSV_TEXT, None, "ambiguous .* columns are 'query', 'passage', 'topic', 'grade'"),
        ("a.csv", CSV_TEXT, {"text": ["question"]}, "has no column 'question'. Its columns are 'query'"),
        ("a.csv", CSV_TEXT[:-10], COLUMNS, r"a\.csv:4: is not valid CSV"),
        ("a.csv", CSV_TEXT[:-3], COLUMNS, r"a\.csv:4: has 3 cell"),
        ("a.csv", CSV_TEXT.replace("b,0", ",0"), COLUMNS, r"a\.csv:3: has no value in the group column"),
        ("a.csv", "query,passage\n", None, "holds no rows"),
        ("a.jsonl", '{"text": "w4"}\n{"text": "w', None, r"a\.jsonl:2: is not a line of JSON Lines"),
        ("a.jsonl", "[" * 100_000, None, r"a\.jsonl:1: is not a line of JSON Lines"),
        ("a.parquet", "PAR1 truncated", None, r"a\.parquet: is not a readable Parquet file"),
    ],
    ids=range(9),
)
def test_unusable_tables_are_named_with_the_cause(tmp_path, name, content, columns, message):
    with pytest.raises(InputError, match=message):
        open_texts(write_file(tmp_path / name, content), columns)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "width,height,note,label\n1.5,2,x,0\n-3,4E+00,y,1\n"),
        ("a.csv", ",width,height\n0,1.5,2\n1,-3,4\n"),
        ("a.csv", "Sizes\nwidth;height\n1,5;2\n-3;4\n"),
        ("a.csv", "1.5,2\n-3,4\n"),
        ("a.csv", "size,size,truth\nwidth,height,label\n1.5,2,0\n-3,4,1\n"),
        ("a.jsonl", '{"x": [1.5, 2]}\n{"x": [-3, 4]}\n'),
        ("a.jsonl", '{"width": 1.5, "height": 2}\n{"height": 4, "width": -3}\n'),
    ],
)
def test_numeric_columns_feed_a_tabular_model(tmp_path, name, content):
    dataset = open_dataset(None, FEATURE_INPUTS, write_file(tmp_path / name, content))
    assert dataset.batch([1, 0])["x"].tolist() == [[-3, 4], [1.5, 2]]


def test_several_inputs_take_the_columns_of_their_names(tmp_path):
    inputs = [InputSpec("age", np.dtype(np.int64), ("batch",)), InputSpec("mass", np.dtype(np.float32), ("batch", 1))]
    feeds = open_dataset(None, inputs, write_file(tmp_path / "a.csv", "mass,age\n1.5,2\n")).batch([0])
    assert (feeds["age"].tolist(), feeds["mass"].tolist()) == ([2], [[1.5]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b,c\n1,2,3\n", r"has 3 numeric value\(s\) in a row, from 'a', 'b', 'c', but 'x' takes \[batch, 2\]"),
        ("a,b\n1,2\n3,4\n5,N/A\n", r"a\.csv:4: 'N/A' in the column 'b' is not a number"),
        ("a;b\n1,5;2\n1.234;4\n", r"a\.csv:3: '1\.234' in the column 'a' is ambiguous"),
        ("a,b\n1,1e60\n", "has a value that float32 cannot hold"),
    ],
)
def test_numbers_are_never_guessed(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        open_dataset(None, FEATURE_INPUTS, write_file(tmp_path / "a.csv", content))
