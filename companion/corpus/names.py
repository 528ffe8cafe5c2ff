"""The names that data sets give their columns, and how to find one whatever its letter case."""

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

Row = Mapping[str, Any]
Note = Callable[[str], object]  # passes on to the user what the reader chose or left out

TEXT = ("text", "content", "sentence", "body", "document", "passage", "texto")
CHAT = ("turns", "messages", "conversations", "dialogue", "dialog", "conversation")
PROMPT = ("prompt", "instruction", "question", "query", "input")
ANSWER = ("answer", "completion", "response", "output", "long_answer")
PASSAGE = ("passage", "context", "contexts")
KNOWN = (*TEXT, *CHAT, *PROMPT, *ANSWER)

COLUMN_OPTION = "--column (column= in Python or a lesson)"


def fold(name: object) -> str:
    """The form in which names are compared: `Long Answer ` equals `long_answer`."""
    return "_".join(str(name).casefold().replace("-", " ").split())


def find_column(row: Row, names: Iterable[str]) -> str | None:
    """The row's own spelling of the first of `names` that it has."""
    return next(iter(_spellings(tuple(row), tuple(names))), None)


def filled_columns(row: Row, names: Iterable[str]) -> list[str]:
    """The row's own spellings of those of `names` under which it holds something."""
    return [key for key in _spellings(tuple(row), tuple(names)) if not is_blank(row[key])]


@lru_cache(maxsize=1024)  # the rows of one source nearly all have the same keys
def _spellings(keys: tuple[str, ...], names: tuple[str, ...]) -> tuple[str, ...]:
    folded = {fold(key): key for key in reversed(keys)}
    return tuple(
        name if name in keys else folded[fold(name)] for name in names if fold(name) in folded
    )


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and value != value)  # pandas' NaN
