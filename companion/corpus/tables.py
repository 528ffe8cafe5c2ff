"""Read CSV and TSV as spreadsheets and scripts really save them."""

import csv
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from companion.corpus.columns import TEXT_NAMES, Row, fold
from companion.corpus.decoding import open_text
from companion.errors import CompanionError

_SAMPLE_ROWS = 200
_LONGEST_CELL = 100_000  # lines; only for telling how a file is laid out


def read_table(
    path: Path, encoding: str | None, names: Sequence[str], note: Callable[[str], None]
) -> Iterator[Row]:
    """Yield the rows under the header. `names` are columns that would mark a row as the header."""
    csv.field_size_limit(2**31 - 1)  # the default refuses a cell over 128 kB
    wanted = {fold(name) for name in names or TEXT_NAMES}
    layouts = [_layout(path, encoding, delimiter, wanted) for delimiter in _delimiters(path)]
    _, delimiter, title_rows = max(layouts, key=lambda layout: layout[0])
    quoted = delimiter != "\t" or _quotes_pair_up(path, encoding)
    if title_rows:
        note(f"{path}: skipped {title_rows} line(s) above the header")
    with open_text(path, encoding) as file:
        head = list(itertools.islice(file, title_rows, title_rows + _SAMPLE_ROWS))
        # A space after the delimiter is layout if every row has it. Otherwise it is text.
        spaced = [row[1][:1] == " " for row in csv.reader(head, delimiter=delimiter) if row[1:]]
        reader = csv.reader(
            itertools.chain(head, file),
            skipinitialspace=bool(spaced) and all(spaced),
            delimiter=delimiter,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            strict=True,
        )
        try:
            header = _header(next(reader, []), path)
            for cells in reader:
                if any(cell.strip() for cell in cells[len(header) :]):
                    raise csv.Error(f"it has {len(cells)} cells under {len(header)} headings")
                if [cell.strip() for cell in cells] == header and len(header) > 1:
                    note(f"{path}: skipped a repeat of the header")
                    continue
                padded = itertools.chain(cells, itertools.repeat(""))
                yield {name: cell for name, cell in zip(header, padded, strict=False) if name}
        except csv.Error as error:
            raise CompanionError(
                f"{path}, line {title_rows + reader.line_num}, is not valid CSV: {error}. Put "
                f"quotes around cells that hold {delimiter!r}, and double the quotes inside them."
            ) from None


def _delimiters(path: Path) -> str:
    """The candidates, with the one that the file's name suggests first, to win a tie."""
    return "\t,;|" if ".tsv" in path.name.lower() else ",;\t|"


def _layout(
    path: Path, encoding: str | None, delimiter: str, wanted: set[str]
) -> tuple[tuple[bool, float], str, int]:
    """How well `delimiter` explains the start of the file, and the line of the header."""
    with open_text(path, encoding) as file:
        start = itertools.islice(file, _LONGEST_CELL)
        rows = dict(itertools.islice(_filled_rows(start, delimiter), _SAMPLE_ROWS))
    if not rows:
        return (False, 0), delimiter, 0
    filled = {line: [fold(cell) for cell in cells if cell.strip()] for line, cells in rows.items()}
    width = Counter(map(len, rows.values())).most_common(1)[0][0]
    # A title may be padded with delimiters, but it fills fewer cells than most rows do.
    usual = Counter(map(len, filled.values())).most_common(1)[0][0]
    full = [line for line in rows if len(filled[line]) >= min(usual, 2)]
    named = [line for line in list(rows)[:20] if wanted.intersection(filled[line])]
    wide = [line for line in full if len(rows[line]) >= width]
    header = next((line for line in named if line in full), (named or wide or full)[0])
    columns = len(rows[header])
    below = [len(cells) == columns for line, cells in rows.items() if line >= header]
    # Commas in the prose of a one-column file must not pass for a table with a title.
    fit = sum(below) / len(rows) if columns > 1 else 0.5 * all(below)
    return (header in named, fit), delimiter, header


def _filled_rows(lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold something, each with the index of the line on which it starts."""
    reader, start = csv.reader(lines, delimiter=delimiter), 0
    for cells in reader:
        if any(cell.strip() for cell in cells) and not cells[0].lower().startswith("sep="):
            yield start, cells
        start = reader.line_num


def _quotes_pair_up(path: Path, encoding: str | None) -> bool:
    """Spreadsheets quote the cells of a TSV; in one that a script wrote, a quote is only text."""
    with open_text(path, encoding) as file:
        line = 0
        # Ending the input early keeps a quote that never closes from loading the whole file.
        near = itertools.takewhile(lambda _: reader.line_num < line + _LONGEST_CELL, file)
        reader: Any = csv.reader(near, delimiter="\t", strict=True)
        try:
            for cells in reader:
                # A cell that swallowed both a tab and a line end is two rows with stray quotes.
                if reader.line_num > line + 1 and any("\t" in c and "\n" in c for c in cells):
                    return False
                line = reader.line_num
        except csv.Error:
            return False
    return True


def _header(cells: list[str], path: Path) -> list[str]:
    header = [cell.strip() for cell in cells]
    if twice := [name for name, count in Counter(header).items() if name and count > 1]:
        raise CompanionError(f"{path} has more than one column named {twice[0]!r}. Rename one.")
    return header
