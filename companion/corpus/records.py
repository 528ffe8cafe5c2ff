"""Read JSON and JSON Lines. Either file ending may hold either form."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import ijson

from companion.corpus.decoding import MARK, open_text
from companion.errors import CompanionError

_WRAPPERS = ("data", "rows", "records", "items", "train")  # keys under which exports put the rows
_SMALL = 2**22  # characters; up to here a document is parsed whole, which gives better errors


def read_json(path: Path, encoding: str | None) -> Iterator[Any]:
    """Yield each line's value, or else the records of the one document, without holding them."""
    with open_text(path, encoding) as file:
        head = file.read(_SMALL)
    first, _, rest = head.lstrip().partition("\n")
    if rest.strip() and _is_json(first):
        yield from _lines(path, encoding)
    elif len(head) < _SMALL:
        yield from _records(_parse(head, path, 1)) if first else ()
    else:
        yield from _streamed(path, encoding)


def _is_json(text: str) -> bool:
    try:
        json.loads(text, strict=False)
    except json.JSONDecodeError:
        return False
    return True


def _lines(path: Path, encoding: str | None) -> Iterator[Any]:
    with open_text(path, encoding) as file:
        for number, line in enumerate(file, 1):
            if not line.isspace():
                yield _parse(line.removeprefix(MARK), path, number)


_decode = json.JSONDecoder(strict=False).decode  # a raw tab in a string is not worth refusing


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return _decode(text.rstrip())
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise CompanionError(f"{path}, line {line}, is not valid JSON: {error.msg}.") from None


def _records(document: Any) -> list[Any]:
    """The records of a whole document: its list, the list that it wraps, or itself."""
    if isinstance(document, dict):
        for key, value in document.items():
            if key in _WRAPPERS and isinstance(value, list):
                return value
    return document if isinstance(document, list) else [document]


class _AsUtf8:
    """ijson reads only UTF-8 bytes."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file

    def read(self, size: int) -> bytes:
        return self._file.read(size // 4).encode()


def _streamed(path: Path, encoding: str | None) -> Iterator[Any]:
    options = {"multiple_values": True, "use_float": True, "buf_size": 2**20}
    try:
        with open_text(path, encoding) as file:
            prefix = _find_records(ijson.parse(_AsUtf8(file), **options))
        with open_text(path, encoding) as file:
            yield from ijson.items(_AsUtf8(file), prefix, **options)
    except ijson.JSONError as error:
        raise CompanionError(f"{path} is not valid JSON: {error}") from None


def _find_records(events: Iterator[tuple[str, str, Any]]) -> str:
    """ijson's path to what `_records` would return."""
    for prefix, event, _ in events:
        if event == "start_array" and prefix in ("", *_WRAPPERS):
            return f"{prefix}.item".removeprefix(".")
        if prefix == "" and event not in ("start_map", "map_key"):
            break
    return ""
