"""Read a Parquet file's column of text as UTF-8, which is faster than reading its rows."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow
import pyarrow.compute
import pyarrow.parquet

from companion.corpus.formats import explained
from companion.errors import CompanionError

_BATCH_BYTES, _BATCH_ROWS = 2**19, 2048  # A batch is the smaller of the two.
_STRINGS = pyarrow.string(), pyarrow.large_string()


def holds_strings(path: Path, column: str) -> bool:
    with explained(path), path.open("rb") as file:
        schema = pyarrow.parquet.read_schema(file)
    return [field.type in _STRINGS for field in schema if field.name == column] == [True]


def read_column(path: Path, column: str) -> Iterator[tuple[bytes, int, int]]:
    """Batches of texts, each followed by a line end, with the numbers of kept and blank rows."""
    with explained(path), path.open("rb") as file:
        # Without a buffer of fixed size, Arrow would load a whole row group, however large.
        parquet = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
        row_bytes = max((g.total_byte_size // max(1, g.num_rows) for g in groups), default=0)
        size, done = min(_BATCH_ROWS, 1 + _BATCH_BYTES // (1 + row_bytes)), 0
        for batch in parquet.iter_batches(size, columns=[column], use_threads=False):
            texts = batch[column]
            try:
                texts.validate(full=True)
            except pyarrow.ArrowInvalid as error:
                rows = f"rows {done + 1} to {done + len(texts)}"
                raise CompanionError(
                    f"{path}, {rows}, holds text that is not UTF-8: {error}."
                ) from None
            done += len(texts)
            filled = texts.filter(pyarrow.compute.invert(pyarrow.compute.utf8_is_space(texts)))
            kept = list(filter(None, filled.cast(pyarrow.large_binary()).to_pylist()))
            chunk = b"\n".join([*kept, b""])
            if b"\r" in chunk:
                chunk = b"".join(text.replace(b"\r\n", b"\n") + b"\n" for text in kept)
            yield chunk, len(kept), len(texts) - len(kept)
