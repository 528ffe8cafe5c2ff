"""Work out what a source is, and stream its rows or its text."""

import glob
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy

from companion.corpus.columns import Row, find_column, text_column
from companion.corpus.formats import SUFFIXES, format_of, is_plain_text, read_chunks, read_file
from companion.errors import CompanionError

Source = str | os.PathLike[str] | Iterable[Any]


class Corpus:
    """One source of rows, and a tally of what reading it gave.

    A string or a path names a file, a folder, a glob, or a hub data set as
    `hf:OWNER/NAME[:CONFIG[:SPLIT]]`. A list of `Path` objects names several. Any other iterable
    holds the rows themselves, as strings or mappings.
    """

    def __init__(self, source: Source, *, encoding: str | None = None) -> None:
        self.encoding = encoding
        self.rows_read = 0
        self.empty_rows = 0
        self.notes: list[str] = []
        self._parts = self._resolve(source)

    @property
    def files(self) -> list[Path]:
        return [part for _, part in self._parts if isinstance(part, Path)]

    def rows(self, names: Sequence[str] = ()) -> Iterator[Row]:
        """Every row that is not blank. `names` help to tell a table's header from its title."""
        for where, part in self._parts:
            for row in self._read(part, where, names):
                if isinstance(row, str):
                    row = {"text": row}
                if row and not all(map(_is_blank, row.values())):
                    yield row

    def texts(self, column: str | None = None) -> Iterator[str]:
        """The text of every row. Empty and null rows are counted in `empty_rows` and left out."""
        for where, part in self._parts:
            yield from self._texts(part, where, column)

    def chunks(self, column: str | None = None) -> Iterator[bytes]:
        """The same text as one stream of UTF-8, each row followed by a line end.

        A chunk may end anywhere but inside a character. Plain text comes many lines at a time,
        which is far faster than `texts`, and a huge line is never held whole.
        """
        for where, part in self._parts:
            if isinstance(part, Path) and is_plain_text(part):
                yield from self._tallied(read_chunks(part, self.encoding))
                continue
            for text in self._texts(part, where, column):
                try:
                    yield text.encode() + b"\n"
                except UnicodeEncodeError:
                    self.note(f"{where}: half of a surrogate pair was read as '?'")
                    yield text.encode(errors="replace") + b"\n"

    def take_files(self, wanted: Callable[[Path], bool]) -> list[Path]:
        """Remove the files that the caller will read in its own way, and return them."""
        taken = [path for path in self.files if wanted(path)]
        gone = set(taken)
        self._parts = [(w, p) for w, p in self._parts if not (isinstance(p, Path) and p in gone)]
        return taken

    def _tallied(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        at_line_start = True
        for chunk in chunks:
            ends = numpy.frombuffer(chunk, numpy.uint8) == ord("\n")
            empty = int(numpy.count_nonzero(ends[1:] & ends[:-1]) + (at_line_start and ends[0]))
            self.empty_rows += empty
            self.rows_read += int(numpy.count_nonzero(ends)) - empty
            at_line_start = ends[-1]
            yield chunk

    def _texts(self, part: Any, where: str, column: str | None) -> Iterator[str]:
        rows = self._read(part, where, [column] if column else [])
        head = list(itertools.islice(rows, 100))  # the first row alone may lack a column
        key = text_column([row for row in head if isinstance(row, Mapping)], column, where)
        if key and not column:
            self.note(f"read the column {key!r}")
        for number, row in enumerate(itertools.chain(head, rows), 1):
            value: Any = row
            if row is not None and not isinstance(row, str):
                key = key or text_column([row], column, where)
                found = key and find_column(row, [key])
                if row and not found:
                    self.note(f"{where}: skipped rows that lack the column {key!r}")
                # A cell of spaces is an empty cell, though a line of spaces is text.
                value = row[found] if found and not _is_blank(row[found]) else None
            if value is None or value == "":
                self.empty_rows += 1
            elif isinstance(value, str):
                self.rows_read += 1
                yield value.replace("\r\n", "\n")
            else:
                raise CompanionError(
                    f"Row {number} of {where} holds a {type(value).__name__} in column "
                    f"{key!r}, not text. Name another column, or convert this one."
                )

    def _read(self, part: Any, where: str, names: Sequence[str]) -> Iterator[str | Row | None]:
        if isinstance(part, Path):
            part = read_file(part, self.encoding, names, self.note)
        for number, row in enumerate(part, 1):
            # Batches of texts are what `train_new_from_iterator` takes, so people have them ready.
            for item in row if isinstance(row, list | tuple) else [row]:
                if isinstance(item, str | Mapping):
                    yield item
                elif _is_blank(item):
                    yield None
                else:
                    raise CompanionError(
                        f"Row {number} of {where} is a {type(item).__name__}. "
                        "Each row must be a string or a mapping."
                    )

    def note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def _resolve(self, source: Source) -> list[tuple[str, Any]]:
        if isinstance(source, str | os.PathLike):
            name = os.fspath(source)
            if name.startswith("hf:") or _looks_like_hub_name(name):
                return [(name, _hub_rows(name.removeprefix("hf:")))]
            return [(str(path), path) for path in self._find_files(name)]
        if isinstance(source, list | tuple) and source and all(map(_is_path, source)):
            return [part for item in source for part in self._resolve(item)]
        if isinstance(source, Mapping):  # a DatasetDict
            if "train" not in source:
                raise CompanionError(f"Pass one of {list(source)}, not the whole mapping.")
            if others := [split for split in source if split != "train"]:
                self.note(f"read the train split and skipped {others}")
            return self._resolve(source["train"])
        if hasattr(source, "itertuples"):  # a pandas DataFrame iterates over its column names
            frame: Any = source
            return [("the table", frame.to_dict("records"))]
        if not isinstance(source, Iterable):
            raise CompanionError(f"Cannot read text from a {type(source).__name__}.")
        return [("the data", source)]

    def _find_files(self, name: str) -> list[Path]:
        path = Path(name).expanduser()
        if path.is_dir():
            inside = [p for p in sorted(path.rglob("*")) if p.is_file() and not _hidden(p, path)]
            files = [p for p in inside if format_of(p) in SUFFIXES]
            if not files:
                raise CompanionError(
                    f"{name} holds no file that ends in {', '.join(SUFFIXES)}. "
                    f"To read other files as plain text, use a glob such as '{path / '*'}'."
                )
            if skipped := [p.name for p in inside if format_of(p) not in SUFFIXES]:
                self.note(f"{name}: skipped {len(skipped)} other file(s), such as {skipped[0]}")
            self.note(f"{name}: found {len(files)} file(s) to read")
            return files
        if path.is_file():
            return [path]
        matches = map(Path, sorted(glob.glob(str(path), recursive=True)))  # noqa: PTH207
        if files := [match for match in matches if match.is_file()]:
            return files
        raise CompanionError(f"There is no file or folder at {name}.")


def _is_path(item: object) -> bool:
    """In a list, a string is a row of text, unless every string there looks like a source."""
    if isinstance(item, str) and 0 < len(item) < 1024:
        named = item.startswith("hf:") or format_of(Path(item)) in SUFFIXES
        return named or os.path.exists(item)  # noqa: PTH110 (never raises)
    return isinstance(item, os.PathLike)


def _hidden(path: Path, root: Path) -> bool:
    return any(part.startswith((".", "__MACOSX", "~$")) for part in path.relative_to(root).parts)


def _is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and value != value)  # pandas' NaN


def _looks_like_hub_name(name: str) -> bool:
    match = re.fullmatch(r"(\w[\w.-]*)/[\w.-]+(:[\w.-]*){0,2}", name)
    return bool(match and not Path(match[1]).exists() and format_of(Path(name)) not in SUFFIXES)


def _hub_rows(spec: str) -> Iterator[Row]:
    import datasets

    name, config, split = [*spec.split(":"), "", ""][:3]
    try:
        yield from datasets.load_dataset(
            name, config or None, split=split or "train", streaming=True
        )
    except Exception as error:  # the hub client, its HTTP library and Arrow share no base class
        raise CompanionError(
            f"Cannot read {name!r} as a hub data set: {error}\n"
            "Check the connection, and the form hf:OWNER/NAME[:CONFIG[:SPLIT]]."
        ) from None
