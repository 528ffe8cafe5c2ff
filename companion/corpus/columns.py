"""Find a row's columns by name, whatever their letter case."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from companion.errors import CompanionError

Row = Mapping[str, Any]

TEXT_NAMES = ("text", "content", "sentence", "body", "document", "passage", "texto")


def fold(name: object) -> str:
    """The form in which names are compared: `Long Answer ` equals `long_answer`."""
    return "_".join(str(name).casefold().replace("-", " ").split())


def find_column(row: Row, names: Iterable[str]) -> str | None:
    """The row's own spelling of the first of `names` that it has."""
    for name in names:
        if name in row:
            return name
        for key in row:
            if fold(key) == fold(name):
                return key
    return None


def text_column(rows: Sequence[Row], column: str | None, where: str) -> str | None:
    """The column that was asked for, or else the obvious one, or else an error that lists them."""
    row: dict[str, Any] = {}
    for key, value in (item for sample in rows for item in sample.items()):
        if not _is_prose(row.get(key)):
            row[key] = value
    if not row:
        return None
    if found := find_column(row, [column] if column else TEXT_NAMES):
        return found
    if column:
        raise CompanionError(f"{where} has no column {column!r}. Its columns are {list(row)}.")
    candidates = [key for key, value in row.items() if _is_prose(value) or len(row) == 1]
    if len(candidates) == 1:
        return candidates[0]
    raise CompanionError(
        f"Cannot tell which column of {where} holds the text. Name one of "
        f"{candidates or list(row)} with --column (column= in Python)."
    )


def _is_prose(value: object) -> bool:
    return isinstance(value, str) and any(map(str.isalpha, value))
