"""Work out what a source is, and stream its rows or its text."""

import glob
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from companion.corpus.columns import Row, find_column, text_column
from companion.corpus.formats import SUFFIXES, format_of, read_file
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
        """The text of every row. Blank and null rows are counted in `empty_rows` and left out."""
        for where, part in self._parts:
            rows = self._read(part, where, [column] if column else [])
            head = list(itertools.islice(rows, 100))  # the first row alone may lack a column
            key = text_column([row for row in head if isinstance(row, Mapping)], column, where)
            for number, row in enumerate(itertools.chain(head, rows), 1):
                value: Any = row
                if isinstance(row, Mapping):
                    key = key or text_column([row], column, where)
                    if key and (found := find_column(row, [key])):
                        value = row[found]
                    else:
                        value = None
                        self._note(f"{where}: skipped rows that lack the column {key!r}")
                if _is_blank(value):
                    self.empty_rows += 1
                    continue
                if not isinstance(value, str):
                    raise CompanionError(
                        f"Row {number} of {where} holds a {type(value).__name__} in column "
                        f"{key!r}, not text. Name another column, or convert this one."
                    )
                self.rows_read += 1
                yield value.replace("\r\n", "\n")

    def _read(self, part: Any, where: str, names: Sequence[str]) -> Iterator[str | Row | None]:
        if isinstance(part, Path):
            part = read_file(part, self.encoding, names, self._note)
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

    def _note(self, note: str) -> None:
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
                self._note(f"read the train split and skipped {others}")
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
                self._note(f"{name}: skipped {len(skipped)} other file(s), such as {skipped[0]}")
            return files
        if path.is_file():
            return [path]
        matches = map(Path, sorted(glob.glob(str(path), recursive=True)))  # noqa: PTH207
        if files := [match for match in matches if match.is_file()]:
            return files
        raise CompanionError(f"There is no file or folder at {name}.")


def _is_path(item: object) -> bool:
    """In a list, a string is a row of text, unless every string names a file that exists."""
    if isinstance(item, str):
        return len(item) < 1024 and os.path.isfile(item)  # noqa: PTH113 (never raises)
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
