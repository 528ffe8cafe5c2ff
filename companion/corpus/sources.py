"""Stream a source's rows, its text or its conversations, and keep a tally of what was read."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

import numpy

from companion.corpus import files, formats
from companion.corpus.columns import text_column, text_reader
from companion.corpus.conversations import Conversation, Place
from companion.corpus.fields import Choices
from companion.corpus.layouts import read_conversation
from companion.corpus.names import KNOWN, Row, fold, is_blank
from companion.corpus.threads import is_one_message, threads
from companion.corpus.turns import holds_messages
from companion.errors import CompanionError

Source = str | os.PathLike[str] | Iterable[Any]
Rows = Iterator[tuple[Place, Row]]

_MOST_NOTES = 20  # about files; a folder of many could give one for each
_SAMPLE = 100  # rows, from which the text's column is chosen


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
        self.groups: dict[str, list[Path]] = {}  # the files that each name stood for
        self._parts = self._resolve(source)
        if len(set(map(Path.resolve, self.files))) < len(self.files):
            self.note("a file was named more than once, and is read each time")

    @property
    def files(self) -> list[Path]:
        return [part for _, part in self._parts if isinstance(part, Path)]

    def rows(self, names: Sequence[str] = KNOWN) -> Rows:
        """Every row that is not blank. `names` help to tell a table's header from its title."""
        for where, part in self._parts:
            yield from self._rows(where, part, names)

    def conversations(
        self, choices: Choices, keep: Callable[[Place, Row], bool] = lambda place, row: True
    ) -> Iterator[tuple[Place, Row, Conversation]]:
        """The conversation in each of the rows that `keep` accepts."""
        names = [*_names(choices.column), *choices.rename]
        for where, part in self._parts:
            rows: Rows = (each for each in self._rows(where, part, names, True) if keep(*each))
            head = list(itertools.islice(rows, 1))
            rows = itertools.chain(head, rows)
            if head and is_one_message(choices.applied(head[0][1])):
                rows = threads(rows, choices)
            for place, row in rows:
                with place.refusing():
                    yield place, row, read_conversation(row, choices)

    def texts(self, column: str | None = None) -> Iterator[str]:
        """The text of every row. Empty and null rows are counted in `empty_rows` and left out."""
        for where, part in self._parts:
            yield from self._texts(where, part, column)

    def chunks(self, column: str | None = None) -> Iterator[bytes]:
        """The same text as one stream of UTF-8, each row followed by a line end.

        A chunk may end anywhere but inside a character. Plain text comes many lines at a time,
        which is far faster than `texts`, and a huge line is never held whole.
        """
        for where, part in self._parts:
            if isinstance(part, Path) and formats.is_plain_text(part):
                yield from self._tallied(formats.read_chunks(part, self.encoding))
                continue
            done = 0
            if key := self._plain_column(where, part, column):
                from companion.corpus import columnar  # Arrow's readers take time and memory.

                with suppress(columnar.Irregular):
                    for chunk, kept, blank in columnar.read_column(part, key, self.encoding):
                        self.rows_read += kept
                        self.empty_rows += blank
                        done += kept + blank
                        yield chunk
                    continue
            for text in self._texts(where, part, column, skip=done):
                yield self.as_utf8(text) + b"\n"

    def as_utf8(self, text: str) -> bytes:
        try:
            return text.encode()
        except UnicodeEncodeError:
            self.note("half of a surrogate pair was read as '?'")
            return text.encode(errors="replace")

    def take_files(self, wanted: Callable[[Path], bool]) -> list[Path]:
        """Remove the files that the caller will read in its own way, and return them."""
        taken = [path for path in self.files if wanted(path)]
        gone = set(taken)
        self._parts = [(w, p) for w, p in self._parts if not (isinstance(p, Path) and p in gone)]
        return taken

    def note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def _remark(self, note: str) -> None:
        is_room = len(self.notes) < _MOST_NOTES or note in self.notes
        self.note(note if is_room else "there were more notes on the files than are shown")

    def _tallied(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        at_line_start = True
        for chunk in chunks:
            ends = numpy.frombuffer(chunk, numpy.uint8) == ord("\n")
            empty = int(numpy.count_nonzero(ends[1:] & ends[:-1]) + (at_line_start and ends[0]))
            self.empty_rows += empty
            self.rows_read += int(numpy.count_nonzero(ends)) - empty
            at_line_start = ends[-1]
            yield chunk

    def _plain_column(self, where: str, part: Any, column: str | None) -> str | None:
        """The text's column, if `part` is a file whose other columns need not be looked at."""
        kind = formats.format_of(part) if isinstance(part, Path) else None
        if kind not in (".parquet", ".jsonl", ".ndjson"):
            return None
        head = list(itertools.islice(self._read(where, part, _names(column)), _SAMPLE))
        sample = [row for number, (line, row) in enumerate(head, 1) if line == number]
        if len(sample) < _SAMPLE or not all(isinstance(row, dict) for row in sample):
            return None
        with Place(where, formats.unit_of(part), 1).refusing():
            key, is_chat = text_column(sample, column)
        # Later rows of JSON may bring new keys, which matter unless the column is beyond doubt.
        if is_chat or not (column or kind == ".parquet" or fold(key) == "text"):
            return None
        if not column:
            self._remark(f"read the column {key!r}")
        return key

    def _texts(self, where: str, part: Any, column: str | None, skip: int = 0) -> Iterator[str]:
        rows, text_in = self._read(where, part, _names(column)), None
        head = list(itertools.islice(rows, _SAMPLE))
        for number, row in itertools.islice(itertools.chain(head, rows), skip, None):
            if isinstance(row, dict):
                try:
                    if text_in is None:
                        sample = [each for _, each in head if isinstance(each, dict)]
                        text_in = text_reader(sample or [row], column, self._remark)
                    row = text_in(row)
                except CompanionError as error:
                    raise Place(where, formats.unit_of(part), number).refusal(error) from None
            if row:
                self.rows_read += 1
                yield row.replace("\r\n", "\n")
            else:
                self.empty_rows += 1

    def _rows(self, where: str, part: Any, names: Sequence[str], dialogues: bool = False) -> Rows:
        rows, unit = self._read(where, part, names), formats.unit_of(part)
        if dialogues and isinstance(part, Path) and formats.is_plain_text(part):
            rows = formats.transcripts(rows, part)
        for number, row in rows:
            row = {"text": row} if isinstance(row, str) else row
            if row and not all(map(is_blank, row.values())):
                self.rows_read += 1
                yield Place(where, unit, number), row
            else:
                self.empty_rows += 1

    def _read(self, where: str, part: Any, names: Sequence[str]) -> Iterator[tuple[int, Any]]:
        """Each row's number, and the row as a string, a mapping or None."""
        if isinstance(part, Path):
            rows = formats.read_file(part, self.encoding, names, self._remark)
        else:
            is_arrow = hasattr(part, "features") or where.startswith("hf:")
            rows = enumerate((formats.plain(row, is_arrow) for row in part), 1)
        for number, row in rows:
            if isinstance(row, list) and holds_messages(row):
                row = {"messages": row}
            # People have batches of texts ready, because `train_new_from_iterator` takes them.
            for item in row if isinstance(row, list) else [row]:
                if isinstance(item, (str, dict)) or is_blank(item):
                    yield number, item if item and not isinstance(item, float) else None
                else:
                    reason = f"holds a {type(item).__name__}. A row is a string or a mapping."
                    raise Place(where, formats.unit_of(part), number).refusal(reason)

    def _resolve(self, source: Any, where: str = "the data") -> list[tuple[str, Any]]:
        if isinstance(source, str | os.PathLike):
            name = os.fspath(source)
            # On Windows, a path spells the slash in a hub name as a backslash.
            spec = source.as_posix() if isinstance(source, PurePath) else name
            if files.is_hub_name(spec):
                return [(f"hf:{spec.removeprefix('hf:')}", files.hub_rows(spec))]
            parts: list[tuple[str, Any]] = []
            self.groups[name] = files.find_files(name, self._remark)
            for path in self.groups[name]:
                if path.is_dir():
                    parts += self._resolve(files.saved_dataset(path), str(path))
                else:
                    parts.append((str(path), path))
            return parts
        if isinstance(source, list | tuple) and source and all(map(files.is_path, source)):
            return [part for item in source for part in self._resolve(item)]
        if isinstance(source, Mapping):  # a DatasetDict
            if "train" not in source:
                raise CompanionError(f"{where} has no train split. Pass one of {list(source)}.")
            if others := [split for split in source if split != "train"]:
                self.note(f"read the train split and skipped {others}")
            return self._resolve(source["train"], where)
        if hasattr(source, "itertuples"):  # a pandas DataFrame iterates over its column names
            return [("the table", source.to_dict("records"))]
        if not isinstance(source, Iterable):
            raise CompanionError(f"Cannot read text from a {type(source).__name__}.")
        return [(where, source)]


def _names(column: str | None) -> Sequence[str]:
    return [column] if column else KNOWN
