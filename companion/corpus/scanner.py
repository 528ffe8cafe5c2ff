"""Step through a JSON file of any size, and let the `json` module parse one record at a time.

The streaming parsers refuse the NaN that Python and pandas write, so the outer brackets are
walked here.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from companion.corpus.decoding import LONGEST_RECORD, MARK, TOO_LONG
from companion.errors import CompanionError

DEEPEST = 100  # levels of lists and objects in one record
_TOO_DEEP = f"has a record that is nested over the limit of {DEEPEST} levels"
_CHUNK = 2**18  # characters
_MARGIN = 16  # characters; this near the end of what was read, a number or a word may be cut short
_NOT_SPACE = re.compile(f"[^\\s{MARK}]")
_decode = json.JSONDecoder(strict=False).raw_decode  # a raw tab in a string is not worth refusing


class Scanner:
    def __init__(self, file: IO[str], path: Path) -> None:
        self._file, self._path = file, path
        self._text, self._at = "", 0
        self._line, self._counted = 1, 0  # The line's number holds at this place in the text.

    def line(self) -> int:
        self._line += self._text.count("\n", self._counted, self._at)
        self._counted = self._at
        return self._line

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end of the file."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_more():
                return ""
        self._at = found.start()
        return found[0]

    def value(self) -> Any:
        """Parse the next value whole."""
        self.peek()
        while True:
            try:
                value, end = _decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut = error.pos + _MARGIN > len(self._text) or "Unterminated" in error.msg
                if cut and self._read_more():
                    continue
                near = self._text[max(self._at, error.pos - 10) : error.pos + 10]
                raise self._error(f"is not valid JSON: {error.msg}, near {near!r}") from None
            except RecursionError:
                raise self._error(_TOO_DEEP) from None
            except ValueError:
                raise self._error("has a number of over 4,300 digits. Put it in quotes") from None
            if end + _MARGIN < len(self._text) or not self._read_more():
                break
        if isinstance(value, dict | list) and _is_too_deep(value):
            raise self._error(_TOO_DEEP)
        self._at = end
        return value

    def record(self) -> tuple[int, Any]:
        """The next value, after the number of the line on which it starts."""
        self.peek()
        return self.line(), self.value()

    def items(self) -> Iterator[tuple[int, Any]]:
        """The records of the list that comes next."""
        return (self.record() for _ in self._members("[", "]"))

    def keys(self) -> Iterator[str]:
        """The keys of the object that comes next. The caller reads each key's value."""
        for _ in self._members("{", "}"):
            if self.peek() != '"':
                raise self._error("is not valid JSON: Expecting a name in double quotes")
            key = self.value()
            self._take(":")
            yield key

    def _members(self, opening: str, closing: str) -> Iterator[None]:
        self._take(opening)
        if self.peek() != closing:
            yield
            while self.peek() == ",":
                self._take(",")
                yield
        self._take(closing)

    def _take(self, character: str) -> None:
        if self.peek() != character:
            raise self._error(f"is not valid JSON: Expecting {character!r}")
        self._at += 1

    def _read_more(self) -> bool:
        pending = len(self._text) - self._at
        if pending > LONGEST_RECORD:
            raise self._error(f"has a record that {TOO_LONG}, or a quote that never closes")
        if more := self._file.read(min(max(_CHUNK, pending), LONGEST_RECORD + 1 - pending)):
            self.line()
            self._text, self._at, self._counted = self._text[self._at :] + more, 0, 0
        return bool(more)

    def _error(self, what: str) -> CompanionError:
        return CompanionError(f"{self._path}, from line {self.line()}, {what}.")


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(DEEPEST):
        inside = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for items in inside for item in items if isinstance(item, dict | list)]
        if not level:
            return False
    return True
