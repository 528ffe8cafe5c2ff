"""Open a file as text. xopen decompresses it, and a legacy encoding is never guessed."""

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO, cast

import pyarrow
from xopen import xopen

from companion.arrays import strings
from companion.errors import CompanionError

COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
MARK = "\ufeff"  # files that were joined end to end carry their marks at the starts of lines
LONGEST_RECORD = 16_000_000  # characters in a line, a cell, or a record of JSON
TOO_LONG = f"is over the limit of {LONGEST_RECORD:,} characters"
_NOT_UTF8 = (
    "is not in UTF-8, or the encoding that you named. Excel's plain CSV, like other Western "
    "European text from Windows, is in cp1252. Save the file as UTF-8, or name its encoding, as in "
    "--encoding cp1252 (encoding= in Python or a lesson). A binary file cannot be read."
)
_MARKED = ("utf-8-sig", "utf-16", "utf-32")
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0e-\x19]")
_CHUNK = 2**20  # bytes or characters
_UNFINISHED = re.compile(rb"(\r|[\xc0-\xff][\x80-\xbf]{0,2})?\Z")  # The next byte may continue it.
_BAD_BYTES = "\udfff"  # No sound text holds half of a surrogate pair.
codecs.register_error(
    "companion.mark", lambda error: (_BAD_BYTES, cast(UnicodeDecodeError, error).end)
)


@contextmanager
def open_text(path: Path, encoding: str | None, *, table: bool = False) -> Iterator[TextIO]:
    """Open `path` so that every line ends in LF. A byte-order mark outranks `encoding`.

    In a `table`, line ends stay as they are, because one inside quotes is part of a cell.
    """
    with xopen(path, "rb", threads=0) as file:
        head = file.read(4096)
    # Unlike the statistical detectors, this one cannot take UTF-8 or a legacy encoding for UTF-16.
    found = json.detect_encoding(head)
    encoding = found if found in _MARKED else encoding or found
    try:
        sample = head.decode(encoding, errors="replace")
    except LookupError:
        raise CompanionError(f"{encoding!r} is not an encoding. Try cp1252 or utf-8.") from None
    newline = "" if table and "\n" in sample else None
    sample = sample.partition("\n")[0] if table else sample  # a cell may hold any character
    if len(_CONTROL_CHARACTER.findall(sample)) > max(1, len(sample) / 100) or sample[:5] == "%PDF-":
        raise CompanionError(
            f"{path} is a binary file. Save it as text, .csv, .jsonl, .parquet or .xlsx. If it is "
            "UTF-16 with no byte-order mark, name that with --encoding."
        )
    try:
        with xopen(path, "rt", threads=0, encoding=encoding, newline=newline) as text:
            yield text
    except (UnicodeError, pyarrow.ArrowInvalid):
        raise CompanionError(f"{path}, line {_bad_line(path, encoding)}, {_NOT_UTF8}") from None


def _bad_line(path: Path, encoding: str) -> int:
    """The number of the first line that `encoding` cannot decode."""
    number = 1
    with (
        xopen(path, "rt", threads=0, encoding=encoding, errors="companion.mark") as file,
        suppress(UnicodeError),  # UTF-16 raises this at once if its byte-order mark is missing.
    ):
        while chunk := file.read(_CHUNK):
            sound, bad, _ = chunk.partition(_BAD_BYTES)
            number += sound.count("\n")
            if bad:
                break
    return number


def utf8_chunks(path: Path, encoding: str | None) -> Iterator[bytes]:
    """The text that `open_text` gives, as UTF-8, in chunks of whole characters."""
    with open_text(path, encoding) as file:
        name = codecs.lookup(file.encoding).name
        if name not in ("utf-8", "utf-8-sig"):
            yield from map(str.encode, iter(lambda: file.read(_CHUNK), ""))
            return
        # Validating the bytes is several times faster than decoding them and encoding them again.
        pending = file.buffer.read(3).removeprefix(codecs.BOM_UTF8)
        while (more := file.buffer.read(_CHUNK)) or pending:
            chunk = pending + more
            unfinished = _UNFINISHED.search(chunk, len(chunk) - 3) if more else None
            end = unfinished.start() if unfinished else len(chunk)
            chunk, pending = chunk[:end], chunk[end:]
            strings([0, len(chunk)], chunk).validate(full=True)
            yield chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in chunk else chunk


def lines(path: Path, encoding: str | None, *, table: bool = False) -> Iterator[str]:
    """The lines of a file. One that is too long is refused before it is in memory."""
    with open_text(path, encoding, table=table) as file:
        for number, line in enumerate(iter(lambda: file.readline(LONGEST_RECORD + 1), ""), 1):
            if len(line) > LONGEST_RECORD:
                raise CompanionError(f"{path}, line {number}, {TOO_LONG}. Split it.")
            yield line
