import bz2
import csv
import gzip
import io
import json
import lzma

import datasets
import pandas as pd
import pyarrow
import pytest

from companion import CompanionError
from companion.corpus import Corpus, decoding, scanner

LINES = ["Olá, mundo; até já", '"Sim" disse ela', "  indented\u2028text", "NA"]
TEXTS = [*LINES, "two\nlines, one row"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("id", "text")):
    out = io.StringIO()
    writer = csv.writer(out, delimiter=delimiter, lineterminator="\n")
    writer.writerows([header, *(list(row.values())[-len(header) :] for row in ROWS)])
    return out.getvalue()


FILES = {
    "plain.txt": "\n\n".join(LINES),
    "no ending": "\n".join(LINES),
    "a.csv": table(),
    "[odd] ção*.CSV": table(";", ["ID", " Text "]),
    "title.csv": "Exported today, by hand\n\n" + table() + ",\n\n",
    "padded title.csv": "My corpus;\n;\n" + table(";", ["id", "frase"]),
    "hint.csv": "sep=;\n" + table(";"),
    "one column.csv": table(header=["sentence"]),
    "a.tsv": table("\t"),
    "unquoted.tsv": "id\ttext\n" + "".join(f"1\t{line}\n" for line in LINES),
    "a.jsonl": JSONL + '\nnull\n{"id": 9, "text": null}\n',
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS, indent=1),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
}


def read(source, column=None, **options):
    return list(Corpus(source, **options).texts(column))


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\r")],
)
def test_files_as_people_save_them(tmp_path, name, encoding, newline):
    content = FILES[name].replace("\n", newline).encode(encoding)
    (tmp_path / name).write_bytes(content)
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(content))
    expected = LINES if name in ("plain.txt", "no ending", "unquoted.tsv") else TEXTS
    assert read(str(tmp_path / name)) == read(tmp_path / f"{name}.gz") == expected
    streamed = b"".join(Corpus(tmp_path / name).chunks()).decode()
    assert list(filter(None, streamed.split("\n"))) == "\n".join(expected).split("\n")


@pytest.mark.parametrize("name", ["array.json", "strings.json", "wrapped.json", "a.jsonl"])
def test_large_json_is_streamed_to_the_same_rows(tmp_path, monkeypatch, name):
    monkeypatch.setattr(scanner, "_CHUNK", 3)
    (tmp_path / name).write_text(FILES[name], encoding="utf-16")
    assert read(tmp_path / name) == TEXTS
    (tmp_path / name).write_text(FILES[name][:-5])
    with pytest.raises(CompanionError, match="not valid JSON"):
        read(tmp_path / name)


@pytest.mark.parametrize("size", [1, 2, 3, 100])
def test_the_tally_does_not_depend_on_the_chunk_size(tmp_path, monkeypatch, size):
    monkeypatch.setattr(decoding, "_CHUNK", size)
    (tmp_path / "a.txt").write_text("\nab\r\n\n\n \n\ufeffé", newline="")
    corpus = Corpus(tmp_path / "a.txt")
    assert b"".join(corpus.chunks()).decode() == "\nab\n\n\n \né\n"
    assert (corpus.rows_read, corpus.empty_rows) == (3, 3)


def test_objects_and_parquet(tmp_path):
    dataset = datasets.Dataset.from_list(ROWS)
    dataset.to_parquet(tmp_path / "a.parquet")
    frame = pd.DataFrame([*ROWS, {"id": 9}])
    sources = [dataset, dataset.to_iterable_dataset(), datasets.DatasetDict(train=dataset)]
    sources += [frame, frame["text"], iter(ROWS), TEXTS, iter([TEXTS[:2], TEXTS[2:]])]
    for source in [*sources, tmp_path / "a.parquet"]:
        assert read(source) == TEXTS


@pytest.mark.parametrize("ending", ["gz", "bz2", "xz", "zst"])
def test_compressed_files_whole_and_cut_short(tmp_path, ending):
    codec = {"gz": gzip, "bz2": bz2, "xz": lzma, "zst": pyarrow.Codec("zstd")}[ending]
    packed, path = bytes(codec.compress(JSONL.encode())), tmp_path / f"a.jsonl.{ending}"
    path.write_bytes(packed + packed)  # as `cat` joins two
    assert read(path) == read(tmp_path) == TEXTS * 2
    path.write_bytes(packed[:-9])
    with pytest.raises(CompanionError, match="Cannot read"):
        read(path)


def test_saved_data_sets_and_arrow_files(tmp_path):
    dataset = datasets.Dataset.from_list(ROWS)
    dataset.with_format("numpy").save_to_disk(tmp_path / "in" / "one", num_shards=2)
    datasets.load_from_disk(tmp_path / "in" / "one").map(dict)  # this leaves a cache file there
    datasets.DatasetDict(train=dataset, test=dataset).save_to_disk(tmp_path / "two")
    pd.DataFrame(ROWS).to_feather(tmp_path / "a.arrow")
    for name in ("in", "in/one", "two", "two/test", "two/train/*.arrow", "a.arrow"):
        assert read(tmp_path / name) == TEXTS


def test_linked_folders_are_read_once(tmp_path):
    for name in ("corpus/a.txt", "elsewhere/b.txt"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(name)
    links = {"b": "../elsewhere", "c": "../elsewhere", "loop": ".", "d.txt": "a.txt", "e": "gone"}
    for name, target in links.items():
        (tmp_path / "corpus" / name).symlink_to(target)
    corpus = Corpus(tmp_path / "corpus")
    assert list(corpus.texts()) == ["corpus/a.txt", "elsewhere/b.txt"]
    assert sum("skipped" in note for note in corpus.notes) == 4


def test_a_data_set_repository_with_a_config_and_a_split(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    repo = tmp_path / "owner" / "name"
    repo.mkdir(parents=True)
    (repo / "pt.jsonl").write_text(JSONL)
    card = {"configs": [{"config_name": "pt", "data_files": [{"split": "test", "path": "pt.*"}]}]}
    (repo / "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")
    assert read("hf:owner/name:pt:test") == TEXTS
    with pytest.raises(CompanionError, match=r"(?s)hub data set.*\['pt'\]"):
        read("hf:owner/name:en")


def test_folders_globs_and_the_tally(tmp_path):
    for name in ("b.txt", "a.txt", ".hidden.txt", "photo.png", "readme.md"):
        (tmp_path / name).write_text(f"{name}\n\n")
    corpus = Corpus(tmp_path)
    assert list(corpus.texts()) == read(f"{tmp_path}/*.txt") == ["a.txt", "b.txt"]
    assert (corpus.rows_read, corpus.empty_rows) == (2, 2)
    assert "photo.png" in corpus.notes[0]
    assert read([tmp_path / "b.txt", tmp_path / "a.txt"]) == ["b.txt", "a.txt"]


def test_rows_that_lack_the_column_are_counted_and_do_not_choose_it():
    corpus = Corpus([{"author": "anon"}, {"author": "anon", "text": "a"}])
    assert (list(corpus.texts()), corpus.empty_rows) == (["a"], 1)


@pytest.mark.parametrize("late", ["text", "review"])
def test_text_that_starts_late_is_read_or_refused(late):
    rows = [{"title": "A note", late: ""}] * 150 + [
        {"title": "A note", late: "It is a fine kettle"}
    ]
    if late == "text":
        assert read(rows) == ["It is a fine kettle"]
    else:
        with pytest.raises(CompanionError, match=r"\['title', 'review'\]"):
            read(rows)
    with pytest.raises(CompanionError, match=rf"Row 151 .*\['{late}'\]"):
        read([{key: value for key, value in row.items() if value} for row in rows])


def test_a_known_name_does_not_outweigh_the_column_that_has_the_words():
    with pytest.raises(CompanionError, match=r"\['body', 'review'\]"):
        read([{"id": 1, "body": "Sedan", "review": "It drives well, I think."}])
    assert read([{"title": "Sedan", "body": "It drives well."}]) == ["It drives well."]


def test_a_tree_of_replies_is_not_read_as_its_roots():
    reply = {"role": "assistant", "text": "Rinse it.", "replies": []}
    with pytest.raises(CompanionError, match="'replies'"):
        read([{"prompt": {"role": "prompter", "text": "How?", "replies": [reply]}}])


@pytest.mark.parametrize("top", ["Nr\tFrase\r\n", "", "My export\t\r\n\t\r\nNr\tFrase\r\n"])
def test_excel_s_unicode_text_is_not_taken_for_prose(tmp_path, top):
    content = top + "".join(f"{n}\tUm gato dorme\r\n" for n in range(5))
    (tmp_path / "a.txt").write_text(content, "utf-16", newline="")
    for reader in Corpus.texts, Corpus.chunks:
        with pytest.raises(CompanionError, match=r"is a table.*\.tsv"):
            list(reader(Corpus(tmp_path / "a.txt")))
    assert read((tmp_path / "a.txt").rename(tmp_path / "a.text"))[-1] == "4\tUm gato dorme"


def test_a_line_over_the_limit_is_refused_as_a_row_and_streamed_as_text(tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"ok\n" + b"a" * 17_000_000, 1))
    with pytest.raises(CompanionError, match="line 2, is over the limit"):
        read(tmp_path / "a.txt.gz")
    assert sum(map(len, Corpus(tmp_path / "a.txt.gz").chunks())) == 17_000_004


def test_a_space_after_each_delimiter_is_layout(tmp_path):
    (tmp_path / "a.csv").write_text('id, text\n1, "a, b"\n2, c\n')
    assert read(tmp_path / "a.csv") == ["a, b", "c"]


def test_a_huge_cell_is_read_whole(tmp_path):
    (tmp_path / "a.csv").write_text(f"id,text\n1,{'a' * 500_000}\n")
    assert read(tmp_path / "a.csv") == ["a" * 500_000]


def test_a_legacy_encoding_is_refused_with_the_option_that_reads_it(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"plain\n" * 9000 + "ação".encode("cp1252"))
    with pytest.raises(CompanionError, match="--encoding"):
        read(tmp_path / "a.txt")
    with pytest.raises(CompanionError, match="--encoding"):
        list(Corpus(tmp_path / "a.txt").chunks())
    assert read(tmp_path / "a.txt", encoding="cp1252")[-1] == "ação"


@pytest.mark.parametrize(
    ("name", "content", "column", "message"),
    [
        ("a.csv", b"id,text\n1,hi\n", "body", r"no column 'body'.*\['id', 'text'\]"),
        ("a.csv", b"id,pt,en\n1,oi,hi\n", None, r"one of \['pt', 'en'\]"),
        ("a.csv", b"id,text\n1,a\n2,b,c\n", None, "line 3"),
        ("a.csv", b'id,text\n1,"open\n2,b\n', None, "not valid CSV"),
        ("a.csv", b"text,text\na,b\n", None, "more than one column"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": \n', None, "line 3"),
        ("a.jsonl", b'{"text": ["a"]}\n', None, "holds a list"),
        ("a.txt", bytes(range(256)), None, "binary"),
        (
            "a.csv",
            "id,text\n1,ação\n".encode("cp1252"),
            None,
            "a.csv, line 2, is not in UTF-8.*cp1252",
        ),
        ("a.txt", "id\ttext\r\n1\tOlá\r\n".encode("utf-16"), None, r"is a table.*\.tsv"),
        ("a.txt", "Привет, как дела".encode("utf-16-le"), None, "--encoding"),
        ("a.parquet", b"not parquet", None, "Parquet"),
        ("a.txt.gz", gzip.compress(b"hello\n" * 9000)[:-20], None, "Cannot read"),
    ],
)
def test_bad_files_name_the_cause(tmp_path, name, content, column, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(CompanionError, match=message):
        read(tmp_path / name, column)


def test_a_missing_file_is_not_taken_for_a_hub_name():
    with pytest.raises(CompanionError, match="no file or folder"):
        Corpus("nowhere/corpus.csv")
    with pytest.raises(CompanionError, match="no file or folder"):
        Corpus(["nowhere.txt", "nowhere.csv.gz"])


def test_a_name_that_is_neither_a_path_nor_a_data_set_is_first_called_missing(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    with pytest.raises(CompanionError, match=r"^There is no file or folder at dta/corpus\."):
        read("dta/corpus")
