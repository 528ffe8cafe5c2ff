"""Count a corpus's words exactly, in fixed memory. DuckDB spills to disk what does not fit."""

import itertools
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb
import pyarrow
from tqdm import tqdm

from companion.corpus import Corpus, Source
from companion.errors import CompanionError, printable
from companion.folders import whole_file
from companion.tokenizer import stored_counts, words

_BLOCKS_PER_BATCH, _BATCHES_PER_ROUND = 16, 10
_SPARE_ROWS = 8_000_000  # partial counts that may pile up before they are summed
# Text is never normalized. These are hard to see in an editor, so they are reported when common.
_INVISIBLE = {
    "hold a non-breaking space, which does not separate words": r"\xA0",
    "hold a combining accent, which is kept as it is, not composed": r"[\x{300}-\x{36F}]",
    "are only spaces, from blank-looking lines or the ends of lines": "^▁+$",
}
_PARTS = "from_text", "from_tables"  # the tables in which partial counts pile up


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
        ordered = counts.db.sql("FROM counts ORDER BY count DESC, word")
        stored_counts.write(pyarrow.RecordBatchReader.from_stream(ordered), counts.sources, file)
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
        self._compact_at = dict.fromkeys(_PARTS, _SPARE_ROWS)
        for parts in _PARTS:
            db.execute(f"CREATE TABLE {parts} (word VARCHAR, count BIGINT)")

    def ask(self, query: str) -> Any:
        """The one value that `query` gives."""
        return self.db.sql(query).fetchall()[0][0]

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
                wait(batches[:-2])  # so that reading cannot run ahead and fill the memory
                if len(batches) == _BATCHES_PER_ROUND:
                    if counting:
                        counting.result()
                    counting, batches = pool.submit(self._add_round, batches), []
            if counting:
                counting.result()
        self.db.execute(f"SET threads = {threads}")
        if batches:
            self._add_round(batches)

    def add_table(self, path: Path) -> None:
        import pyarrow.parquet

        starts_a_word = False
        with pyarrow.parquet.ParquetFile(path) as file:
            for batch in file.iter_batches(batch_size=2**13):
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
                self._insert("from_tables", "SELECT replace(word, ' ', '▁'), count FROM shard")
            if file.metadata.num_rows and not starts_a_word:
                raise CompanionError(
                    f"No word in {path} starts with a space or '▁'. Each word must keep the "
                    "spaces before it, or the tokenizer would learn no piece that starts a word."
                )

    def finish(self) -> None:
        # From here on, freed memory must go back to the system, for sentencepiece to use.
        self.db.execute("SET allocator_bulk_deallocation_flush_threshold = '1MB'")
        self._compact("from_text")
        spelt = f"(FROM from_tables UNION ALL SELECT {words.SPELLING_SQL}, count FROM from_text)"
        self.db.execute(f"CREATE TABLE counts AS {_totals(spelt)}")
        self.db.execute("DROP TABLE from_text; DROP TABLE from_tables")
        for what, pattern in _INVISIBLE.items():
            found = f"sum(count) FILTER (regexp_matches(word, '{pattern}'))"
            if (share := self.ask(f"SELECT {found} / sum(count) FROM counts") or 0) > 0.01:
                self._corpus.note(f"{share:.0%} of the words {what}")

    def _add_round(self, batches: list[Future[list[words.Split]]]) -> None:
        tables = words.tables([block for batch in batches for block in batch.result()])
        batches.clear()  # DuckDB can use their memory
        for name, table in tables.items():
            self.db.register(name, _Stream(table))
        self._insert("from_text", words.COUNT_SQL)
        for name in tables:
            self.db.unregister(name)

    def _insert(self, parts: str, query: str) -> None:
        """Add partial counts. Summing them now and then keeps the disk's use bounded too."""
        self.db.execute(f"INSERT INTO {parts} {query}")
        if self.ask(f"SELECT count(*) FROM {parts}") > self._compact_at[parts]:
            self._compact(parts)

    def _compact(self, parts: str) -> None:
        self.db.execute(f"CREATE OR REPLACE TABLE {parts} AS {_totals(parts)}")
        self._compact_at[parts] = _SPARE_ROWS + 2 * self.ask(f"SELECT count(*) FROM {parts}")


def _totals(parts: str) -> str:
    return f"SELECT word, sum(count)::BIGINT AS count FROM {parts} GROUP BY word"


@contextmanager
def counted(corpus: Corpus, column: str | None, progress: bool) -> Iterator[Counts]:
    """Count `corpus`, taking in any count tables among its files."""
    threads = min(os.cpu_count() or 1, 4)  # more would not fit in the memory limit
    with tempfile.TemporaryDirectory(prefix="companion-") as scratch:
        config: dict[str, Any] = {
            "threads": threads,
            "memory_limit": "300MB",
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
        except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
            raise CompanionError(
                f"Counting ran out of room: {str(error).splitlines()[0]}\n"
                "Free some disk space, or set TMPDIR to a folder on a larger disk."
            ) from None
        except (RuntimeError, OSError, duckdb.InterruptException) as error:
            if "Query interrupted" in str(error):  # how DuckDB reports Ctrl-C
                raise KeyboardInterrupt from None
            raise
