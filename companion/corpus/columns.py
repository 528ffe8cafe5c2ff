"""Decide where a source's rows hold their text, or refuse and list the candidates."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from companion.corpus.headers import NUMBER
from companion.corpus.layouts import has_prompt
from companion.corpus.names import ANSWER, CHAT, COLUMN_OPTION, TEXT, Row, find_column, fold
from companion.corpus.turns import as_list, holds_messages
from companion.errors import CompanionError

_IDENTIFIER = re.compile(r"(?=[!-~]*[\d_/])[!-~]+")  # such as chat_0a, a hash, a URL or a date
_FLAT = (
    " A column must hold a string or a list of messages in each row, so flatten a nested one "
    "first. In pandas, save JSON with orient='records'."
)


class TextSource(NamedTuple):
    column: str | None  # None for a prompt and its answer, which are in several columns
    is_conversation: bool


def text_source(rows: Sequence[Row], column: str | None, where: str) -> TextSource | None:
    """The column that was asked for, or else the evident one. None if the rows have no columns."""
    values: dict[str, list[Any]] = {}
    for row in rows:
        for key, value in row.items():
            values.setdefault(key, []).append(as_list(value))
    if not values:
        return None
    chats = [key for key in values if _holds_turns(key, values[key])]
    if column:
        if not (named := find_column(values, [column])):
            raise CompanionError(
                f"{where} has no column {column!r}. Its columns are {list(values)}."
            )
        return TextSource(named, named in chats)

    letters = {key: sum(map(_letters, cells)) for key, cells in values.items()}
    strings = [k for k in values if any(isinstance(v, str) and _letters(v) for v in values[k])]
    words = [key for key in strings if _holds_words(values[key])]
    # A title is not the only column with words if more of them lie in a list beside it.
    alone = len(strings) == 1 and letters[strings[0]] == max(letters.values()) and not chats
    is_pair = has_prompt(values) and find_column(values, ANSWER)
    best_first: list[Sequence[str | None]] = [
        [key for key in values if fold(key) == "text" and letters[key]][:1],
        [key for key in words if fold(key) in TEXT],
        [key for key in chats if fold(key) in CHAT][:1],
        words if alone else [],
        [None] if is_pair else [],
        chats or [key for key in words if fold(key) in CHAT],
        [] if words else [key for key in values if fold(key) in TEXT or len(values) == 1],
    ]
    found = next(filter(None, best_first), [])
    if len(found) == 1:
        return TextSource(found[0], found[0] in (None, *chats))
    candidates = found or [key for key in values if letters[key]] or list(values)
    is_nested = any(letters[key] and key not in strings + chats for key in values)
    raise CompanionError(
        f"Cannot tell which column of {where} holds the text. Name one of {candidates} with "
        f"{COLUMN_OPTION}.{_FLAT if is_nested else ''}"
    )


def _holds_turns(key: str, cells: list[Any]) -> bool:
    if fold(key) in CHAT and any(isinstance(cell, list) for cell in cells):
        return True
    # A text may quote a list of messages, so in a text column only a real list counts.
    return any(holds_messages(c) for c in cells if fold(key) not in TEXT or not isinstance(c, str))


def _holds_words(cells: list[Any]) -> bool:
    texts = [cell for cell in cells if isinstance(cell, str) and cell.strip()]
    return 2 * sum(bool(_letters(t)) and not _IDENTIFIER.fullmatch(t) for t in texts) >= len(texts)


def _letters(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(_letters, value.values()))
    if isinstance(value, list):
        return sum(map(_letters, value[:100]))
    is_text = isinstance(value, str) and not NUMBER.fullmatch(value)
    return sum(map(str.isalpha, value[:2000])) if is_text else 0
