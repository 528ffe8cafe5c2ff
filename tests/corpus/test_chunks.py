"""The quick ways to a corpus's bytes give what the row-by-row readers give."""

import gzip
import io
import json
import re
import sys
from unittest.mock import patch

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from companion import CompanionError
from companion.corpus import Corpus, columnar, decoding, sources

SOUND = [
    text.encode() for text in ("a", " ", "\n", "\r", "\r\n", "é", "日", "🦙", "\ufeff", "\ufffd")
]
BAD = [b"\xff", b"\x80", b"\xe6\x97", b"\xc0\xaf", b"\xed\xa0\x80", b"\xf4\x90\x80\x80"]
SPACES = [chr(code) for code in range(sys.maxunicode + 1) if chr(code).isspace()]


@settings(max_examples=300)
@given(
    parts=st.lists(st.sampled_from(SOUND * 8 + BAD), max_size=20),
    size=st.integers(1, 9),
    name=st.sampled_from(["a.txt", "a.txt.gz"]),
    sound_lines=st.sampled_from([0, 1000]),  # So many put the rest beyond any sample of the start.
)
def test_plain_text_is_read_as_python_reads_it(tmp_path_factory, parts, size, name, sound_lines):
    content = b"Twenty letters long\n" * sound_lines + b"".join(parts)
    path = tmp_path_factory.getbasetemp() / name
    path.write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig", "surrogateescape").read()
    with patch.object(decoding, "_CHUNK", size + 4 * sound_lines):
        if bad := re.search("[\udc80-\udcff]", text):
            line = 1 + text.count("\n", 0, bad.start())
            with pytest.raises(CompanionError, match=f"{name}, line {line}, is not in UTF-8"):
                list(Corpus(path).chunks())
        else:
            got = "".join(chunk.decode() for chunk in Corpus(path).chunks())
            # A mark is dropped from the start of a line, and a run of them may lose more than one.
            wanted = text + "\n" if text.removeprefix("\ufeff") and text[-1] != "\n" else text
            assert without_marks(got).rstrip("\n") == without_marks(wanted).rstrip("\n")
            assert got.count("\n") >= text.count("\n") and got[-1:] in ("", "\n")


def without_marks(text):
    return re.sub("(?m)^\ufeff+", "", text)


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl"])
@pytest.mark.parametrize(("encoding", "bad"), [("utf-8", b"\xe9"), ("cp1252", b"\x81")])
def test_bad_bytes_are_refused_with_their_line(tmp_path, name, encoding, bad):
    (tmp_path / name).write_bytes(b'"text"\n' + b'"sound"\n' * 5000 + b'"caf' + bad + b'"\n')
    with pytest.raises(CompanionError, match=f"{name}, line 5002, is not in UTF-8"):
        list(Corpus(tmp_path / name, encoding=encoding).chunks())


@pytest.fixture(autouse=True, scope="module")
def small_sample():
    with patch.object(sources, "_SAMPLE", 2):
        yield


def outcome(path, read):
    corpus = Corpus(path)
    try:
        return read(corpus), corpus.rows_read, corpus.empty_rows, corpus.notes
    except CompanionError as error:
        return str(error)


def assert_reads_alike(path):
    by_row = outcome(path, lambda c: b"".join(c.as_utf8(text) + b"\n" for text in c.texts()))
    with patch.object(columnar, "read_column", wraps=columnar.read_column) as quick_reader:
        assert outcome(path, lambda corpus: b"".join(corpus.chunks())) == by_row
    assert quick_reader.called


def assert_parquet_reads_alike(path, texts, kind):
    texts = ["sound"] * 2 + texts
    table = pyarrow.table({"id": range(len(texts)), "text": pyarrow.array(texts, kind)})
    pyarrow.parquet.write_table(table, path, row_group_size=50)
    assert_reads_alike(path)


TEXTS = st.text("aé日 \r\n\0\ufeff", max_size=5)
ROWS = st.builds(json.dumps, st.fixed_dictionaries({"text": TEXTS}), ensure_ascii=st.booleans())
ODD_ROWS = [
    *["", " ", "null", '"bare"', "3", "{}", '["a", "b"]', '[{"text": "in a list"}]'],
    *['{"text": null}', '{"text": NaN}', '{"text": 3}', '{"text": ["a"]}', '{"Text": "a b"}'],
    *['{"text": "\\ud800"}', '{"text": "\\udc00"}', '{"text": "raw\ttab"}', '{"body": "a b"}'],
    *['{"text": "a", "text": "b"}', '{"text": "a"} {"text": "b"}', '{"text":\n"two lines"}'],
    *['{"text": "a", "score": NaN}', '\ufeff{"text": "a"}', '{"text": "cut', '{"text": "a"},'],
    *['{"\\u0074ext": "a"}', '{"text": "a", "more": {"text": "b"}}', '{"text": "a", "id": }'],
    json.dumps({"text": "long " * 50}),
]


@settings(max_examples=300)
@given(
    rows=st.lists(ROWS | st.sampled_from(ODD_ROWS), max_size=5),
    size=st.sampled_from([10, 100, 10_000]),
    line_end=st.sampled_from(["\n", "\r\n"]),
)
def test_json_lines_give_their_rows_texts_or_the_same_error(tmp_path_factory, rows, size, line_end):
    path = tmp_path_factory.getbasetemp() / "a.jsonl"
    path.write_bytes(line_end.join(['{"text": "sound"}'] * 3 + rows).encode())
    with patch.object(decoding, "_CHUNK", size), patch.object(columnar, "_LONGEST_LINE", 99 + size):
        assert_reads_alike(path)


@settings(max_examples=60)
@given(
    texts=st.lists(st.none() | TEXTS, max_size=12),
    kind=st.sampled_from(
        [pyarrow.string(), pyarrow.large_string(), pyarrow.dictionary("int8", "string")]
    ),
)
def test_a_parquet_column_gives_its_rows_texts(tmp_path_factory, texts, kind):
    with patch.object(columnar, "_BATCH_ROWS", 3):
        assert_parquet_reads_alike(tmp_path_factory.getbasetemp() / "a.parquet", texts, kind)


def test_arrow_and_python_agree_on_what_is_blank(tmp_path):
    characters = [chr(code) for code in range(0x3100)]
    assert set(SPACES) <= set(characters)
    assert_parquet_reads_alike(tmp_path / "a.parquet", characters, pyarrow.string())


def test_bad_bytes_in_parquet_are_refused_with_their_rows(tmp_path):
    texts = pyarrow.array([b"sound"] * 3000 + [b"caf\xe9"]).view(pyarrow.string())
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), tmp_path / "a.parquet")
    with pytest.raises(CompanionError, match="to 3001, holds text that is not UTF-8"):
        list(Corpus(tmp_path / "a.parquet").chunks())
