"""Parse one file into rows, by the ending of its name."""

import csv
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from companion.corpus import decoding
from companion.corpus.decoding import LONGEST_RECORD, MARK, TOO_LONG, lines, open_text
from companion.corpus.names import KNOWN, Note, find_column
from companion.corpus.records import read_json
from companion.corpus.speakers import tagged_turns
from companion.corpus.tables import read_table
from companion.corpus.workbooks import read_workbook
from companion.errors import IN_USE, CompanionError

Numbered = Iterator[tuple[int, Any]]

_BINARY = (".parquet", ".arrow", ".xlsx", ".xlsm")
_STRUCTURED = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", *_BINARY)
SUFFIXES = (".txt", ".text", ".md", *_STRUCTURED)
_BATCH = 256  # rows


def format_of(path: Path) -> str:
    """`.csv` for both `a.CSV` and `a.csv.gz`."""
    name = Path(path.name.lower())
    return (Path(name.stem) if name.suffix in decoding.COMPRESSED else name).suffix


def is_plain_text(path: Path) -> bool:
    return format_of(path) not in _STRUCTURED


def unit_of(source: object) -> str:
    return "line" if isinstance(source, Path) and format_of(source) not in _BINARY else "row"


def read_file(path: Path, encoding: str | None, names: Sequence[str], note: Note) -> Numbered:
    """Yield each record, or each line of plain text, after the number of its line or row.

    `names` are the columns that the caller is looking for. They show where the rows begin.
    """
    with explained(path):
        match format_of(path):
            case ".csv" | ".tsv":
                yield from read_table(path, encoding, names, note)
            case ".json" | ".jsonl" | ".ndjson":
                yield from read_json(path, encoding, names, note)
            case ".xlsx" | ".xlsm":
                yield from read_workbook(path, names, note)
            case ".parquet" | ".arrow" as suffix:
                yield from enumerate(_read_columnar(path, suffix), 1)
            case _:
                _refuse_a_table(path, encoding)
                for number, line in enumerate(lines(path, encoding), 1):
                    yield number, line.removesuffix("\n").removeprefix(MARK)


def transcripts(numbered: Numbered, path: Path) -> Numbered:
    """The dialogues of a text file: one to a line, or else set apart by blank lines."""
    for is_filled, group in itertools.groupby(numbered, key=lambda x: bool(x[1] and x[1].strip())):
        first, text = next(group)
        if is_filled and tagged_turns(text):
            yield from itertools.chain([(first, text)], group)  # noqa: B031 (it goes on from next)
        elif is_filled:
            for _, line in group:
                text += f"\n{line}"
                if len(text) > LONGEST_RECORD:
                    raise CompanionError(f"The dialogue from line {first} of {path} {TOO_LONG}.")
            yield first, text


def plain(value: Any, from_arrow: bool, depth: int = 0) -> Any:
    """`value` with lists for tuples and arrays, and without the nulls that Arrow fills in.

    Arrow gives a tool call's arguments, and any nested mapping, the keys of all the others.
    """
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [plain(item, from_arrow, depth + 1) for item in value]
    if isinstance(value, Mapping):
        filled = (x for x in value.items() if x[1] is not None or not from_arrow or depth < 3)
        return {key: plain(item, from_arrow, depth + 1) for key, item in filled}
    return value


def read_chunks(path: Path, encoding: str | None) -> Iterator[bytes]:
    """Yield a plain text file as UTF-8 in bounded chunks, ending with a line end."""
    last, mark = b"\n", MARK.encode()
    with explained(path):
        _refuse_a_table(path, encoding)
        for chunk in decoding.utf8_chunks(path, encoding):
            if mark[:1] in chunk:  # One byte is found many times faster than three are.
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
    except CompanionError:
        raise
    except PermissionError as error:
        raise CompanionError(f"Cannot read {path}: {error.strerror}. {IN_USE}") from None
    except Exception as error:  # the decompressors, Arrow and openpyxl share no base class
        reason = str(error).strip().rstrip(".") or type(error).__name__
        raise CompanionError(
            f"Cannot read {path}: {reason}. Check that it is whole, and of the kind that its name "
            "says."
        ) from None


def _refuse_a_table(path: Path, encoding: str | None) -> None:
    """Excel saves a table as "Unicode Text" with the ending .txt, and its ids are not prose."""
    with open_text(path, encoding) as file:
        rows = list(csv.reader(file.read(8192).replace("\0", "").splitlines(True), delimiter="\t"))
    wide = [row for row in rows if sum(map(bool, row)) > 1]
    is_regular = len(wide) > max(1, len(rows) / 2) and len(set(map(len, wide[:-1]))) == 1
    if wide and (find_column(wide[0], KNOWN) or (is_regular and format_of(path) == ".txt")):
        raise CompanionError(
            f"{path} is a table, with the columns {wide[0]!r:.200}. End its name in .tsv, or in "
            ".text if each line is one text, tabs and all."
        )


def _read_columnar(path: Path, suffix: str) -> Iterator[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    with path.open("rb") as file:
        if suffix == ".parquet":
            parquet = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            batches = parquet.iter_batches(batch_size=_BATCH)
        elif file.peek().startswith(b"ARROW1"):
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:  # `datasets` writes Arrow's other form, the stream
            batches = pyarrow.ipc.open_stream(file)
        for batch in batches:
            for start in range(0, len(batch), _BATCH):
                rows = batch.slice(start, _BATCH).to_pylist()
                is_nested = any(pyarrow.types.is_nested(kind) for kind in batch.schema.types)
                yield from (plain(row, from_arrow=True) for row in rows) if is_nested else rows
