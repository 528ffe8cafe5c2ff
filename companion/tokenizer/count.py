"""Count a corpus's words exactly, in fixed memory. DuckDB spills to disk what does not fit."""

import itertools
import math
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb
import numpy
import pyarrow
from tqdm import tqdm

from companion.corpus import Corpus, Source
from companion.errors import CompanionError, printable
from companion.folders import whole_file
from companion.heap import trim
from companion.tokenizer import stored_counts, words
from companion.tokenizer.tally import Tally

_BLOCKS_PER_BATCH, _BATCHES_PER_ROUND = 8, 6
_SPARE_ROWS = 8_000_000  # partial counts that may pile up before they are summed
# Text is never normalized. These are hard to see in an editor, so they are reported when common.
_INVISIBLE = {
    "hold a non-breaking space, which does not separate words": r"\xA0",
    "hold a combining accent, which is kept as it is, not composed": r"[\x{300}-\x{36F}]",
    "are only spaces, from blank-looking lines or the ends of lines": "^▁+$",
}
_DUCKDB_MEMORY = "250MB"
_SLICE_BYTES = 32_000_000  # how much of a table one query groups or sorts
_ROW_BYTES = 16  # what a row counts for, besides its word
_SAMPLES_PER_SLICE = 64
# Numbers compare faster than words. The high bits of the hash choose the sample.
_WORD_HASH = "(hash(word) & 4294967295)"
_SCANS = 12  # how often a table may be read through for its slices


@dataclass(frozen=True)
class Summary:
    """What was read, what was left out, and where the result is."""

    path: Path
    rows: int
    empty_rows: int
    distinct_words: int
    notes: tuple[str, ...]

    def __str__(self) -> str:
        read = f"Read {self.rows:,} rows of text, and skipped {self.empty_rows:,} that were empty."
        notes = (f"Note: {note}." for note in self.notes)
        found = f"Found {self.distinct_words:,} distinct words."
        return printable("\n".join([read, found, *notes, f"Wrote {self.path}"]))


def count_words(
    source: Source,
    out: str | Path,
    *,
    column: str | None = None,
    encoding: str | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> Summary:
    """Write the words of `source` and their counts to the Parquet file `out`.

    `train_tokenizer` takes such tables as sources, and gives the same result from the tables of
    several shards as from all their text. So does this function, which merges them.
    """
    if not str(out).lower().endswith(".parquet"):
        raise CompanionError(f"The table's name must end in .parquet, unlike {out}.")
    corpus = Corpus(source, encoding=encoding)
    with (
        whole_file(out, overwrite=overwrite, inputs=corpus.files) as file,
        counted(corpus, column, progress) as counts,
    ):
        stored_counts.write(counts.commonest_first(), counts.sources, file)
        return counts.summary(out)


class _Stream:
    """Arrow data behind its bare C interface, for which DuckDB does not import pandas."""

    def __init__(self, table: pyarrow.Table) -> None:
        self.__arrow_c_stream__ = table.__arrow_c_stream__


class Counts:
    """A DuckDB connection, `db`, in which the table `counts` is built."""

    def __init__(self, db: duckdb.DuckDBPyConnection, corpus: Corpus) -> None:
        self.db, self._corpus = db, corpus
        self.sources: set[str] = set()  # the fingerprints of the files that were counted
        self._tally = Tally()
        self._compact_at = _SPARE_ROWS
        db.execute("CREATE TABLE counts (word VARCHAR, count BIGINT)")

    def ask(self, query: str) -> Any:
        """The one value that `query` gives."""
        return self.db.sql(query).fetchall()[0][0]

    def add_up(self, table: str) -> None:
        """Leave one row for each word in `table`, with the sum of its counts."""
        self.db.execute("CREATE TABLE totals (word VARCHAR, count BIGINT)")
        for rows in self.slices(table):
            self.db.execute(f"INSERT INTO totals SELECT word, sum(count) FROM {rows} GROUP BY word")
        self.db.execute(f"DROP TABLE {table}; ALTER TABLE totals RENAME TO {table}")

    def commonest_first(self) -> Iterator[pyarrow.RecordBatch]:
        for rows in self.slices("counts", "(-count, word)"):
            ordered = self.db.sql(f"FROM {rows} ORDER BY count DESC, word")
            yield from pyarrow.RecordBatchReader.from_stream(ordered)

    def summary(self, out: str | Path) -> Summary:
        corpus, distinct = self._corpus, self.ask("SELECT count(*) FROM counts")
        return Summary(Path(out), corpus.rows_read, corpus.empty_rows, distinct, (*corpus.notes,))

    def add_text(self, chunks: Iterable[bytes], progress: bool) -> None:
        """This thread reads. Two others split the blocks, and count them a round at a time."""
        counting: Future[None] | None = None
        batches: list[Future[list[words.Split]]] = []
        interval = 0.2 if sys.stderr.isatty() else 30  # a log wants few lines
        bar = tqdm(
            desc="Counting", unit="B", unit_scale=True, mininterval=interval, disable=not progress
        )
        threads = self.ask("SELECT current_setting('threads')")
        self.db.execute(f"SET threads = {max(1, threads - 1)}")  # splitting takes a core
        blocks = words.blocks(chunks)
        with bar, ThreadPoolExecutor(2) as pool:
            while batch := list(itertools.islice(blocks, _BLOCKS_PER_BATCH)):
                bar.update(sum(map(len, batch)))
                batches.append(pool.submit(list, map(words.split, batch)))
                if len(batches) == _BATCHES_PER_ROUND:
                    if counting:
                        counting.result()  # so that reading cannot run ahead and fill the memory
                    counting, batches = pool.submit(self._add_round, batches), []
            if counting:
                counting.result()
        self.db.execute(f"SET threads = {threads}")
        if batches:
            self._add_round(batches)
        self._empty_tally()

    def add_table(self, path: Path) -> None:
        import pyarrow.parquet

        starts_a_word = False
        # Without a buffer of fixed size, Arrow would load a whole row group, however large.
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            row_bytes = max((g.total_byte_size // max(1, g.num_rows) for g in groups), default=0)
            rows = 2**13 if row_bytes < 500 else 2**8  # each batch is copied several times
            for batch in file.iter_batches(batch_size=rows, use_threads=False):
                self.db.register("batch", _Stream(pyarrow.Table.from_batches([batch])))
                # DuckDB 1.3 can read a stream only once, and three queries follow.
                self.db.execute("CREATE OR REPLACE TABLE shard AS FROM batch")
                sound = f"count >= 1 AND length(word) <= {4 * words.LONGEST_WORD}"
                if not self.ask(f"SELECT bool_and(({sound}) IS TRUE) FROM shard"):
                    raise CompanionError(
                        f"{path} holds a null, a count below 1, or a word of over "
                        f"{4 * words.LONGEST_WORD:,} characters."
                    )
                starts_a_word |= self.ask("SELECT bool_or(word[1] IN (' ', '▁')) FROM shard")
                self.db.execute(
                    "INSERT INTO counts SELECT replace(word, ' ', '▁'), count FROM shard"
                )
                self._compact_if_large()
            if file.metadata.num_rows and not starts_a_word:
                raise CompanionError(
                    f"No word in {path} starts with a space or '▁'. Each word must keep the "
                    "spaces before it, or the tokenizer would learn no piece that starts a word."
                )

    def finish(self) -> None:
        # From here on, freed memory must go back to the system, for sentencepiece to use.
        self.db.execute("SET allocator_bulk_deallocation_flush_threshold = '1MB'")
        self.add_up("counts")
        for what, pattern in _INVISIBLE.items():
            found = f"sum(count) FILTER (regexp_matches(word, '{pattern}'))"
            if (share := self.ask(f"SELECT {found} / sum(count) FROM counts") or 0) > 0.01:
                self._corpus.note(f"{share:.0%} of the words {what}")

    def _add_round(self, batches: list[Future[list[words.Split]]]) -> None:
        blocks = (block for batch in batches for block in batch.result())
        short, medium, long = map(list, zip(*blocks, strict=True))
        batches.clear()
        self._tally.add_short(_joined(short))
        self._tally.add_medium(_joined(medium))
        table = pyarrow.Table.from_arrays([pyarrow.chunked_array(long)], ["word"])
        self._insert(table, "SELECT word, count(*) AS count FROM batch GROUP BY word")
        del table, long
        if not self._tally.make_room():
            self._empty_tally()
        self._compact_if_large()

    def _empty_tally(self) -> None:
        for table in self._tally.take_all():
            self._insert(table, "FROM batch")

    def _insert(self, batch: pyarrow.Table, query: str) -> None:
        self.db.register("batch", _Stream(batch))
        self.db.execute(f"INSERT INTO counts SELECT {words.SPELLING_SQL}, count FROM ({query})")
        self.db.unregister("batch")

    def _compact_if_large(self) -> None:
        """Summing partial counts now and then keeps the disk's use bounded too."""
        if self.ask("SELECT count(*) FROM counts") > self._compact_at:
            trim()  # DuckDB will need the memory that the arrays have freed.
            self.add_up("counts")
            self._compact_at = _SPARE_ROWS + 2 * self.ask("SELECT count(*) FROM counts")

    def slices(self, table: str, key: str = _WORD_HASH) -> Iterator[str]:
        """Subqueries that cover `table` in the order of `key`, each small enough for the memory.

        DuckDB spills a plain table reliably. But a large GROUP BY or ORDER BY holds on to more
        blocks than the limit allows, even with one thread. So a word is sampled, by its hash, with
        a chance in proportion to its size, and every so many samples start a new slice.
        """
        chance = f"(strlen(word) + {_ROW_BYTES}) * {_SAMPLES_PER_SLICE / _SLICE_BYTES}::DOUBLE"
        self.db.execute(f"""SET VARIABLE bounds = (
            SELECT list_sort(list(key))[{_SAMPLES_PER_SLICE}:-1:{_SAMPLES_PER_SLICE}]
            FROM (SELECT DISTINCT {key} AS key FROM {table} WHERE hash(word) / 2 ** 64 < {chance})
        )""")

        def divide(source: str, slices: range) -> Iterator[str]:
            step = math.ceil(len(slices) / _SCANS)
            for part in (slices[start : start + step] for start in range(0, len(slices), step)):
                # Lists count from 1, so the first slice's start and the last one's end are NULL.
                rows = f"""(FROM {source}
                    WHERE ({key} < getvariable('bounds')[{part.start}]) IS NOT TRUE
                    AND ({key} >= getvariable('bounds')[{part.stop}]) IS NOT TRUE)"""
                if len(part) == 1:
                    yield rows
                else:  # A scan of the whole table for each slice would take quadratic time.
                    self.db.execute(f"CREATE TABLE {source}_part AS FROM {rows}")
                    yield from divide(f"{source}_part", part)
                    self.db.execute(f"DROP TABLE {source}_part")

        return divide(table, range(1 + (self.ask("SELECT len(getvariable('bounds'))") or 0)))


def _joined(arrays: list[numpy.ndarray]) -> numpy.ndarray:
    """The arrays as one. The list is emptied, so that they are not in memory twice."""
    whole = numpy.concatenate(arrays)
    arrays.clear()
    return whole


@contextmanager
def counted(corpus: Corpus, column: str | None, progress: bool) -> Iterator[Counts]:
    """Count `corpus`, taking in any count tables among its files."""
    # Each thread holds blocks of its own, and a third can take DuckDB past the memory limit.
    # DuckDB 1 can crash when one of two threads spills a GROUP BY (its pull request 20357).
    threads = 1 if duckdb.__version__.startswith("1.") else min(os.cpu_count() or 1, 2)
    with tempfile.TemporaryDirectory(prefix="companion-") as scratch:
        config: dict[str, Any] = {
            "threads": threads,
            "memory_limit": _DUCKDB_MEMORY,
            "temp_directory": scratch,
            "preserve_insertion_order": False,
        }
        try:
            with duckdb.connect(config=config) as db:
                counts = Counts(db, corpus)
                # Only if it is on: in Jupyter without ipywidgets, touching the setting fails.
                if counts.ask("SELECT current_setting('enable_progress_bar')"):
                    db.execute("SET enable_progress_bar = false")
                tables = corpus.take_files(stored_counts.is_count_table)
                counts.sources = stored_counts.distinct_sources(corpus, tables, column)
                for path in tables:
                    counts.add_table(path)
                if tables:
                    corpus.note(f"merged {len(tables)} table(s) of word counts")
                counts.add_text(corpus.chunks(column), progress)
                counts.finish()
                yield counts
        except (duckdb.Error, MemoryError, OSError, RuntimeError) as error:
            if "Query interrupted" in str(error):  # how DuckDB reports Ctrl-C
                raise KeyboardInterrupt from None
            if message := _shortage(error, scratch):
                raise CompanionError(message) from None
            raise


def _shortage(error: Exception, scratch: str) -> str | None:
    """What ran out, if anything. The text decides, as Arrow turns DuckDB's errors into OSError."""
    text = str(error)
    detail = text.partition("\n")[0].replace("Out of Memory Error: ", "") or "MemoryError"
    # DuckDB stops short of filling the disk, and calls that an "Out of Memory Error" too.
    if "max_temp_directory_size" in text or (scratch in text and "IO Error" in text):
        return (
            f"Counting could not write its temporary files to the disk at {Path(scratch).parent}. "
            f"Free some disk space, or set TMPDIR to a folder on a larger disk.\n{detail}"
        )
    if isinstance(error, MemoryError) or "Out of Memory Error" in text:
        return (
            "Counting ran out of memory. It needs 700 MB, so close other programs if less is free. "
            "Otherwise run `pip install --upgrade duckdb`, or use a smaller part of the corpus.\n"
            f"{detail}"
        )
    return None
