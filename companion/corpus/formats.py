"""Parse one file into rows, by the ending of its name."""

import lzma
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from companion.corpus.decoding import COMPRESSED, MARK, open_text, utf8_chunks
from companion.corpus.records import read_json
from companion.corpus.tables import read_table
from companion.errors import CompanionError

_STRUCTURED = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet")
SUFFIXES = (".txt", ".text", ".md", *_STRUCTURED)


def format_of(path: Path) -> str:
    """`.csv` for both `a.CSV` and `a.csv.gz`."""
    name = Path(path.name.lower())
    return (Path(name.stem) if name.suffix in COMPRESSED else name).suffix


def is_plain_text(path: Path) -> bool:
    return format_of(path) not in _STRUCTURED


def read_file(
    path: Path, encoding: str | None, names: Sequence[str], note: Callable[[str], None]
) -> Iterator[Any]:
    """Yield a mapping for each record, or a string for each line of plain text."""
    with explained(path):
        match format_of(path):
            case ".csv" | ".tsv":
                yield from read_table(path, encoding, names, note)
            case ".json" | ".jsonl" | ".ndjson":
                yield from read_json(path, encoding)
            case ".parquet":
                yield from _read_parquet(path)
            case _:
                with open_text(path, encoding) as file:
                    yield from (line.removesuffix("\n").removeprefix(MARK) for line in file)


def read_chunks(path: Path, encoding: str | None) -> Iterator[bytes]:
    """Yield a plain text file as UTF-8 in bounded chunks, ending with a line end."""
    mark, last = MARK.encode(), b"\n"
    with explained(path):
        for chunk in utf8_chunks(path, encoding):
            if mark[:1] in chunk:  # finding one byte is far quicker than finding three
                chunk = (last + chunk).replace(b"\n" + mark, b"\n")[1:]
            if chunk:
                yield chunk
                last = chunk[-1:]
    if last != b"\n":
        yield b"\n"


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn the errors of reading `path` into messages that name it."""
    try:
        yield
    except UnicodeError:
        raise CompanionError(
            f"{path} is not valid in the encoding that it was read with. Save it as UTF-8, or "
            "name its encoding with --encoding (encoding= in Python): cp1252 is the usual one "
            "for Western European text from Windows."
        ) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise CompanionError(f"Cannot read {path}: {error}") from None


def _read_parquet(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            for batch in file.iter_batches(batch_size=256):
                yield from batch.to_pylist()
    except pyarrow.ArrowException as error:
        raise CompanionError(f"{path} is not a readable Parquet file: {error}") from None
