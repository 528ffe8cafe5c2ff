"""Read one column of text with Arrow, which is many times faster than reading whole rows."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow
import pyarrow.json
import pyarrow.parquet
from pyarrow import compute

from companion.arrays import strings
from companion.corpus.decoding import utf8_chunks
from companion.corpus.formats import explained, format_of
from companion.errors import CompanionError

_BATCH_BYTES, _BATCH_ROWS = 2**21, 2048  # A batch of Parquet is the smaller of the two.
_LONGEST_LINE = 2**22  # bytes


class Irregular(Exception):
    """The next rows do not simply hold a string each, so the row reader must judge them."""


def read_column(path: Path, column: str, encoding: str | None) -> Iterator[tuple[bytes, int, int]]:
    """Batches of UTF-8 texts, each with a line end, and their numbers of kept and blank rows."""
    is_parquet = format_of(path) == ".parquet"
    for texts in _parquet(path, column) if is_parquet else _json_lines(path, column, encoding):
        has_bytes = compute.binary_length(texts).cast(pyarrow.bool_())
        filled = compute.and_not(has_bytes, compute.utf8_is_space(texts))
        kept = texts if filled.true_count == len(texts) else texts.filter(filled)
        chunk = _lines(kept)
        if b"\r" in chunk:
            chunk = _lines(compute.replace_substring(kept, "\r\n", "\n"))
        yield chunk, len(kept), len(texts) - len(kept)


def _lines(texts: pyarrow.Array) -> bytes:
    """Each text and a line end. Arrow joins them, so no row becomes a Python object."""
    nothing, line_end = strings([0, 0, 1], b"\n").cast(texts.type)
    lines = compute.binary_join_element_wise(texts, nothing, line_end)
    size = compute.sum(compute.binary_length(lines), min_count=0).as_py()
    return lines.buffers()[2][:size].to_pybytes()


def _parquet(path: Path, column: str) -> Iterator[pyarrow.Array]:
    with explained(path), path.open("rb") as file:
        # Without a buffer of fixed size, Arrow would load a whole row group, however large.
        parquet = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        kinds = [field.type for field in parquet.schema_arrow if field.name == column]
        if kinds in ([pyarrow.string()], [pyarrow.large_string()]):
            groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
            row_bytes = max((g.total_byte_size // max(1, g.num_rows) for g in groups), default=0)
            size, done = min(_BATCH_ROWS, 1 + _BATCH_BYTES // (1 + row_bytes)), 0
            for batch in parquet.iter_batches(size, columns=[column], use_threads=False):
                try:
                    batch.validate(full=True)
                except pyarrow.ArrowInvalid:
                    rows = f"rows {done + 1} to {done + len(batch)}"
                    raise CompanionError(f"{path}, {rows}, holds text that is not UTF-8.") from None
                done += len(batch)
                yield batch[column]
            return
    raise Irregular  # Inside `explained`, it would be reported as a damaged file.


def _json_lines(path: Path, column: str, encoding: str | None) -> Iterator[pyarrow.Array]:
    reading = pyarrow.json.ReadOptions(use_threads=False, block_size=2 * _LONGEST_LINE)
    parsing = pyarrow.json.ParseOptions(
        pyarrow.schema({column: pyarrow.string()}), unexpected_field_behavior="ignore"
    )
    for lines in _whole_lines(path, encoding):
        if not lines.startswith(b"{"):  # pyarrow 18 crashes on a block that starts with `null`.
            raise Irregular
        try:
            texts = pyarrow.json.read_json(pyarrow.BufferReader(lines), reading, parsing)[column]
            texts.validate(full=True)  # An escape can spell half of a surrogate pair.
        except pyarrow.ArrowException:
            raise Irregular from None
        if texts.null_count:  # The row may have its text under another key.
            raise Irregular
        yield from texts.chunks


def _whole_lines(path: Path, encoding: str | None) -> Iterator[bytes]:
    pending = b""
    with explained(path):
        for chunk in utf8_chunks(path, encoding):
            lines, _, pending = (pending + chunk).rpartition(b"\n")
            if len(pending) > _LONGEST_LINE:
                break
            if lines := lines.lstrip(b"\n"):
                yield lines
    if len(pending) > _LONGEST_LINE:
        raise Irregular
    if pending:
        yield pending
