"""Decide where a source's rows hold their text, or refuse and list the candidates."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from companion.corpus.fields import NUMBER, Choices, is_plain_metadata
from companion.corpus.layouts import has_an_answer, read_conversation
from companion.corpus.names import CHAT, COLUMN_OPTION, TEXT, Note, Row, find_column, fold, is_blank
from companion.corpus.turns import holds_messages
from companion.errors import CompanionError

_IDENTIFIER = re.compile(r"(?=[!-~]*[\d_/])[!-~]+")  # such as chat_0a, a hash, a URL or a date


def text_column(sample: Sequence[Row], column: str | None) -> tuple[str | None, bool]:
    """The column that holds the text, if one does, and whether the rows are conversations."""
    cells = {key: [row.get(key) for row in sample] for row in sample for key in row}
    if column and not find_column(cells, [column]):
        raise CompanionError(f"has no column {column!r}. Its columns are {list(cells)}.")
    key = find_column(cells, [column]) if column else _evident_column(cells)
    return key, key is None or _holds_turns(key, cells[key])


def text_reader(sample: Sequence[Row], column: str | None, note: Note) -> Callable[[Row], str]:
    """A function that gives a row's text: a column, or all the messages of a conversation."""
    key, is_chat = text_column(sample, column)
    known = {name for row in sample for name in row}
    if key is None or is_chat:
        choices = Choices(key, text_only=True)
        return lambda row: "\n".join(m.text for m in read_conversation(row, choices).messages)
    if not column:
        note(f"read the column {key!r}")

    def text(row: Row) -> str:
        if key not in row or (not column and fold(key) != "text" and row.keys() - known):
            others = row.keys() - known if key in row else row.keys()
            if prose := [k for k in others if row[k] and not is_plain_metadata(k, row[k])]:
                raise CompanionError(f"has {prose}, where earlier rows have their text in {key!r}.")
        if not (is_blank(value := row.get(key)) or isinstance(value, str)):
            raise CompanionError(
                f"holds a {type(value).__name__} in column {key!r}, not text. Name another column "
                f"with {COLUMN_OPTION}, or convert this one."
            )
        return "" if is_blank(value) else str(value)

    return text


def _evident_column(cells: Mapping[str, list[Any]]) -> str | None:
    """The column of the text, or None if the rows are prompts and answers."""
    if key := find_column(cells, ["text"]):
        return key
    letters = {key: sum(map(_letters, values)) for key, values in cells.items()}
    longest = max(letters, key=letters.__getitem__)
    # A column that is empty in the sample may hold the text further down.
    rivals = [key for key in cells if letters[key] or all(map(is_blank, cells[key]))]
    chats = [key for key in cells if _holds_turns(key, cells[key])]
    if [key for key in rivals if fold(key) in TEXT] == [longest]:
        return longest
    if has_an_answer(cells):
        return None
    found = chats or rivals or list(cells)
    is_nested = any(isinstance(value, list | dict) for value in cells[found[0]])
    if len(found) == 1 and (chats or not is_nested):
        return found[0]
    raise CompanionError(
        f"does not show which column holds the text. Name one of {found} with "
        f"{COLUMN_OPTION}. It must hold a string or a list of messages in each row, so flatten a "
        "nested one first. In pandas, save JSON with orient='records'."
    )


def _holds_turns(key: str, values: list[Any]) -> bool:
    if fold(key) in CHAT and any(isinstance(value, list) for value in values):
        return True
    # A text may quote a list of messages, so in a text column only a real list counts.
    return any(holds_messages(v) for v in values if fold(key) not in TEXT or not isinstance(v, str))


def _letters(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_letters, value.values() if isinstance(value, dict) else value[:100]))
    is_words = isinstance(value, str) and not (
        NUMBER.fullmatch(value) or _IDENTIFIER.fullmatch(value)
    )
    return sum(map(str.isalpha, value[:2000])) if is_words else 0
