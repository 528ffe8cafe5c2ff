"""Parse one file into rows, by the ending of its name."""

import json
import lzma
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from companion.corpus.decoding import COMPRESSED, open_text
from companion.corpus.tables import read_table
from companion.errors import CompanionError

SUFFIXES = (".txt", ".text", ".md", ".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet")


def format_of(path: Path) -> str:
    """`.csv` for both `a.CSV` and `a.csv.gz`."""
    name = Path(path.name.lower())
    return (Path(name.stem) if name.suffix in COMPRESSED else name).suffix


def read_file(
    path: Path, encoding: str | None, names: Sequence[str], note: Callable[[str], None]
) -> Iterator[Any]:
    """Yield a mapping for each record, or a string for each line of plain text."""
    try:
        match format_of(path):
            case ".csv" | ".tsv":
                yield from read_table(path, encoding, names, note)
            case ".json" | ".jsonl" | ".ndjson":
                yield from _read_json(path, encoding)
            case ".parquet":
                yield from _read_parquet(path)
            case _:
                with open_text(path, encoding) as file:
                    # Files that were joined end to end carry their marks at the starts of lines.
                    yield from (line.removesuffix("\n").removeprefix("\ufeff") for line in file)
    except UnicodeError as error:
        raise CompanionError(
            f"{path} is not valid {getattr(error, 'encoding', encoding)} text. Save it as UTF-8, "
            "or name its encoding with --encoding (encoding= in Python): cp1252 is the usual one "
            "for Western European text from Windows."
        ) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise CompanionError(f"Cannot read {path}: {error}") from None


def _read_json(path: Path, encoding: str | None) -> Iterator[Any]:
    """Either ending may hold either form: one value to a line, or one value in all."""
    with open_text(path, encoding) as file:
        lines = ((n, line.removeprefix("\ufeff")) for n, line in enumerate(file, 1) if line.strip())
        number, first = next(lines, (0, "null"))
        try:
            value = json.loads(first)
        except json.JSONDecodeError:
            yield from _records(_parse(first + file.read(), path, number))
            return
        if (second := next(lines, None)) is None:
            yield from _records(value)
            return
        yield value
        yield _parse(second[1], path, second[0])
        yield from (_parse(line, path, number) for number, line in lines)


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise CompanionError(f"{path}, line {line}, is not valid JSON: {error.msg}.") from None


def _records(document: Any) -> list[Any]:
    """The records of a whole document: its list, the list that it wraps, or itself."""
    if isinstance(document, dict):
        for key in ("data", "rows", "records", "items", "train"):
            if isinstance(document.get(key), list):
                return list(document[key])
    return document if isinstance(document, list) else [document]


def _read_parquet(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            for batch in file.iter_batches(batch_size=256):
                yield from batch.to_pylist()
    except pyarrow.ArrowException as error:
        raise CompanionError(f"{path} is not a readable Parquet file: {error}") from None
