"""Read the table in an Excel workbook."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from companion.corpus.headers import SAMPLE_ROWS, Cells, find_header, named_rows, not_evident
from companion.corpus.names import COLUMN_OPTION, Note, Row
from companion.errors import CompanionError


def read_workbook(path: Path, names: Sequence[str], note: Note) -> Iterator[Row]:
    """Yield the rows of the only visible sheet, or of the only one with a column in `names`."""
    import openpyxl

    with warnings.catch_warnings(action="ignore"):  # about styles, which do not matter here
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    with closing(book):
        visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        samples = {s.title: [*itertools.islice(_rows(s, len), SAMPLE_ROWS)] for s in visible}
        headers = {title: h for title, rows in samples.items() if (h := find_header(rows, names))}
        chosen = [title for title, header in headers.items() if header.named] or list(headers)
        if len(chosen) > 1:
            raise CompanionError(
                f"Cannot tell which sheet of {path} to read: {chosen}. Save one as a file of its "
                f"own, or name a column that only it has with {COLUMN_OPTION}."
            )
        for title in chosen:
            header = headers[title]
            if not header.evident:
                raise not_evident(samples[title][header.place], path)
            if others := [name for name in book.sheetnames if name != title]:
                note(f"{path}: read the sheet {title!r}, and not {others}")
            if header.place:
                note(f"{path}: skipped {header.place} row(s) above the header")
            rows = _rows(book[title], lambda what: note(f"{path}: {what}"))
            yield from named_rows(itertools.islice(rows, header.place, None), path, note)


def _rows(sheet: Any, note: Note) -> Iterator[Cells]:
    from openpyxl.utils.escape import unescape

    def text(cell: Any) -> str:
        if cell.data_type == "e":
            note("read error values, such as #N/A, as empty cells")
        if cell.value is None or cell.data_type == "e":
            return ""
        if cell.is_date:
            return str(cell.value).removesuffix(" 00:00:00")
        return unescape(str(cell.value))  # Excel stores a carriage return as _x000D_

    sheet.reset_dimensions()  # some programs record a size that leaves rows out
    return ([text(cell) for cell in row] for row in sheet.iter_rows())
