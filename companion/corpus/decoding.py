"""Open a file as text: unzip it, honour its byte-order mark, and never guess a legacy encoding."""

import bz2
import codecs
import gzip
import io
import lzma
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from companion.errors import CompanionError

COMPRESSED: dict[str, Callable[..., IO[Any]]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
_CHUNK = 2**17
MARK = "\ufeff"  # files that were joined end to end carry their marks at the starts of lines
# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def open_text(path: Path, encoding: str | None = None) -> io.TextIOWrapper:
    """Open `path` so that every line ends in LF. A byte-order mark outranks `encoding`."""
    opener: Callable[..., IO[Any]] = COMPRESSED.get(path.suffix.lower(), open)
    with opener(path, "rb") as file:
        head = file.read(4096)
    marked = next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)
    encoding = marked or encoding or _unmarked_encoding(head)
    try:
        sample = head.decode(encoding, errors="replace")
    except LookupError:
        raise CompanionError(f"{encoding!r} is not an encoding. Try cp1252 or utf-8.") from None
    if _is_binary(sample):
        raise CompanionError(
            f"{path} is a binary file, not text. Save it as text, CSV, JSON Lines or Parquet."
        )
    return io.TextIOWrapper(opener(path, "rb"), encoding=encoding)


def utf8_chunks(path: Path, encoding: str | None) -> Iterator[bytes]:
    """The text of `open_text` as UTF-8, in chunks of whole characters. It may start with a mark."""
    import pyarrow

    with open_text(path, encoding) as file:
        if codecs.lookup(file.encoding).name not in ("utf-8", "utf-8-sig"):
            yield from map(str.encode, iter(lambda: file.read(_CHUNK), ""))
            return
        # Checking UTF-8 takes a fraction of the time of decoding it and encoding it again.
        raw: Any = file.buffer
        while chunk := raw.read(_CHUNK):
            for _ in range(3):  # finish the last character
                if raw.peek(1)[:1] and raw.peek(1)[0] & 0xC0 == 0x80:
                    chunk += raw.read(1)
            if chunk.endswith(b"\r") and raw.peek(1).startswith(b"\n"):
                chunk += raw.read(1)
            ends = pyarrow.py_buffer(struct.pack("=ii", 0, len(chunk)))
            try:
                pyarrow.StringArray.from_buffers(1, ends, pyarrow.py_buffer(chunk)).validate(
                    full=True
                )
            except pyarrow.ArrowInvalid as error:
                raise UnicodeError from error
            yield chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in chunk else chunk


def _unmarked_encoding(head: bytes) -> str:
    """UTF-16 without a mark shows itself by zero bytes in every other position."""
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 20 and min(even, odd) < max(even, odd) / 4:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _is_binary(sample: str) -> bool:
    controls = sum(character < "\t" or "\x0e" <= character < "\x1a" for character in sample)
    return controls > max(1, len(sample) / 100) or sample.startswith("%PDF-")
