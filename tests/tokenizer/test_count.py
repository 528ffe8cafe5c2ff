import re
from collections import Counter
from unittest.mock import patch

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from companion import CompanionError, count_words, train_tokenizer
from companion.corpus import Corpus
from companion.tokenizer import count, words


def by_the_documented_rule(text):
    lines = filter(None, text.split("\n"))
    found = (word for line in lines for word in re.findall(" +[^ ]*", " " + line))
    return Counter(word.replace(" ", "▁") for word in found)


def read(path):
    return {row["word"]: row["count"] for row in pyarrow.parquet.read_table(path).to_pylist()}


@settings(max_examples=150)
@given(
    parts=st.lists(
        st.sampled_from(["a ", " ", "\n", "é\n", "日 ", "\t ", "b  ", "\0 "]), max_size=60
    ),
    block=st.integers(70, 100),
)
def test_counts_follow_the_rule_wherever_the_blocks_end(parts, block):
    text = "".join(parts) * 3
    text = re.sub(" {40,}", " ", text)  # no word may outgrow these tiny blocks
    with (
        patch.multiple(words, BLOCK=block, _STRING=7),
        patch.object(count, "_BLOCKS_PER_ROUND", 2),
        count.counted(Corpus(iter([text])), None, progress=False) as counts,
    ):
        assert dict(counts.db.sql("FROM counts").fetchall()) == by_the_documented_rule(text)


def test_shards_merge_to_the_same_table_and_tokenizer(portuguese, tmp_path):
    texts = [*portuguese, "日本語" * 5000]
    for index in range(3):
        count_words(texts[index::3], tmp_path / "shards" / f"it's [{index}].parquet")
    count_words(texts, tmp_path / "whole.parquet")
    count_words(tmp_path / "shards", tmp_path / "merged.parquet")
    assert read(tmp_path / "merged.parquet") == read(tmp_path / "whole.parquet")

    train_tokenizer(texts, tmp_path / "a", vocab_size=900)
    summary = train_tokenizer(tmp_path / "shards", tmp_path / "b", vocab_size=900)
    assert "merged 3 table(s)" in str(summary)
    first, second = ((tmp_path / name / "tokenizer.model").read_bytes() for name in "ab")
    assert first == second


def test_a_table_from_another_program(portuguese, tmp_path):
    counts = by_the_documented_rule("\n".join(portuguese))
    table = {"Count": list(counts.values()), "Word": [w.replace("▁", " ") for w in counts]}
    pyarrow.parquet.write_table(pyarrow.table(table), tmp_path / "theirs.parquet")
    count_words(tmp_path / "theirs.parquet", tmp_path / "ours.parquet")
    assert read(tmp_path / "ours.parquet") == counts


def test_no_character_of_a_huge_unspaced_line_is_lost(tmp_path):
    (tmp_path / "a.txt").write_text("start " + "語é" * 700_000 + " end")
    count_words(tmp_path / "a.txt", tmp_path / "a.parquet")
    counts = read(tmp_path / "a.parquet")
    assert [sum(w.count(c) * n for w, n in counts.items()) for c in "語é"] == [700_000] * 2
    assert max(len(word[1:].encode()) for word in counts) <= words.LONGEST_WORD
    assert counts["▁start"] == counts["▁end"] == 1


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"word": ["▁a", None], "count": [1, 1]}, "null"),
        ({"word": ["▁a"], "count": [0]}, "below 1"),
        ({"word": ["▁a"], "count": [0.5]}, "whole numbers"),
        ({"word": ["a", "b"], "count": [1, 2]}, "keep the spaces"),
    ],
)
def test_a_bad_table_is_refused(tmp_path, table, message):
    pyarrow.parquet.write_table(pyarrow.table(table), tmp_path / "a.parquet")
    with pytest.raises(CompanionError, match=message):
        train_tokenizer(tmp_path / "a.parquet", tmp_path / "out")


def test_an_existing_table_is_kept_without_overwrite(tmp_path):
    count_words(["a"], tmp_path / "a.parquet")
    with pytest.raises(CompanionError, match="--overwrite"):
        count_words(["b"], tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == {"▁a": 1}


@pytest.mark.parametrize(
    ("text", "notes"),
    [
        ("a b", []),
        ("a\xa0b", ["non-breaking"]),
        ("e\u0301", ["combining"]),
        ("a\n ", ["only spaces"]),
    ],
)
def test_invisible_differences_are_reported(tmp_path, text, notes):
    summary = count_words([text], tmp_path / "a.parquet")
    assert all(part in note for part, note in zip(notes, summary.notes, strict=True))
