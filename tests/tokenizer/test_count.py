import itertools
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import numpy
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from companion import CompanionError, count_words, train_tokenizer
from companion.corpus import Corpus
from companion.tokenizer import count, table, tally, words


def by_the_documented_rule(text):
    lines = filter(None, text.split("\n"))
    found = (word for line in lines for word in re.findall(" +[^ ]*", " " + line))
    return Counter(word.replace(" ", "▁") for word in found)


def read(path):
    return {row["word"]: row["count"] for row in pyarrow.parquet.read_table(path).to_pylist()}


@settings(max_examples=150)
@given(
    parts=st.lists(
        st.sampled_from(["a ", " ", "\n", "é\n", "日 ", "\t ", "b  ", "\0 ", "abcd", "日é"]),
        max_size=60,
    ),
    block=st.integers(70, 100),
    multiplier=st.sampled_from([tally._GOLDEN_RATIO, numpy.uint64(0)]),  # At 0, all hashes collide.
)
def test_counts_follow_the_rule_wherever_the_blocks_end(parts, block, multiplier):
    text = "".join(parts) * 3
    text = re.sub("[^ \n]{13,}", "abcdefghi", text)  # no word may outgrow these tiny blocks
    text = re.sub(" {30,}", " ", text)
    with (
        patch.object(words, "BLOCK", block),
        patch.multiple(count, _BLOCKS_PER_BATCH=1, _BATCHES_PER_ROUND=2, _SPARE_ROWS=5),
        patch.multiple(tally, _ROWS_TO_SUM=8, _TOO_MANY_TO_SUM=20, _FULL=12, _ROWS_PER_BATCH=5),
        patch.object(tally, "_GOLDEN_RATIO", multiplier),
        count.counted(Corpus(iter([text])), None, progress=False) as counts,
    ):
        assert dict(counts.db.sql("FROM counts").fetchall()) == by_the_documented_rule(text)


def test_words_that_differ_in_one_byte_are_kept_apart_at_every_length():
    variants = [
        "a" * before + odd + "a" * after
        for before, after in itertools.product(range(19), repeat=2)
        for odd in "ab\0"
    ]
    text = " ".join(variants) + "\n" + "  ".join(variants[::2])
    with count.counted(Corpus(iter([text])), None, progress=False) as counts:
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


def test_small_slices_change_neither_the_table_nor_the_tokenizer(portuguese, tmp_path):
    train_tokenizer(portuguese, tmp_path / "whole", vocab_size=900)
    expected = by_the_documented_rule("\n".join(portuguese))
    # That makes over nine slices, so the table is divided at three levels.
    with patch.multiple(count, _SLICE_BYTES=len(expected), _SAMPLES_PER_SLICE=4, _SCANS=3):
        count_words(portuguese, tmp_path / "a.parquet")
        train_tokenizer(tmp_path / "a.parquet", tmp_path / "sliced", vocab_size=900)
    with pyarrow.parquet.ParquetFile(tmp_path / "a.parquet") as file:
        assert file.num_row_groups > 9
        rows = [(row["word"], row["count"]) for row in file.read().to_pylist()]
    assert rows == sorted(expected.items(), key=lambda row: (-row[1], row[0]))
    whole, sliced = ((tmp_path / n / "tokenizer.model").read_bytes() for n in ("whole", "sliced"))
    assert whole == sliced


@pytest.mark.slow
def test_distinct_words_fit_the_memory_limit_on_many_cores():
    subprocess.run([sys.executable, Path(__file__).with_name("many_cores.py")], check=True)


@pytest.mark.parametrize(("version", "threads"), [("1.3.2", 1), ("1.4.3", 1), ("2.0.0", 2)])
def test_a_duckdb_that_can_crash_in_two_threads_gets_one(version, threads):
    with (
        patch("duckdb.__version__", version),
        patch("os.cpu_count", return_value=64),
        count.counted(Corpus(iter(["a b"])), None, progress=False) as counts,
    ):
        assert counts.ask("SELECT current_setting('threads')") == threads


def random_words(number, letters):
    text = numpy.random.default_rng(0).integers(97, 123, (number, letters), numpy.uint8)
    return (row.tobytes().decode() for row in text)


@pytest.mark.slow
def test_long_words_may_outgrow_the_memory_limit(tmp_path):
    with patch.multiple(count, _DUCKDB_MEMORY="60MB", _SLICE_BYTES=8e6, _BATCHES_PER_ROUND=2):
        assert count_words(random_words(70_000, 1000), tmp_path / "a.parquet").rows == 70_000
        with count.counted(Corpus(tmp_path / "a.parquet"), None, False) as counts:
            table.build(counts, [], budget_mb=10**6)
            assert counts.ask("SELECT count(*) FROM training") == 70_000


def test_a_lack_of_memory_is_not_blamed_on_the_disk(tmp_path):
    with (
        patch.object(count, "_DUCKDB_MEMORY", "4MB"),
        pytest.raises(CompanionError, match=r"ran out of memory.*close other programs") as error,
    ):
        count_words(random_words(10_000, 1000), tmp_path / "a.parquet")
    assert "disk" not in str(error.value)


@pytest.mark.parametrize(
    "error", [MemoryError(), OSError("Out of Memory Error: failed to pin block of size 256.0 KiB")]
)
def test_a_lack_of_memory_in_numpy_or_arrow_is_explained_too(tmp_path, error):
    with (
        patch.object(count.stored_counts, "write", side_effect=error),
        pytest.raises(CompanionError, match="ran out of memory"),
    ):
        count_words(["a"], tmp_path / "a.parquet")


@pytest.mark.parametrize("stopped_by", ["DuckDB", "the system"])
def test_a_full_disk_is_not_blamed_on_the_memory(stopped_by):
    resource = pytest.importorskip("resource")
    sizes = resource.getrlimit(resource.RLIMIT_FSIZE)
    with (
        patch.object(count, "_DUCKDB_MEMORY", "20MB"),
        pytest.raises(CompanionError, match=r"Free some disk space, or set TMPDIR") as error,
        count.counted(Corpus(["a"]), None, False) as counts,
    ):
        try:
            if stopped_by == "DuckDB":
                counts.db.execute("SET max_temp_directory_size = '1MB'")
            else:
                resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, sizes[1]))
            counts.db.execute("CREATE TABLE big AS SELECT md5(range::VARCHAR) FROM range(2000000)")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, sizes)
    assert tempfile.gettempdir() in str(error.value)
    assert "memory" not in str(error.value).lower()


def test_a_table_from_another_program(portuguese, tmp_path):
    counts = by_the_documented_rule("\n".join(portuguese))
    theirs = {"Count": list(counts.values()), "Word": [w.replace("▁", " ") for w in counts]}
    pyarrow.parquet.write_table(pyarrow.table(theirs), tmp_path / "theirs.parquet")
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
    ("columns", "message"),
    [
        ({"word": ["▁a", None], "count": [1, 1]}, "null"),
        ({"word": ["▁a"], "count": [0]}, "below 1"),
        ({"word": ["▁a"], "count": [0.5]}, "whole numbers"),
        ({"word": ["a", "b"], "count": [1, 2]}, "keep the spaces"),
    ],
)
def test_a_bad_table_is_refused(tmp_path, columns, message):
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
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


@pytest.mark.parametrize("length", [7, 8, 9, 16, 17])
def test_words_on_both_sides_of_the_eight_byte_key_stay_apart(tmp_path, length):
    stem = "x" * (length - 1)
    text = f"{stem}a {stem}b {stem}\0 {stem}  {stem} {stem}é\n \n{stem}a "
    count_words([text], tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == by_the_documented_rule(text)


def test_text_is_never_counted_twice(tmp_path):
    folder = tmp_path / "corpus"
    folder.mkdir()
    for name in "ab":
        (folder / f"{name}.txt").write_text(f"{name} word")
        count_words(folder / f"{name}.txt", tmp_path / "counts" / f"{name}.parquet")
    count_words(tmp_path / "counts", tmp_path / "counts" / "all.parquet")
    count_words(folder / "a.txt", folder / "a.parquet")
    for source in (folder, f"{folder}/*"):
        with pytest.raises(
            CompanionError, match=r"both a table of word counts, a\.parquet, and text"
        ):
            count_words(source, tmp_path / "out.parquet")
    for source in (sorted(folder.iterdir()), tmp_path / "counts"):  # the first is a shell's glob
        with pytest.raises(CompanionError, match="counted twice"):
            count_words(source, tmp_path / "out.parquet")
    count_words([folder / "a.parquet", folder / "b.txt"], tmp_path / "out.parquet")
    assert read(tmp_path / "out.parquet") == {"▁a": 1, "▁b": 1, "▁word": 2}


def test_chat_data_gives_the_words_of_its_turns(tmp_path):
    turns = [{"role": "user", "content": "Hi there"}, {"role": "assistant", "content": "Hi"}]
    for column in (None, "messages"):
        rows = [{"id": "chat_0a", "messages": turns}]
        count_words(rows, tmp_path / "a.parquet", column=column, overwrite=True)
        assert read(tmp_path / "a.parquet") == {"▁Hi": 2, "▁there": 1}


@pytest.mark.skipif(os.name == "nt", reason="Windows kills a process that is sent a signal")
def test_ctrl_c_inside_a_query_is_a_keyboard_interrupt(request):
    # A test run that was started in the background inherits an ignored SIGINT.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    ctrl_c = threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT])
    with pytest.raises(KeyboardInterrupt), count.counted(Corpus(["a"]), None, False) as counts:
        ctrl_c.start()
        for _ in range(1000):  # DuckDB may finish a query before it looks for a signal
            counts.ask("SELECT count(DISTINCT hash(range)) FROM range(2000000)")
