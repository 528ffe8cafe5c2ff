"""Cut a stream of text into words exactly where sentencepiece does, at the speed of arrays.

To sentencepiece, each line starts with one extra space, and a word is a run of spaces with
whatever follows up to the next space. A plain split at spaces gives the same words once two bytes
trade places: a line end becomes a space, and each space after a word's first becomes a line end.
"""

from collections.abc import Iterable, Iterator

import numpy
import pyarrow

BLOCK = 2**18  # bytes; small enough for the processor's cache
_STRING = 2**12  # bytes in each of the strings that DuckDB splits
LONGEST_WORD = 2**13  # bytes; a longer run with no space is cut as if a line ended there
_SPACE, _LINE_END = b" \n"

# The words in a relation `blocks`, each with its leading spaces spelt as sentencepiece spells them.
COUNT_SQL = """
    SELECT '▁' || replace(word, chr(10), '▁') AS word, count FROM (
        SELECT word, count(*) AS count
        FROM (SELECT unnest(string_split(text, ' ')) AS word FROM blocks) GROUP BY word
    ) WHERE word != ''
"""


def blocks(chunks: Iterable[bytes]) -> Iterator[tuple[pyarrow.Array, int]]:
    """Yield strings for `COUNT_SQL`, and the number of words that are one lone space.

    Those split to an empty string, as blank lines do, so they are counted here.
    """
    buffer = bytearray()
    for chunk in chunks:
        for start in range(0, len(chunk), BLOCK):
            buffer += chunk[start : start + BLOCK]
            while len(buffer) > BLOCK:
                end = _last_boundary(buffer)
                yield _swapped(buffer[:end])
                # The start of a block counts as a word's first space, so one is dropped here.
                del buffer[: end + (buffer[end] in b" \n")]
    if buffer:
        yield _swapped(buffer)


def _last_boundary(buffer: bytearray) -> int:
    """The last line end in the first block, or failing that, the last place where a word starts."""
    if (end := buffer.rfind(b"\n", 0, BLOCK + 1)) >= 0:
        return end
    end = len(buffer[: buffer.rfind(b" ", 0, BLOCK) + 1].rstrip(b" "))
    return end or _character_start(buffer, BLOCK)


def _character_start(text: bytes | bytearray, at: int) -> int:
    while text[at] & 0xC0 == 0x80:
        at -= 1
    return at


def _swapped(block: bytearray) -> tuple[pyarrow.Array, int]:
    data = numpy.frombuffer(block + b"\n", numpy.uint8)
    spaces, line_ends = data == _SPACE, data == _LINE_END
    follows_gap = numpy.concatenate([[True], (spaces | line_ends)[:-1]])
    ends = numpy.flatnonzero(line_ends)
    lone_spaces = numpy.count_nonzero(spaces[ends - 1] & ~follows_gap[ends - 1])
    data[numpy.flatnonzero(spaces & follows_gap)] = _LINE_END
    data[ends] = _SPACE

    text = data.tobytes()
    offsets = _offsets(text)
    buffers = map(pyarrow.py_buffer, (numpy.array(offsets, numpy.int32), text))
    return pyarrow.StringArray.from_buffers(len(offsets) - 1, *buffers), int(lone_spaces)


def _offsets(text: bytes) -> list[int]:
    """Where to cut `text` into strings: between words, and inside a word that is too long."""
    offsets = [0]
    while (end := text.find(b" ", offsets[-1] + _STRING)) >= 0:
        start = max(offsets[-1], text.rfind(b" ", offsets[-1], end) + 1)
        while end - start > LONGEST_WORD:
            start = _character_start(text, start + LONGEST_WORD)
            offsets.append(start)
        offsets.append(end)
    return [*offsets, len(text)]
